"""Computes differences from a baseline seed by seed, which cancels the variation they share."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.figures import estimates
from otaflsim.figures.cells import ordered, setting
from otaflsim.figures.chart import Chart
from otaflsim.figures.estimates import Row
from otaflsim.figures.labels import TUNED
from otaflsim.figures.results import Results

Group = tuple[dict[str, str], pd.DataFrame]
"""A place in the chart, and the runs there."""

# These keys only name runs. So a baseline can be paired with runs that have other values of them.
_NAMES = ("label", "source", "experiment")
_OPEN = ({""}, {TUNED})


def fill(chart: Chart, results: Results) -> Chart:
    """Return the chart with its differences from the baseline that ``chart.versus`` names."""
    named = dict(chart.versus)
    series: dict[tuple[str, ...], list[Group]] = {}
    for place, runs in estimates.groups(chart, results):
        series.setdefault(tuple(place[key] for key in named), []).append((place, runs))
    option = " ".join(f"--versus {key}={value}" for key, value in named.items())
    baseline = series.pop(tuple(named.values()), [])
    if not baseline or not series:
        lacking = "another series to compare with it" if baseline else "a run with all of these"
        raise InputError(f"{option}: a comparison needs {lacking}; check this option and --where")
    rows, is_paired = [], False
    for groups in series.values():
        for place, own, base in _partners(groups, baseline, named):
            is_paired |= bool(set(own["seed"]) & set(base["seed"]))
            found = _curve(chart, own, base) if chart.is_progress else [_outcome(chart, own, base)]
            rows += [place | row for row in found]
    if not is_paired:
        raise InputError(
            f"{option}: no other run has the seed and the remaining keys of one of its runs; "
            "sweep both over the same seeds, and give each key that sets it apart to --versus"
        )
    # A line joins its points in the order of their rows.
    for key in reversed(chart.by if chart.is_progress else chart.places):
        rank = {value: index for index, value in enumerate(ordered(results.rows[key]))}
        rows.sort(key=lambda row: rank[str(row[key])])
    return estimates.with_rows(chart, rows)


def _partners(
    groups: list[Group], baseline: list[Group], named: Mapping[str, str]
) -> list[tuple[dict[str, str], pd.DataFrame, pd.DataFrame]]:
    """Pair each group of one series with the baseline's runs at the same place, which may be none.

    A key that one side never sets matches any value on the other side. For example, the ideal link
    has no SNR. The same holds for a key that one side tunes.
    """
    ours, theirs = (
        {key: {place[key] for place, _ in side} for key in side[0][0] if key not in named}
        for side in (groups, baseline)
    )
    lone = [
        key
        for key in ours
        if len(theirs[key]) == 1 and (key in _NAMES or theirs[key] in _OPEN or ours[key] == {TUNED})
    ]
    borrowed = [key for key in ours if ours[key] in _OPEN and key not in (*_NAMES, *lone)]
    compared = [key for key in ours if key not in (*borrowed, *lone)]
    partners = []
    for place, runs in groups:
        alike = [
            (place | {key: other[key] for key in borrowed}, runs, base)
            for other, base in baseline
            if all(other[key] == place[key] for key in compared)
        ]
        partners += alike or [(place, runs, runs[:0])]
    return partners


def _joined(own: pd.DataFrame, base: pd.DataFrame) -> pd.DataFrame:
    """Return the flags of each pair: those of either run, and ``missing`` if one run is absent."""
    sides = pd.concat([own, base]).groupby(level=0, sort=False)
    fates, is_whole = sides.any(), sides.size() == 2
    return fates.assign(
        averaged=sides["averaged"].all() & is_whole, missing=fates["missing"] | ~is_whole
    )


def _outcome(chart: Chart, own: pd.DataFrame, base: pd.DataFrame) -> Row:
    (ours, our_fates), (theirs, their_fates) = (estimates.outcomes(chart, r) for r in (own, base))
    fates = _joined(our_fates, their_fates)
    seeds = fates.index[fates["averaged"]]
    return estimates.estimate((ours[seeds] - theirs[seeds]).to_numpy()) | estimates.count(fates)


def _curve(chart: Chart, own: pd.DataFrame, base: pd.DataFrame) -> list[Row]:
    """Return the difference curve of the pairs in which both runs finished.

    It covers the rounds or the range of cost that all those runs share.
    """
    x, value = chart.x, chart.value
    if any((r["status"] == "done").any() and estimates.is_free(chart, r) for r in (own, base)):
        raise InputError(f"--versus: a series spends no {x}, so compare them with --x round")
    (ours, our_fates), (theirs, their_fates) = (estimates.courses(chart, r) for r in (own, base))
    fates = _joined(our_fates, their_fates)
    seeds, counts = fates.index[fates["averaged"]], estimates.count(fates)
    if seeds.empty:
        return [{x: ""} | counts]
    sides = [runs[runs["seed"].isin(seeds)] for runs in (ours, theirs)]
    first, second = ([at for at, _ in estimates.align(runs, x, value)] for runs in sides)
    grid = np.intersect1d(first, second)
    if x != "round" and first and second:
        grid = np.union1d(first, second)
        grid = grid[(grid >= max(first[0], second[0])) & (grid <= min(first[-1], second[-1]))]
    if not len(grid):
        raise InputError(f"--versus: a series shares no {x} with the baseline; use --kind bars")
    gaps, harmed = [], np.zeros(len(grid), int)
    for seed in seeds:
        pair = [runs[runs["seed"] == seed] for runs in sides]
        with np.errstate(over="ignore"):  # an image warns of what it cannot show
            gaps.append(np.subtract(*(np.interp(grid, run[x], run[value]) for run in pair)))
        harmed += grid >= pd.concat(run.loc[run[estimates.HARMED], x] for run in pair).min()
    rows = [
        {x: setting(at)} | estimates.estimate(values) | counts | {"runaway": runaways}
        for at, values, runaways in zip(grid, np.transpose(gaps), harmed, strict=True)
    ]
    rows[-1] |= counts
    return rows
