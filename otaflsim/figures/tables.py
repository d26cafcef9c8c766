"""Formats tables of means and their errors, in LaTeX and Markdown."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.core.files import write_text
from otaflsim.core.spelling import check_spelling
from otaflsim.figures import digits, labels, style
from otaflsim.figures.caption import (
    flag_notes,
    interpolation_note,
    method_notes,
    seed_count,
    spread_over,
)
from otaflsim.figures.cells import (
    Source,
    has_column,
    number,
    numbers,
    read_cells,
    texts,
    write_cells,
)
from otaflsim.figures.chart import Chart, flags
from otaflsim.figures.estimates import count, estimate, fates_of
from otaflsim.figures.results import statuses
from otaflsim.figures.view import View, for_table

Grid = list[list[str]]
_REQUIRED = ("row", "column", "published", "value")
_ERRORS = {"ci": "95% confidence interval", "se": "standard error", "sd": "standard deviation"}


@dataclass(frozen=True)
class Markup:
    """The markup of one table format, such as LaTeX or Markdown."""

    escape: labels.Escape
    plus_minus: str
    minus: str
    dash: str
    raised: str
    """A format that makes a superscript."""
    render: Callable[[Grid, Sequence[str]], str]
    """Builds the table's text from its cells (header first) and its notes."""


def _escape_markdown(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", style.printable(text))


def _render_markdown(grid: Grid, notes: Sequence[str]) -> str:
    rule = [":--", *["--:"] * (len(grid[0]) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (grid[0], rule, *grid[1:])]
    return "\n".join([*lines, "", " ".join(notes)]) + "\n"


def _render_latex(grid: Grid, notes: Sequence[str]) -> str:
    header, *body = (" & ".join(row) + r" \\" for row in grid)
    begin = r"\begin{tabular}{l" + "r" * (len(grid[0]) - 1) + "}"
    lines = [begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*lines, rf"\par\smallskip{{\footnotesize {' '.join(notes)}\par}}"]) + "\n"


MARKUPS = {
    ".md": Markup(_escape_markdown, "±", "-", "–", "<sup>{}</sup>", _render_markdown),
    ".tex": Markup(style.latex, r"$\pm$", "$-$", "--", r"\textsuperscript{{{}}}", _render_latex),
}


def _cell(view: View, row: pd.Series, markup: Markup, *, as_interval: bool = False) -> str:
    mean, error = row["mean"], row["error"]
    if np.isnan(mean):
        return "n/a" + _raised(flags(row), markup)
    # In decibels a band is not symmetric, so both of its ends are given.
    has_ends = bool(view.unit.decibels) or as_interval
    beside = [] if np.isnan(error) else [row["low"], row["high"]] if has_ends else [error]
    accuracy = error if beside and not as_interval else row["sem"]
    parts, power = digits.written(mean, accuracy, beside, view.decimals)
    parts = [part.replace("inf", r"$\infty$") for part in parts]
    text = f" {markup.plus_minus} ".join(parts)
    if beside and has_ends:
        text = "{} [{}, {}]".format(*parts)
    if power:
        text = (f"({text})" if beside else text) + rf" $\times 10^{{{power}}}$"
    text += _raised(view.marks(row), markup)
    if np.isfinite(row["predicted"]):
        text += f" ({labels.amount(row['predicted'], decimals=view.decimals)})"
    return re.sub(r"(?<!\{)-", markup.minus, text)


def _raised(marks: str, markup: Markup) -> str:
    return markup.raised.format(marks) if marks else ""


def _method(rows: pd.DataFrame, markup: Markup, band: str = "se") -> str:
    """Say how the means and errors were taken. ``rows`` have an ``error`` where one is printed."""
    banded, has_seeds = rows[rows["error"].notna()], rows["seeds"].max() > 1
    if banded.empty:
        return f"mean over {seed_count(rows)}" if has_seeds else "one seed"
    over = spread_over(banded).replace("seeds", seed_count(rows), 1)
    return f"mean {markup.plus_minus} {markup.escape(_ERRORS[band])} over {over}"


def tabulate(chart: Chart, markup: Markup) -> str:
    """Format the chart as a table, with a row for each series and a column for each value of x."""
    if chart.own is not None:
        return _with_own_means(chart, markup)
    view = for_table(chart, markup.escape)
    rows, is_along_cost = view.means, chart.is_progress and chart.x != "round"
    series = [*chart.by, *filter(None, [chart.y])]
    down, across = (series, [chart.x]) if chart.x else (series, [])
    # A cost and its unit are then named once, over the first column.
    is_cost_down = is_along_cost and len(rows[series].drop_duplicates()) <= 8
    if chart.x and (not series or rows[chart.x].nunique() > 8 or is_cost_down):
        down, across = across, down

    cells: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
    for _, row in rows.iterrows():
        cells.setdefault(tuple(row[down]), {})[tuple(row[across])] = _cell(view, row, markup)
    lines, columns = _distinct(view, down), _distinct(view, across)
    header = [view.name(across, column) or view.heading for column in columns]
    if across == [chart.x] and is_along_cost:
        header = [f"{view.title(chart.x)} = {_place(view, across, x)}" for x in columns]
    elif across == [chart.x]:
        symbol, unit = labels.symbol(chart.x, markup.escape), view.symbol(view.xunit)
        header = [
            f"{symbol} = {view.tick(chart.x, x)} {unit}" if view.is_converted(chart.x, x) else name
            for (x,), name in zip(columns, header, strict=True)
        ]
    grid = [[view.title(down[0]) if len(down) == 1 else "", *header]]
    for line in lines:
        grid.append([_place(view, down, line), *(cells[line].get(one, "") for one in columns)])
    notes = _notes(view, markup)
    if is_along_cost:
        notes.append(interpolation_note(view, chart.x))
    return markup.render(grid, [*notes, *method_notes(view), *flag_notes(rows, chart)])


def _with_own_means(chart: Chart, markup: Markup) -> str:
    """Format a row for each series: its own mean, and its paired difference from the baseline."""
    assert chart.own is not None
    own = for_table(replace(chart, rows=chart.own, versus=()), markup.escape)
    display = replace(chart.display, band=chart.display.band or "ci")
    gaps = for_table(replace(chart, display=display), markup.escape)
    by, as_interval = list(chart.by), gaps.band == "ci"
    means = {tuple(row[by]): _cell(own, row, markup) for _, row in own.means.iterrows()}
    differences = {
        tuple(row[by]): _cell(gaps, row, markup, as_interval=as_interval)
        for _, row in gaps.means.iterrows()
    }
    unit = gaps.symbol(gaps.unit)
    heading = f"Difference from {gaps.baseline}" + f" ({unit})" * bool(unit)
    grid = [[own.title(by[0]) if len(by) == 1 else "", own.heading, heading]]
    # A series that lacks a key has one mean, and a difference for each of the baseline's values.
    for line in dict.fromkeys([*_distinct(own, by), *_distinct(gaps, by)]):
        cells = (column.get(line, markup.dash) for column in (means, differences))
        grid.append([_place(own, by, line), *cells])
    method = _method(gaps.means, markup, gaps.band)
    if as_interval and gaps.means["error"].notna().any():
        method = f"mean over {seed_count(gaps.means)}, with its {markup.escape(_ERRORS['ci'])}"
    notes = [*_notes(own, markup), f"{heading}: {method}.", *method_notes(gaps)]
    return markup.render(grid, notes + flag_notes(pd.concat([own.means, gaps.means]), chart))


def _place(view: View, keys: list[str], values: tuple[str, ...]) -> str:
    """Return the text of a row's first cell."""
    if view.chart.is_progress and (keys, values) == ([view.chart.x], ("",)):
        return "none"
    return view.tick(keys[0], values[0]) if len(keys) == 1 else view.name(keys, values)


def _notes(view: View, markup: Markup) -> list[str]:
    """Return the notes that explain the numbers in a cell."""
    rows = view.means
    notes = [f"{view.heading}: {_method(rows, markup, view.band)}."]
    if view.unit.decibels and rows["error"].notna().any():
        notes.append("Square brackets hold the ends of that range.")
    if rows["predicted"].notna().any():
        notes.append("Closed forms in brackets.")
    return notes


def _distinct(view: View, keys: list[str]) -> list[tuple[str, ...]]:
    if len(keys) == 1:
        return [(value,) for value in view.values(keys[0])]
    rows = view.means
    if view.chart.y in dict(view.chart.display.order):  # the view has ordered only the series
        rank = {value: index for index, value in enumerate(view.values(view.chart.y))}
        rows = rows.iloc[rows[view.chart.y].map(rank).argsort(kind="stable")]
    return list(dict.fromkeys(tuple(values) for values in rows[keys].to_numpy()))


def comparison_table(cells: Source, out: str | Path | None = None, *, decimals: int = 1) -> str:
    """Format a table that sets your mean ± standard error beside each of a paper's figures.

    ``cells`` has one row for each seed of each cell of the paper's table. Its columns ``row`` and
    ``column`` hold the cell's headings, which keep their order. ``published`` holds the paper's
    figure as a number or as text, and may be empty. ``value`` holds your result in the same unit.
    The columns ``seed``, ``status``, ``runaway`` and ``note`` are optional.

    A cell counts as not run if its only row has neither a value nor a status. Rows and columns in
    which nothing was run are left out.

    ``out`` is a .md or .tex file, and ``cells`` is written beside it as a CSV. The function returns
    the table's text, which is Markdown if there is no ``out``.

    ```python
    import pandas as pd

    ours = {"row": "MetaVers", "column": "50 clients", "published": 90.8, "value": [90.1, 90.7]}
    otaflsim.figures.comparison_table(pd.DataFrame(ours), "table.tex")
    ```
    """
    suffix = ".md" if out is None else Path(out).suffix.lower()
    if suffix not in MARKUPS:
        raise InputError(f"{out}: a table's name must end in {' or '.join(MARKUPS)}")
    beside = None if out is None else Path(out).with_suffix(".csv")
    if beside and beside.exists() and not has_column(beside, "published"):
        raise InputError(f"{out}: its cells would replace {beside}; choose another name")
    markup = MARKUPS[suffix]
    table = read_comparison(cells)
    written, measured = {}, {}
    for place, seeds in table.groupby(["row", "column"], sort=False):
        ours, text = _summarise(seeds), markup.dash
        if ours is not None:
            measured[place], text = ours, _ours(ours, markup, decimals)
        written[place] = text + _published(seeds["published"], markup, decimals)
    shown = list(measured or written)
    lines = [row for row in table["row"].unique() if row in {row for row, _ in shown}]
    columns = [name for name in table["column"].unique() if name in {name for _, name in shown}]
    grid = [["", *map(markup.escape, columns)]]
    for row in lines:
        grid.append([markup.escape(row), *(written.get((row, column), "") for column in columns)])
    kept = [place for place in written if place[0] in lines and place[1] in columns]
    notes = ["Published figures in brackets."] * any("(" in written[place] for place in kept)
    if len(kept) > len(measured):
        notes.append("A dash: not run.")
    if len(kept) < len(written):
        notes.append("Rows and columns in which nothing was run are left out.")
    if measured:
        rows = pd.DataFrame(list(measured.values())).rename(columns={"sem": "error"})
        notes = [f"Ours: {_method(rows, markup)}.", *notes, *flag_notes(rows)]
    notes += map(markup.escape, _cell_notes(table, set(measured)))
    text = markup.render(grid, notes)
    if out is not None:
        write_text(Path(out), text)
        write_cells(table, Path(out).with_suffix(".csv"))
    return text


def read_comparison(cells: Source) -> pd.DataFrame:
    """Read the cells that `comparison_table` takes or wrote, as text."""
    table = read_cells(cells, [*_REQUIRED, "seed", "status", "runaway", "note"]).apply(texts)
    owner = "the DataFrame" if isinstance(cells, pd.DataFrame) else cells
    for name in _REQUIRED:
        if name not in table:
            raise InputError(f"{owner} has no {name!r}; give row, column, published and value")
    for name in ("row", "column"):
        for place in table.index[table[name] == ""]:
            raise InputError(f"{place}: has no {name}; name its cell, or remove the line")
        check_spelling(table[name].unique(), f"{owner}: the {name}")
    return table


def _cell_notes(table: pd.DataFrame, measured: set[tuple[str, str]]) -> Iterator[str]:
    """Yield each distinct ``note`` with its cells. A row's name stands for all of its results."""
    noted = table[table["note"] != ""] if "note" in table else table.assign(note="")[:0]
    for note, cells in noted.groupby("note", sort=False):
        places = list(zip(cells["row"], cells["column"], strict=True))
        split = {row for row, _ in measured.symmetric_difference(places)}
        names = dict.fromkeys(f"{row}, {column}" if row in split else row for row, column in places)
        yield f"{'; '.join(names) if split else 'All our results'}: {note}."


def _summarise(seeds: pd.DataFrame) -> pd.Series | None:
    """Return the estimate and the counts of one cell, or None if it was not run."""
    seeds = seeds.reindex(columns=["value", "seed", "status", "runaway"], fill_value="")
    repeated = seeds.index[seeds["seed"].duplicated() & (seeds["seed"] != "")]
    if len(repeated):
        raise InputError(f"{repeated[0]} repeats a seed of its cell; give each run's last row only")
    values = numbers(seeds["value"])
    if values.isna().all() and (seeds["status"] == "").all():
        return None
    status = statuses(seeds["status"].replace("", "done"))
    used = (status == "done") & np.isfinite(values)
    runaway = numbers(seeds["runaway"]) > 0
    return pd.Series(estimate(values[used].to_numpy()) | count(fates_of(status, used, runaway)))


def _ours(row: pd.Series, markup: Markup, decimals: int) -> str:
    """Format our mean and error with the paper's decimals, so that the two can be compared."""
    parts = [f"{part:.{decimals}f}" for part in row[["mean", "sem"]] if np.isfinite(part)]
    return (f" {markup.plus_minus} ".join(parts) or "n/a") + _raised(flags(row), markup)


def _published(cells: pd.Series, markup: Markup, decimals: int) -> str:
    given = cells[cells != ""].drop_duplicates()
    if len(given) > 1:
        raise InputError(f"{given.index[1]}: a second published figure for one cell; keep one")
    if given.empty:
        return ""
    text = given.iloc[0]
    value = number(text)
    # A published figure is padded to our decimals, but never rounded.
    is_short = value is not None and round(value, decimals) == value
    return f" ({value:.{decimals}f})" if is_short else f" ({markup.escape(text)})"
