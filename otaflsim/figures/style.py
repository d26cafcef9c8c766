"""Defines the style of every figure, and saves figures.

Draw inside ``with canvas() as (figure, axes)``, and then call `save`. Neither function uses pyplot
or changes the backend, and both restore ``rcParams``.
"""

import io
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.style
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.figures import postscript
from otaflsim.figures.cells import write_cells

WIDTHS = {"column": 3.5, "page": 7.16}
"""The IEEE column and page widths, in inches."""
PAGE_HEIGHT = 8.8
"""The largest height in inches of a figure that leaves room for its caption."""

# Okabe and Ito's colours without the yellow. Seven colours, six dashes and eight markers
# repeat as a whole only after 168 lines.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#E69F00", "#CC79A7", "#56B4E9")
DASHES = (
    "-",
    (0, (4, 1.5)),
    (0, (5, 1.2, 1, 1.2)),
    (0, (1, 1)),
    (0, (8, 2)),
    (0, (3, 1, 1, 1, 1, 1)),
)
MARKERS = ("o", "s", "^", "D", "v", "p", "<", ">")
GREY = "#666666"

Look = dict[str, Any]
"""Keywords that style a line, a patch or a text."""
ZERO: Look = {"color": GREY, "linewidth": 0.7, "zorder": 1.5}
"""The line from which differences are measured."""
Entries = list[tuple[Any, str]]
"""A legend: handles with their labels."""

# Dates would make each file differ from the last.
_METADATA: dict[str, dict[str, None]] = {
    ".pdf": {"CreationDate": None},
    ".png": {},
    ".svg": {"Date": None},
    ".eps": {},
}
IMAGE_SUFFIXES = tuple(_METADATA)

_RC: dict[Any, Any] = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "mathtext.fontset": "stix",
    "font.size": 9,
    "axes.titlesize": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "legend.handlelength": 2.8,
    "legend.labelspacing": 0.25,
    "legend.columnspacing": 1.2,
    "legend.borderaxespad": 0.4,
    "legend.fancybox": False,
    "legend.framealpha": 1,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.use_mathtext": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "grid.color": "#E2E2E2",
    "grid.linewidth": 0.4,
    "xtick.direction": "in",
    "ytick.direction": "in",
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.minor.width": 0.4,
    "ytick.minor.width": 0.4,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.8,
    "lines.markeredgewidth": 0.8,
    "patch.linewidth": 0.5,
    "hatch.linewidth": 0.5,
    "image.cmap": "cividis",
    "savefig.dpi": 300,
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "svg.hashsalt": "otaflsim",
}

# pdfLaTeX has none of these in text. Unicode spells one letter "lamda".
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_SYMBOLS = (
    _GREEK
    | {letter: _GREEK[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
    | {"−": "mathord{-}", "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty"}
    | {"∇": "nabla", "√": "surd", "∈": "in", "ℓ": "ell", "‖": "Vert"}
)
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {char: f"$\\{name}$" for char, name in _SYMBOLS.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After a line break, LaTeX would read these as its options.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        # The default font encoding has other glyphs in these places.
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
    }
)
# No line ends inside mathematics or a unit's brackets, or beside an equals sign.
_WORD = re.compile(r"(?:\\\$|\$[^$]*\$|\([^()]{,12}\)| = |[^ ])+ *")


class _Figure(Figure):
    """A figure that a notebook can show. A plain `Figure` shows only after pyplot has been used."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        with styled():
            self.savefig(image, format="png")
        return image.getvalue(), {"width": round(150 * self.get_figwidth())}


def styled() -> AbstractContextManager[None]:
    """Return a context in which matplotlib has otaflsim's settings and none of the user's."""
    return matplotlib.style.context(["default", _RC])


def inches(width: str) -> float:
    """Return one of the `WIDTHS` in inches."""
    if width not in WIDTHS:
        raise InputError(f"--width {width}: choose {' or '.join(WIDTHS)}")
    return WIDTHS[width]


@contextmanager
def canvas(
    width: str = "column",
    *,
    height: float | None = None,
    rows: int = 1,
    columns: int = 1,
    **grid: Any,
) -> Iterator[tuple[Figure, Any]]:
    """Yield a figure of an IEEE width and its axes, as ``Figure.subplots(rows, columns, **grid)``.

    ``height`` is in inches.
    """
    across = inches(width)
    height = height or rows * min(0.72 * across / columns + 0.45 * (columns > 1), 3.2)
    with styled():
        figure = _Figure(figsize=(across, height), layout="constrained")
        yield figure, figure.subplots(rows, columns, **grid)


def size(artist: Artist) -> tuple[float, float]:
    """Return an artist's width and height, in inches."""
    box, figure = artist.get_window_extent(), artist.figure
    assert figure is not None
    return box.width / figure.dpi, box.height / figure.dpi


def line(index: int, points: int = 0) -> Look:
    """Return the ``Axes.plot`` keywords for the colour, dash and marker of series ``index``.

    A line of many ``points`` gets about eight markers, staggered between series.
    """
    step = points // 8 if points > 15 else 1
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": DASHES[index % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
        "markerfacecolor": "white",
        "markevery": (index % step, step),
    }


def printable(text: object) -> str:
    """Put a user's text on one line, with accents composed and control characters as spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", unicodedata.normalize("NFC", str(text)))


def latex(text: object) -> str:
    """Escape a user's text, so that LaTeX prints it as it is."""
    # Braces keep -- and '' from becoming a dash and a quotation mark.
    return re.sub(r"([-'])(?=\1)", r"\1{}", printable(text).translate(_LATEX))


def plain(text: object) -> str:
    """Escape a user's text, so that matplotlib prints it as it is."""
    if matplotlib.rcParams["text.usetex"]:
        return latex(text)
    return "\n".join(map(printable, str(text).split("\n"))).replace("$", r"\$")


def signed(numbers: str) -> str:
    """Give otaflsim's own text the same minus and infinity signs as the tick labels."""
    if matplotlib.rcParams["text.usetex"]:
        return numbers
    return re.sub(r"(?<!\{)-", "−", numbers).replace("inf", "∞")


def wrapped(text: str, inches: float) -> str:
    """Break an escaped label into even lines that are about ``inches`` wide at 9 points."""
    lines = []
    for paragraph in text.split("\n"):
        length = _length(paragraph)
        even = length / math.ceil(length / (18 * inches)) if length else 0
        line = ""
        for word in _WORD.findall(paragraph):
            if line and even < length and _length(line) + _length(word) / 2 > even:
                lines.append(line.rstrip())
                line = ""
            line += word
        lines.append(line if even < length else paragraph)
    return "\n".join(lines)


def _length(text: str) -> int:
    """Count the letters as they are drawn. A LaTeX command counts as one."""
    return len(re.sub(r"[${}^_]", "", re.sub(r"\\[a-zA-Z]+", "x", text)))


def legend(owner: Axes | Figure, entries: Entries, **options: Any) -> Legend:
    """Add a legend of (handle, label) pairs, those that begin with an underscore included."""
    made = owner.legend([handle for handle, _ in entries], ["-"] * len(entries), **options)
    for text, (_, label) in zip(made.get_texts(), entries, strict=True):
        text.set_text(label)
    return made


def save(figure: Figure, path: Path, table: pd.DataFrame | None = None) -> None:
    """Write an image atomically, and ``table`` beside it as a .csv of the same name.

    The same figure always gives the same bytes.
    """
    suffix = path.suffix.lower()
    if suffix not in _METADATA:
        raise InputError(f"{path}: a figure's name must end in {', '.join(IMAGE_SUFFIXES)}")
    with styled(), replacing(path) as scratch:
        if suffix == ".eps":
            scratch.write_bytes(postscript.render(figure))
        else:
            figure.savefig(scratch, format=suffix[1:], metadata=_METADATA[suffix])
    if table is not None:
        write_cells(table, path.with_suffix(".csv"))
