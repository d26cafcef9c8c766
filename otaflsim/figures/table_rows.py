"""Adds the numbers that only a table needs: values at round-number costs, and each series' mean."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.figures import estimates, pairs
from otaflsim.figures.cells import numbers, setting
from otaflsim.figures.chart import Chart
from otaflsim.figures.equal_cost import ROUNDING
from otaflsim.figures.results import Results

_MOST_COSTS = 8


def with_table_rows(chart: Chart, results: Results) -> Chart:
    """Return the chart of these ``results``, with the rows that a table shows."""
    if chart.is_progress and chart.x != "round":
        return _at_round_costs(chart, results)
    if chart.versus and not chart.x:
        return replace(chart, own=estimates.fill(replace(chart, versus=()), results).rows)
    return chart


def _at_round_costs(chart: Chart, results: Results) -> Chart:
    """Read the metric as ``--at`` does, at round-number costs that every series' curve covers."""
    x, by, means = chart.x, list(chart.by), chart.means
    spent = numbers(means[x])
    if spent.isna().all():
        return replace(chart, rows=means)
    series = spent.groupby([means[key] for key in by] or np.zeros(len(means)))
    start, stop = series.min().max(), series.max().min()
    if start > stop:
        raise InputError(
            f"--x {x}: the series share no range of it; choose some with --where, "
            f"or one cost with --at {x}=VALUE"
        )
    amounts, fill = _round_values(start, stop), (pairs if chart.versus else estimates).fill
    bars = replace(chart, kind="bars", x="")
    rows = pd.concat(
        fill(replace(bars, at=(x, amount)), results).rows.assign(**{x: setting(amount)})
        for amount in amounts
    )
    # A series that spends nothing, such as the ideal link, keeps its single value.
    levels = means[spent.isna() & means["mean"].notna()]
    if len(levels):
        rows = rows[~rows.set_index(by).index.isin(levels.set_index(by).index)]
    display = chart.display
    if display.xunit is None and chart.unit_of(x) and stop < 0.01:
        display = replace(display, xunit="si")
    rows = pd.concat([rows, levels], ignore_index=True)[means.columns]
    return replace(chart, rows=rows, display=display)


def _round_values(start: float, stop: float) -> list[float]:
    """Return at most `_MOST_COSTS` round numbers between ``start`` and ``stop``.

    They are the positive multiples of the finest suitable step of 1, 2 or 5 times a power of ten.
    """
    if stop - start <= ROUNDING * stop:
        return [stop]
    power = math.floor(math.log10((stop - start) / _MOST_COSTS))
    for digit in (1, 2, 5, 10, 20):
        step = digit * 10.0**power
        first = max(math.ceil(start * (1 - ROUNDING / 2) / step), 1)
        multiples = range(first, math.floor(stop * (1 + ROUNDING / 2) / step) + 1)
        if len(multiples) <= _MOST_COSTS:
            break
    return [float(f"{multiple * digit}e{power}") for multiple in multiples]
