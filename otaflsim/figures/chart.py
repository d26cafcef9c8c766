"""A chart: the numbers of one plot and how to show them. A figure's CSV holds its charts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.figures.cells import Source, number, numbers, read_cells, texts
from otaflsim.figures.display import Display, Name, texts_of

LOGS = ("auto", "x", "y", "xy", "none")
ESTIMATES = ("mean", "sem", "low", "high", "predicted")

FLAGS = {
    "diverged": ("D", "diverged"),
    "failed": ("F", "failed"),
    "pending": ("U", "unfinished"),
    "missing": ("M", "without a value"),
    "unreached": ("N", "missed the target"),
    "runaway": ("R", "ran away"),
}
"""What can befall a seed: the column that counts it, its letter and its words."""
COUNTS = ("seeds", "averaged", *FLAGS)
COLUMNS = (*ESTIMATES, *COUNTS, "lone_seed")
_OPTIONS = ("kind", "value", "x", "y", "by", "goal", "target", "log")


@dataclass(frozen=True)
class Chart:
    """The numbers of one metric, and how they are shown."""

    kind: str
    """``progress`` (along each run), ``curves`` (along a swept key), ``heatmap`` or ``bars``."""
    value: str
    """The metric shown."""
    x: str = ""
    y: str = ""
    by: tuple[str, ...] = ()
    goal: str = ""
    """If set, ``value`` is read when this metric first reaches ``target``."""
    target: float | None = None
    log: str = "auto"
    rows: pd.DataFrame = field(default_factory=pd.DataFrame, compare=False)
    """The `places` as text, then `COLUMNS`. ``low`` and ``high`` bound the 95% interval.

    A row with a ``lone_seed`` is a point on the curve of one seed that is in no mean.
    """
    rises: bool = False
    """Whether ``goal`` reaches ``target`` from below. Only making the rows needs it."""
    versus: tuple[Name, ...] = ()
    """If set, the rows are paired differences from the runs that have these values."""
    display: Display = field(default_factory=Display)

    @property
    def places(self) -> list[str]:
        """The columns that say where a row is drawn."""
        return [*self.by, *filter(None, [self.y, self.x])]

    @property
    def is_progress(self) -> bool:
        """Whether ``x`` is a round or a cost, and not a swept key."""
        return self.kind == "progress"

    @property
    def means(self) -> pd.DataFrame:
        """The rows that summarise seeds."""
        return self.rows[self.rows["lone_seed"] == ""]

    @property
    def value_axis(self) -> str:
        """The axis that shows the metric: ``x``, ``y``, or ``c`` for the colours."""
        return {"bars": "x", "heatmap": "c"}.get(self.kind, "y")


def without_partial_costs(rows: pd.DataFrame) -> pd.DataFrame:
    """Blank the mean cost wherever a seed missed the target, since the others understate it."""
    missed = rows["unreached"] > 0
    blanks = {name: rows[name].mask(missed) for name in ESTIMATES}
    return rows.assign(**blanks, averaged=rows["averaged"].mask(missed, 0))


def flags(row: pd.Series) -> str:
    """What befell a row's seeds: ``"1D 2R"`` is one diverged and two runaway."""
    return " ".join(f"{row[name]:.0f}{letter}" for name, (letter, _) in FLAGS.items() if row[name])


def to_table(charts: Sequence[Chart], width: str | None) -> pd.DataFrame:
    """A figure's CSV: its numbers, then the ``plot_*`` columns that say how to draw them."""
    tables = []
    for panel, chart in enumerate(charts):
        options = {name: getattr(chart, name) for name in _OPTIONS} | {"by": "|".join(chart.by)}
        options |= {"width": width or "auto", "panel": str(panel) if len(charts) > 1 else ""}
        versus = json.dumps(chart.versus, ensure_ascii=False) if chart.versus else ""
        options |= {"versus": versus, "display": chart.display.to_cell()}
        stated = {f"plot_{name}": v for name, v in options.items() if v not in ("", None)}
        tables.append(chart.rows.assign(**stated))
    table = pd.concat(tables, ignore_index=True).astype(dict.fromkeys(COUNTS, int))
    places = list(dict.fromkeys(place for chart in charts for place in chart.places))
    return table[[*places, *(column for column in table if column not in places)]]


def from_table(source: Source) -> tuple[list[Chart], str | None]:
    """The charts and the width that `to_table` stored."""
    options = [f"plot_{name}" for name in (*_OPTIONS, "panel", "versus", "display")]
    cells = read_cells(source, [*options, *COLUMNS])
    cells = cells.assign(**cells.drop(columns=[*ESTIMATES, *COUNTS], errors="ignore").apply(texts))
    stated = cells.reindex(columns=options, fill_value="")
    charts = []
    for _, group in stated.groupby(list(stated.columns), sort=False):
        kind, value, x, y, by, goal, target, log, _, versus, display = group.iloc[0]
        keys = tuple(filter(None, by.split("|")))
        places = [*keys, *filter(None, [y, x])]
        lost = [column for column in (*places, *COLUMNS, "plot_width") if column not in cells]
        has_axes = {"progress": x, "curves": x, "heatmap": x and y, "bars": True}.get(kind)
        if lost or not has_axes or log not in LOGS or number(target) is None:
            problem = f"the column {lost[0]} is missing" if lost else "the plot_* cells are damaged"
            raise InputError(f"{group.index[0]}: {problem}; draw the figure from its results again")
        rows = cells.loc[group.index, [*places, *COLUMNS]]
        rows = rows.assign(**{name: numbers(rows[name]) for name in (*ESTIMATES, *COUNTS)})
        uncounted = rows.index[rows[list(COUNTS)].isna().any(axis="columns") | (rows["seeds"] < 1)]
        if len(uncounted):
            raise InputError(f"{uncounted[0]}: a count of seeds is missing; fill it in")
        level = float(target) if target else None
        chart = Chart(kind, value, x, y, keys, goal, level, log, without_partial_costs(rows))
        try:
            baseline = tuple((key, name) for key, name in texts_of(json.loads(versus or "[]"), 2))
            charts.append(replace(chart, versus=baseline, display=Display.from_cell(display)))
        except (TypeError, ValueError):
            raise InputError(
                f"{group.index[0]}: plot_versus or plot_display is damaged; "
                "draw the figure from its results again"
            ) from None
    width = cells["plot_width"].iloc[0]
    return charts, None if width == "auto" else width
