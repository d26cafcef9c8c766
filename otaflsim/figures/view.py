"""Presents a chart in the chosen units, names and order, with the chosen uncertainty band."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from otaflsim.core.errors import InputError, warn
from otaflsim.figures import labels, scales, units
from otaflsim.figures.cells import is_numeric, number, numbers, ordered, setting
from otaflsim.figures.chart import Chart, flags

LARGEST = 1e200
"""Beyond this, an axis's margins and ticks overflow."""
_FAR = 1e3  # in decibels


@dataclass(frozen=True)
class View:
    """A chart that is ready to be shown. Images, tables and captions are all made from it."""

    chart: Chart
    rows: pd.DataFrame
    """The chart's rows in `unit`.

    ``low`` and ``high`` bound `band`, and ``error`` is its half-width.
    """
    band: str
    unit: units.Unit
    xunit: units.Unit
    escape: labels.Escape

    @property
    def means(self) -> pd.DataFrame:
        """The rows that summarise seeds."""
        return self.rows[self.rows["lone_seed"] == ""]

    @property
    def decimals(self) -> int | None:
        """The largest number of decimals for a mean, or None for three significant digits."""
        if self.unit.decibels:
            return 1
        return 3 - self.unit.power if labels.is_accuracy(self.chart.value) else None

    @property
    def is_log(self) -> bool:
        """Whether the means are on a logarithmic scale. A heat map's colours count as y."""
        chart, means = self.chart, self.means["mean"]
        is_linear = labels.is_accuracy(chart.value) or chart.versus or self.unit.decibels
        axis = "x" if chart.kind == "bars" else "y"
        automatic = scales.is_wide(means) and not is_linear
        return scales.is_log(chart.log, axis, means, automatic=automatic)

    @property
    def span(self) -> tuple[float, float] | None:
        """The limits of the means' axis if a band without a lower end would stretch it, or None."""
        is_endless = self.rows["low"] <= self.rows["mean"].min() - _FAR
        if not (self.unit.decibels and is_endless.any()):
            return None
        means = self.means.assign(low=self.means["low"].mask(is_endless))
        shown = scales.finite(means[["mean", "low", "high", "predicted"]])
        margin = 0.08 * np.ptp(shown)
        return shown.min() - margin, shown.max() + margin

    def values(self, key: str) -> list[str]:
        """Return a key's values, in the order in which they are shown."""
        present = ordered(self.means[key])
        first = [v for k, v in self.chart.display.order if k == key and v in present]
        return list(dict.fromkeys([*first, *present]))

    def name(self, keys: Sequence[str], values: Sequence[str]) -> str:
        """Return the legend entry or title of the runs with these values."""
        return labels.series_text(keys, values, self.escape, self.chart.display.renamed)

    def tick(self, key: str, value: str) -> str:
        """Format a value for an axis or a column whose title already names its key."""
        if (key, value) in self.chart.display.renamed:
            return self.name([key], [value])
        if self.is_converted(key, value):
            shown = self.xunit(number(value))
            return setting(round(shown, 2) if self.xunit.decibels else f"{shown:.12g}")
        return labels.value_text(key, value, self.escape)

    def is_converted(self, key: str, value: str) -> bool:
        """Return whether `tick` converts this value to another number, in `xunit`."""
        is_number = key == self.chart.x and value and (key, value) not in self.chart.display.renamed
        return bool(is_number and (self.xunit.power or self.xunit.decibels))

    def title(self, key: str) -> str:
        """Return the title of an axis or column that shows a key, or the x of a progress chart."""
        words = labels.title(key, self.escape)
        if key != self.chart.x:
            return words
        if self.chart.is_progress:
            words = self._with_joules(key, words)
        return labels.with_unit(words, _unit_of_x(self.chart), self.symbol(self.xunit))

    def _with_joules(self, metric: str, words: str) -> str:
        """Add the unit to a title of energy, the only metric whose unit depends on the runs."""
        unit = self.chart.energy_unit
        return f"{words} ({unit})" if unit and metric == "energy" else words

    def _spent(self, cost: str, amount: float) -> str:
        """Format an amount of a cost, as in ``20 µJ``, ``airtime 0.5 s`` or ``round 5``."""
        own = self.chart.unit_of(cost)
        unit = units.with_prefix(amount, own) if own and amount < 0.01 else units.Unit(own)
        shown = labels.value_text(cost, setting(f"{unit(amount):.12g}"), self.escape)
        if cost in ("round", "channel_uses"):
            return f"round {shown}" if cost == "round" else f"{shown} channel uses"
        words = "" if own and cost == "energy" else self.cost_name(cost)
        return f"{words} {shown} {unit.symbol}".strip()

    def cost_name(self, cost: str) -> str:
        """Return a cost's name without its unit, for the middle of a sentence."""
        words = labels.metric_title(cost, self.escape)
        return labels.lower_first(words.removesuffix(f" ({self.chart.unit_of(cost)})"))

    def series(self, rows: pd.DataFrame, by: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield the name and the rows of each series that the keys ``by`` tell apart."""
        for values, part in rows.groupby(list(by), sort=False) if by else [((), rows)]:
            yield self.name(by, values), part

    @property
    def baseline(self) -> str:
        """The name of the series that is subtracted, if any."""
        versus = dict(self.chart.versus)
        return self.name(list(versus), list(versus.values()))

    @property
    def heading(self) -> str:
        """The title that says what the numbers are, with their unit."""
        chart, escape = self.chart, self.escape
        own = chart.unit_of(chart.value)
        words = self._with_joules(chart.value, labels.metric_title(chart.value, escape))
        bare = words.removesuffix(f" ({own})")
        unit = words.removeprefix(bare)
        if chart.target is not None:
            goal = f"{escape(chart.goal)} = {chart.target:g}"
            if labels.is_accuracy(chart.goal):
                level = escape(f"{100 * chart.target:g}%")
                goal = f"{level} {labels.title(chart.goal, escape).lower()}"
            elif labels.score_of(chart.goal):
                goal = f"{labels.lower_first(labels.METRICS[chart.goal])} = {chart.target:g}"
            bare = f"{'Rounds' if chart.value == 'round' else bare} to {goal}"
        if chart.versus:
            bare += f" minus {self.baseline}"
        if chart.at is not None:
            bare += f" at {self._spent(*chart.at)}"
        return labels.with_unit(bare + unit, own, self.symbol(self.unit))

    def label(self, axis: str, key: str = "") -> str:
        """Return the label of the ``x``, ``y`` or ``c`` axis, which shows the metric or ``key``."""
        display, is_metric = self.chart.display, axis == self.chart.value_axis
        given = getattr(display, f"{axis}label")
        if given is None:
            return self.heading if is_metric else self.title(key) if key else ""
        unit, asked = (self.unit, display.unit) if is_metric else (self.xunit, display.xunit)
        # The prefix follows the data, so the user's words cannot be trusted to name it.
        has_prefix = asked == "si" and unit.symbol and (is_metric or axis == "x")
        if has_prefix and not given.endswith(f"({unit.symbol})"):
            return f"{self.escape(given)} ({unit.symbol})"
        return self.escape(given)

    def marks(self, row: pd.Series) -> str:
        """Return a mean's `flags`, and its number of seeds if other means have more."""
        is_short = row["seeds"] < self.rows["seeds"].max()
        return " ".join(filter(None, [flags(row), f"n={row['seeds']:.0f}" * bool(is_short)]))

    def symbol(self, unit: units.Unit) -> str:
        """Return a unit's symbol, with any per cent sign escaped."""
        return unit.symbol.replace("%", self.escape("%"))


def for_table(chart: Chart, escape: labels.Escape) -> View:
    """Return the view for a table.

    By default, it has standard errors and accuracies in per cent.
    """
    return _view(chart, escape, "se", "percent" if labels.is_accuracy(chart.value) else "plain")


def for_image(chart: Chart, escape: labels.Escape) -> View:
    """Return the view for an image, without values that are too large for an axis.

    By default, it has confidence intervals, except in a heat map.
    """
    view = _view(chart, escape, "none" if chart.kind == "heatmap" else "ci", "plain")
    rows = view.rows
    is_huge = rows["mean"].abs() > LARGEST
    if count := (is_huge & (rows["lone_seed"] == "")).sum():
        warn(
            f"{chart.value} is beyond ±{LARGEST:g} in {count} of the points, which the "
            "image leaves out; the CSV has them, and so does a table"
        )
    rows = rows.assign(
        missing=rows["missing"] + rows["averaged"] * is_huge,
        averaged=rows["averaged"].mask(is_huge, 0),
        predicted=rows["predicted"].where(rows["predicted"].abs() < LARGEST),
        **{name: rows[name].mask(is_huge) for name in ("mean", "low", "high", "error")},
    )
    rows = rows[rows["mean"].notna() | (rows["lone_seed"] == "")].copy()
    if chart.kind != "heatmap":
        # A band that reaches zero has no lower end in decibels, so it runs far off the axis.
        floor = rows["mean"].min() - _FAR if view.unit.decibels else -LARGEST
        rows[["low", "high"]] = rows[["low", "high"]].clip(floor, LARGEST)
    return replace(view, rows=rows)


def _view(chart: Chart, escape: labels.Escape, band: str, unit_name: str) -> View:
    display, rows = chart.display, _in_order(chart)
    band, unit = display.band or band, _unit(chart, display.unit or unit_name)
    mean, sem = rows["mean"], rows["sem"]
    # A single seed's error is over its trials, whose standard deviation is not stored.
    deviation = (sem * np.sqrt(rows["averaged"])).where(rows["averaged"] > 1)
    error = {"ci": rows["high"] - mean, "se": sem, "sd": deviation, "none": sem * math.nan}[band]
    low, high = (rows["low"], rows["high"]) if band == "ci" else (mean - error, mean + error)
    floor, ceiling = _range(chart)
    rows = rows.assign(
        mean=unit(mean),
        predicted=unit(rows["predicted"]),
        low=unit(low.clip(lower=floor)),
        high=unit(high.clip(upper=ceiling)),
        sem=unit.of_error(sem, mean),
        error=unit.of_error(error, mean),
    )
    return View(chart, rows, band, unit, _xunit(chart), escape)


def _range(chart: Chart) -> tuple[float | None, float | None]:
    """Return the range of values that the metric can take, to which its bands are clipped."""
    if chart.versus:
        return None, None
    # A user's own objective may have a loss of either sign.
    is_signed = chart.value == "snr_db" or labels.score_of(chart.value) == "test_loss"
    is_signed |= bool((chart.rows["mean"] < 0).any())
    floor = 0 if chart.value in labels.METRICS and not is_signed else None
    return floor, 1 if labels.is_share(chart.value) else None


def _in_order(chart: Chart) -> pd.DataFrame:
    """Sort the rows so that the series named by ``--order`` come first, by its first key first."""
    rows, order = chart.rows, chart.display.order
    for key in reversed(list(dict.fromkeys(key for key, _ in order if key in chart.by))):
        rank = {value: index for index, (other, value) in enumerate(order) if other == key}
        rows = rows.iloc[rows[key].map(rank).fillna(len(order)).argsort(kind="stable")]
    return rows


def _unit(chart: Chart, name: str) -> units.Unit:
    if name == "db" and chart.versus:
        raise InputError("--unit db: a difference has no level in decibels; leave out one of them")
    own, is_amplitude = chart.unit_of(chart.value), labels.is_amplitude(chart.value)
    means = scales.finite(chart.means["mean"])
    unit = units.choose(name, "--unit", means, own, is_amplitude=is_amplitude)
    return replace(unit, symbol="% points") if name == "percent" and chart.versus else unit


def _unit_of_x(chart: Chart) -> str:
    return chart.unit_of(chart.x) if chart.is_progress else labels.unit_of(chart.x, is_key=True)


def _xunit(chart: Chart) -> units.Unit:
    name, own = chart.display.xunit or "plain", _unit_of_x(chart)
    if name == "plain":
        return units.Unit(own)
    if not is_numeric(chart.rows[chart.x]):
        raise InputError(f"--xunit {name}: {chart.x} has no numbers; leave it out")
    values = scales.finite(numbers(chart.rows[chart.x]))
    return units.choose(name, "--xunit", values, own, is_amplitude=labels.is_amplitude(chart.x))
