"""Decides which rows go in which panel, and where each panel goes on the page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.figures.view import View

_MOST_SERIES = {"progress": 16, "curves": 16, "bars": 40}
_MOST_DOWN = 7
_MOST_ACROSS = {"column": 3, "page": 6}


@dataclass(frozen=True)
class Panel:
    """One pair of axes."""

    view: View
    rows: pd.DataFrame
    """The rows of the view that this panel shows. There may be none."""
    by: tuple[str, ...]
    """The keys that tell its series apart."""
    title: str = ""
    side: str = ""
    """The title of the panel's row, which only the last panel in the row carries."""

    def series(self) -> list[tuple[str, pd.DataFrame]]:
        """Return each series' name and rows."""
        return list(self.view.series(self.rows, self.by)) if len(self.rows) else []


@dataclass(frozen=True)
class Page:
    """Panels in reading order."""

    panels: list[Panel]
    across: int
    width: str

    @property
    def down(self) -> int:
        """The number of rows."""
        return math.ceil(len(self.panels) / self.across)


def arrange(views: Sequence[View], width: str | None) -> Page:
    """Arrange the views in panels. Without a ``width``, use the narrowest that suits them."""
    grids = [_grid(view, _MOST_ACROSS[width or "page"]) for view in views]
    panels = [panel for found, _ in grids for panel in found]
    across = grids[0][1] if len(grids) == 1 else None
    width = width or ("page" if (across or len(panels)) > 1 else "column")
    page = Page(panels, across or _wrapped(len(panels), width), width)
    if page.across > _MOST_ACROSS[width] or page.down > _MOST_DOWN:
        wider = "use --width page, or " if width == "column" else ""
        raise InputError(
            f"{page.down} rows of {page.across} panels do not fit on a page; "
            f"{wider}choose other keys for --row and --column, or fix one with --where KEY=VALUE"
        )
    for panel in panels:
        count, most = len(panel.series()), _MOST_SERIES.get(panel.view.chart.kind, 1)
        if count > most:
            is_bars = panel.view.chart.kind == "bars"
            panelled = "" if is_bars else "make panels with --row KEY and --column KEY, or "
            raise InputError(
                f"{', '.join(panel.by)} make {count} series, over the {most} that can be told "
                f"apart; {panelled}fix a key with --where KEY=VALUE"
            )
    return page


def _wrapped(count: int, width: str) -> int:
    """Return how many panels stand side by side, when their positions carry no meaning."""
    if width == "column":
        return 1 if count <= 3 else 2
    return count if count <= 3 else 3 if count in (5, 6, 9) else 4 if count <= 24 else 6


def _grid(view: View, most_across: int) -> tuple[list[Panel], int | None]:
    """Return a view's panels, and the number in each row, which is None if they may wrap."""
    down, across = _keys(view, most_across)
    by = tuple(key for key in view.chart.by if key not in (*down, *across))
    lines, columns = _places(view, down, by), _places(view, across, by)
    panels = []
    for line in lines:
        for column in columns:
            rows = view.rows
            for key, value in zip([*down, *across], [*line, *column], strict=True):
                rows = rows[(rows[key] == value) | is_shared(view, key, by).loc[rows.index]]
            title = view.name(across, column) if line == lines[0] else ""
            panels.append(Panel(view, rows, by, title if across else view.name(down, line)))
        if across:
            panels[-1] = replace(panels[-1], side=view.name(down, line))
    return panels, len(columns) if down else None


def _keys(view: View, most_across: int) -> tuple[list[str], list[str]]:
    """Return the keys of the rows and of the columns. A heat map needs a panel for every series."""
    display = view.chart.display
    down, across = ([key] if key else [] for key in (display.row, display.column))
    rest = [key for key in view.chart.by if key not in (*down, *across)]
    if view.chart.kind != "heatmap" or not rest:
        return down, across
    if down or across:
        return (down, across + rest) if down else (rest, across)
    count = len(_places(view, rest))
    for key in sorted(rest, key=lambda key: (-len(view.values(key)), -rest.index(key))):
        others = [other for other in rest if other != key]
        columns, lines = len(view.values(key)), len(_places(view, others))
        is_full = others and lines * columns == count
        if is_full and 1 < columns <= most_across and lines <= _MOST_DOWN:
            return others, [key]
    return [], rest


def _places(view: View, keys: list[str], by: Sequence[str] = ()) -> list[tuple[str, ...]]:
    """Return the values of ``keys`` that get a row or a column."""
    if len(keys) == 1:
        own = set(view.rows.loc[~is_shared(view, keys[0], by), keys[0]])
        return [(value,) for value in view.values(keys[0]) if value in own]
    return list(dict.fromkeys(map(tuple, view.rows[keys].to_numpy())))


def is_shared(view: View, key: str, by: Sequence[str]) -> pd.Series:
    """Mark the rows of any series that never sets ``key``. All panels repeat such a control."""
    is_unset = view.rows[key] == ""
    if not by or is_unset.all():
        return is_unset & False
    return is_unset.groupby([view.rows[other] for other in by]).transform("all")
