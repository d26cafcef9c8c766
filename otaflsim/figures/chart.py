"""Defines a chart: the numbers of one plot, and how to show them. A figure's CSV stores charts."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.figures import labels, tuning
from otaflsim.figures.cells import (
    Source,
    check_settings,
    number,
    numbers,
    read_cells,
    setting,
    texts,
)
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
"""Maps each thing that can go wrong with a seed to its letter and its words.

The keys are also the columns that count such seeds.
"""
COUNTS = ("seeds", "averaged", *FLAGS)
COLUMNS = (*ESTIMATES, *COUNTS, "lone_seed")
_OPTIONS = ("kind", "value", "x", "y", "by", "goal", "target", "log")
_EXTRAS = ("panel", "versus", "display", "at", "energy_unit", "tuned")
_OWN = {name: f"own_{name}" for name in (*ESTIMATES, *COUNTS)}


@dataclass(frozen=True)
class Chart:
    """The numbers of one metric, and how they are shown."""

    kind: str
    """The kind of plot: ``progress``, ``curves``, ``heatmap`` or ``bars``.

    ``progress`` follows each run over rounds or a cost, and ``curves`` follows a swept key.
    """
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
    """The numbers to draw. The columns are the `places` as text, and then `COLUMNS`.

    ``low`` and ``high`` bound the 95% confidence interval. A row with a ``lone_seed`` is a point on
    the curve of one seed that is left out of the means.
    """
    rises: bool = False
    """Whether ``goal`` reaches ``target`` from below. It is needed only to compute the rows."""
    versus: tuple[Name, ...] = ()
    """If set, the rows are paired differences from the runs that have these values."""
    display: Display = field(default_factory=Display)
    at: tuple[str, float] | None = None
    """If set, ``value`` is read when this cost reaches this amount."""
    energy_unit: str = ""
    """``J``, if the runs' energy is known to be in joules."""
    tuned: tuple[tuning.Tuning, ...] = ()
    """The keys that the runs tuned, with their grids."""
    own: pd.DataFrame | None = field(default=None, compare=False)
    """The `rows` without ``versus``, which a table shows beside the differences."""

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

    @property
    def shows_energy(self) -> bool:
        """Whether energy is the metric, the x axis or the cost at which the metric is read."""
        return "energy" in (self.x, self.value, self.at and self.at[0])

    def unit_of(self, metric: str) -> str:
        """Return the unit of a metric, or an empty string if it has none or the unit is unknown."""
        return self.energy_unit if metric == "energy" else labels.unit_of(metric, is_key=False)

    @property
    def flag_words(self) -> dict[str, str]:
        """What each of the `FLAGS` means here."""
        words = {name: meaning for name, (_, meaning) in FLAGS.items()}
        return words | ({"unreached": "never reached the cost"} if self.target is None else {})


def without_partial_costs(rows: pd.DataFrame) -> pd.DataFrame:
    """Blank the mean wherever a seed missed the target or the cost.

    A mean over only the other seeds would be biased.
    """
    missed = rows["unreached"] > 0
    blanks = {name: rows[name].mask(missed) for name in ESTIMATES}
    return rows.assign(**blanks, averaged=rows["averaged"].mask(missed, 0))


def flags(row: pd.Series) -> str:
    """Return the marks of a row's seeds: ``"1D 2R"`` means that one diverged and two ran away."""
    return " ".join(f"{row[name]:.0f}{letter}" for name, (letter, _) in FLAGS.items() if row[name])


def to_table(charts: Sequence[Chart], width: str | None) -> pd.DataFrame:
    """Build a figure's CSV: its numbers, and the ``plot_*`` columns that say how to draw them."""
    tables = []
    for panel, chart in enumerate(charts):
        options = {name: getattr(chart, name) for name in _OPTIONS} | {"by": "|".join(chart.by)}
        options |= {"width": width or "auto", "panel": str(panel) if len(charts) > 1 else ""}
        versus = json.dumps(chart.versus, ensure_ascii=False) if chart.versus else ""
        options |= {"versus": versus, "display": chart.display.to_cell()}
        options |= {"at": chart.at and f"{chart.at[0]}={setting(chart.at[1])}"}
        options |= {"energy_unit": chart.energy_unit, "tuned": tuning.to_cell(chart.tuned)}
        stated = {f"plot_{name}": v for name, v in options.items() if v not in ("", None)}
        # The series' own means get separate columns, so that none is mistaken for a difference.
        own = [] if chart.own is None else [chart.own.rename(columns=_OWN)]
        tables.append(pd.concat([chart.rows, *own]).assign(**stated))
    table = pd.concat(tables, ignore_index=True)
    counts = [name for name in table if name.removeprefix("own_") in COUNTS]
    table = table.astype(dict.fromkeys(counts, "Int64"))
    places = list(dict.fromkeys(place for chart in charts for place in chart.places))
    return table[[*places, *(column for column in table if column not in places)]]


def from_table(source: Source) -> tuple[list[Chart], str | None]:
    """Read the charts and the width that `to_table` stored."""
    options = [f"plot_{name}" for name in (*_OPTIONS, *_EXTRAS)]
    cells = read_cells(source, [*options, *COLUMNS])
    cells = cells.assign(
        **cells.drop(columns=[*_OWN, *_OWN.values()], errors="ignore").apply(texts)
    )
    stated = cells.reindex(columns=options, fill_value="")
    charts = []
    for _, group in stated.groupby(list(stated.columns), sort=False):
        kind, value, x, y, by, goal, target, log, *extras = group.iloc[0]
        _, versus, display, at, energy_unit, tuned = extras
        keys = tuple(filter(None, by.split("|")))
        places = [*keys, *filter(None, [y, x])]
        lost = [column for column in (*places, *COLUMNS, "plot_width") if column not in cells]
        has_axes = {"progress": x, "curves": x, "heatmap": x and y, "bars": True}.get(kind)
        if lost or not has_axes or log not in LOGS or number(target) is None:
            problem = f"the column {lost[0]} is missing" if lost else "the plot_* cells are damaged"
            raise InputError(f"{group.index[0]}: {problem}; draw the figure from its results again")
        rows, own = cells.loc[group.index], None
        if versus and set(_OWN.values()) <= set(cells):
            is_own = numbers(rows["own_seeds"]).notna()
            own = (
                rows[is_own]
                .drop(columns=list(_OWN))
                .rename(columns={v: k for k, v in _OWN.items()})
            )
            rows, own = rows[~is_own], _stored(own, places) if is_own.any() else None
        level = float(target) if target else None
        chart = Chart(kind, value, x, y, keys, goal, level, log, _stored(rows, places), own=own)
        try:
            if rows.empty or energy_unit not in ("", "J"):
                raise ValueError(energy_unit)
            baseline = tuple((key, name) for key, name in texts_of(json.loads(versus or "[]"), 2))
            chart = replace(chart, versus=baseline, display=Display.from_cell(display), at=_at(at))
            charts.append(replace(chart, energy_unit=energy_unit, tuned=tuning.from_cell(tuned)))
        except (TypeError, ValueError):
            raise InputError(
                f"{group.index[0]}: plot_at, plot_energy_unit, plot_tuned, plot_versus or "
                "plot_display is damaged; draw the figure from its results again"
            ) from None
    width = cells["plot_width"].iloc[0]
    return charts, None if width == "auto" else width


def _stored(cells: pd.DataFrame, places: list[str]) -> pd.DataFrame:
    """Convert the cells of a figure's CSV to a chart's rows."""
    rows = cells[[*places, *COLUMNS]]
    for key in set(places) - {"label", "source"}:
        check_settings(rows[key])
    rows = rows.assign(**{name: numbers(rows[name]) for name in (*ESTIMATES, *COUNTS)})
    uncounted = rows.index[rows[list(COUNTS)].isna().any(axis="columns") | (rows["seeds"] < 1)]
    if len(uncounted):
        raise InputError(f"{uncounted[0]}: a count of seeds is missing; fill it in")
    return without_partial_costs(rows)


def _at(cell: str) -> tuple[str, float] | None:
    cost, _, amount = cell.rpartition("=")
    if cell and not (cost and 0 <= float(amount) < math.inf):
        raise ValueError(cell)
    return (cost, float(amount)) if cell else None
