"""Writes a validation's verdict, table and figures as one self-contained HTML page."""

import base64
import pprint
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import pandas as pd

from otaflsim.core.files import write_text

_STYLE = """
body { font: 15px sans-serif; max-width: 75em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } td, th { padding: .2em .6em; text-align: left }
tr { border-bottom: 1px solid #ccc }
figure { display: inline-block; margin: 1em } img { width: 22em }
"""


def write_page(
    path: Path,
    summary: Sequence[str],
    link: Mapping[str, object],
    checks: pd.DataFrame,
    figures: Sequence[Path],
) -> None:
    """Write the page. ``summary`` holds its opening lines, and ``figures`` the PNG files."""
    applies = checks["passed"].notna()
    parts = [
        f'<!doctype html><meta charset="utf-8"><title>Validation</title><style>{_STYLE}</style>',
        "<h1>Validation of a link</h1>",
        *(f"<p>{escape(line)}</p>" for line in summary),
        _html(checks[applies].drop(columns="passed")),
        "<h2>Figures</h2>",
        *map(_figure, figures),
        "<h2>Checks that do not apply</h2>",
        _html(checks.loc[~applies, ["check", "note"]]),
        f"<h2>The link</h2><pre>{escape(pprint.pformat(link, sort_dicts=False))}</pre>",
    ]
    write_text(path, "\n".join(parts) + "\n")


def _html(table: pd.DataFrame) -> str:
    return str(table.to_html(index=False, border=0, float_format="{:.4g}".format, na_rep="-"))


def _figure(png: Path) -> str:
    image = f"data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}"
    return f'<figure><img src="{image}" alt=""><figcaption>{png.stem}</figcaption></figure>'
