"""Computes a chart's rows: the means over seeds, their intervals, and each seed's outcome."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from otaflsim.core.errors import InputError, warn
from otaflsim.figures.cells import ordered, setting
from otaflsim.figures.chart import COLUMNS, COUNTS, FLAGS, Chart, without_partial_costs
from otaflsim.figures.equal_cost import end_together, read_at
from otaflsim.figures.labels import score_of
from otaflsim.figures.results import Results
from otaflsim.figures.runaways import harmful

Row = dict[str, object]
HARMED = "harmed by a runaway"
"""The column that `groups` adds to the runs."""


def estimate(values: Sequence[float] | np.ndarray) -> Row:
    """Return the mean, its standard error and Student's 95% interval, or NaN for too few values."""
    count = len(values)
    # Dividing by a power of two is exact, and keeps sums and squares from overflowing.
    scale = 2.0 ** (math.frexp(np.abs(values).max(initial=0))[1] - 1)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.divide(values, scale)
        mean = np.mean(scaled) * scale if count else np.nan
        sem = np.std(scaled, ddof=1) / np.sqrt(count) * scale if count > 1 else np.nan
        half = stdtrit(count - 1, 0.975) * sem
        return {"mean": mean, "sem": sem, "low": mean - half, "high": mean + half}


def fates_of(status: pd.Series, used: pd.Series, runaway: pd.Series) -> pd.DataFrame:
    """Return for each run whether it is ``averaged`` (from ``used``), and each of the `FLAGS`."""
    fate = status.mask((status == "done") & ~used, "missing")
    flags = {name: fate == name for name in FLAGS}
    return pd.DataFrame(flags | {"averaged": used, "runaway": runaway}).astype(bool)


def count(fates: pd.DataFrame) -> Row:
    """Count the runs in ``fates``, for each of the `COUNTS`."""
    return {name: int(fates[name].sum()) for name in fates} | {"seeds": len(fates)}


def fill(chart: Chart, results: Results) -> Chart:
    """Return the chart with its rows computed from ``results``."""
    rows = []
    for place, runs in groups(chart, results):
        found = _progress(chart, runs) if chart.is_progress else [_outcome(chart, runs)]
        rows += [place | row for row in found]
    return with_rows(chart, rows)


def groups(chart: Chart, results: Results) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """Yield each place in the chart with its runs, which differ only in their seed."""
    places = list(chart.by) if chart.is_progress else chart.places
    table = results.rows.assign(**{HARMED: harmful(results.rows)})
    extras = ["round", f"{chart.value}_sem", f"{chart.value}_predicted"]
    table = table.assign(**{name: np.nan for name in extras if name not in table})
    for place in reversed(places):
        rank = {value: index for index, value in enumerate(ordered(results.rows[place]))}
        table = table.iloc[table[place].map(rank).argsort(kind="stable")]
    for values, runs in table.groupby(places, sort=False) if places else [((), table)]:
        if runs.drop_duplicates("point")["seed"].duplicated().any():
            raise InputError(
                "two runs have the same seed and swept keys, so they are not repeats; "
                "put what differs in a column between seed and status"
            )
        yield dict(zip(places, values, strict=True)), runs


def with_rows(chart: Chart, rows: list[Row]) -> Chart:
    """Return the chart with these rows. A count that is absent becomes zero."""
    filled = pd.DataFrame(rows).reindex(columns=[*chart.places, *COLUMNS])
    filled[list(COUNTS)] = filled[list(COUNTS)].fillna(0)
    filled["lone_seed"] = [row.get("lone_seed", "") for row in rows]
    return replace(chart, rows=without_partial_costs(filled))


def outcomes(chart: Chart, runs: pd.DataFrame) -> tuple[pd.Series, pd.DataFrame]:
    """Return one value for each seed, and the seed's flags.

    The value is the last value of the metric, its value at a cost, or the cost to reach the target.
    """
    last = runs.drop_duplicates("seed", keep="last").set_index("seed")
    status = last["status"]
    if chart.at is not None:
        return _at_cost(chart.value, *chart.at, runs, last)
    if chart.target is not None:
        found = {seed: _cost(chart, run) for seed, run in runs.groupby("seed")}
        # A seed that was never scored says nothing about the cost, unless it diverged.
        has_tried = last.index.isin(runs.loc[runs[chart.goal].notna(), "seed"])
        unreached = pd.Series([found[seed] is None for seed in last.index], last.index, bool)
        unreached &= has_tried | (status == "diverged")
        costs = pd.Series(found, last.index, float)
        # A seed that diverged after it reached the target has a cost all the same.
        used = np.isfinite(costs)
        fates = fates_of(status, used, last[HARMED])
        return costs, fates.assign(unreached=unreached, missing=fates["missing"] & ~unreached)

    used = (status == "done") & np.isfinite(last[chart.value])
    # Under patience each seed ends when it has its best round, whose score is the result.
    is_selected = "_selected" in chart.value and not end_together(runs)
    if last.loc[used, "round"].nunique() > 1 and not is_selected:
        seeds = runs[runs["seed"].isin(last.index[used])].groupby("round").size()
        shared = seeds.index[seeds == used.sum()].max()
        other = f", or at one round, with --where round={shared:.0f}" if shared > 0 else ""
        selected = f"{chart.value}_selected"
        best = f"; or at their best rounds, with --value {selected}" * (selected in runs)
        raise InputError(
            "seeds of one setting end at different rounds; compare them at one cost, "
            f"with --at COST=VALUE{other}{best}"
        )
    return last[chart.value], fates_of(status, used, last[HARMED])


def _at_cost(
    metric: str, cost: str, amount: float, runs: pd.DataFrame, last: pd.DataFrame
) -> tuple[pd.Series, pd.DataFrame]:
    """Read each seed's metric at ``amount`` of ``cost``, and return it with the seed's flags.

    A run that reached the cost counts as it stood then, whatever happened to it later.
    """
    values, status = pd.Series(np.nan, last.index), last["status"].copy()
    harmed, unreached = last[HARMED].copy(), pd.Series(False, last.index)
    for seed, run in runs.groupby("seed"):
        values[seed], row = read_at(run, metric, cost, amount)
        if row is not None:
            status[seed], harmed[seed] = "done", run[HARMED].iloc[row]
        else:
            # As with a target, a seed that was never scored says nothing, unless it diverged.
            has_tried = run[[metric, cost]].notna().all(axis="columns").any()
            unreached[seed] = has_tried or status[seed] == "diverged"
    fates = fates_of(status, np.isfinite(values), harmed)
    return values, fates.assign(unreached=unreached, missing=fates["missing"] & ~unreached)


def _cost(chart: Chart, run: pd.DataFrame) -> float | None:
    """Interpolate the cost at which a run first meets the target. Return None if it never does."""
    assert chart.target is not None
    scored = run[run[chart.goal].notna()]
    costs, goals = scored[chart.value].tolist(), scored[chart.goal].tolist()
    short = [chart.target - goal if chart.rises else goal - chart.target for goal in goals]
    first = next((index for index, gap in enumerate(short) if gap <= 0), None)
    if first is None:
        return None
    if first == 0 or not all(map(math.isfinite, [*short[first - 1 : first + 1], costs[first - 1]])):
        return costs[first]
    beyond = short[first] / (short[first] - short[first - 1])
    return costs[first] - beyond * (costs[first] - costs[first - 1])


def _outcome(chart: Chart, runs: pd.DataFrame) -> Row:
    values, fates = outcomes(chart, runs)
    row = estimate(values[fates["averaged"]].to_numpy()) | count(fates)
    if chart.target is not None or chart.at is not None:
        return row
    kept = runs.drop_duplicates("seed", keep="last").set_index("seed")[fates["averaged"]]
    if len(kept) == 1:
        # A link-only point is itself a mean over many trials.
        mean, sem = kept.iloc[0][[chart.value, f"{chart.value}_sem"]]
        row |= {"sem": sem, "low": mean - ndtri(0.975) * sem, "high": mean + ndtri(0.975) * sem}
    return row | {"predicted": kept[f"{chart.value}_predicted"].mean(skipna=False)}


def is_free(chart: Chart, runs: pd.DataFrame) -> bool:
    """Return whether the runs spend none of the cost on the x axis."""
    return chart.x != "round" and not (runs[chart.x] > 0).any()


def courses(chart: Chart, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows that can be drawn as curves, and each seed's flags."""
    if (runs.groupby("seed")[chart.x].diff() < 0).any():
        raise InputError(
            f"--x {chart.x}: this metric does not accumulate, so it cannot be an axis; use a "
            "swept key, round or a cost"
        )
    last = runs.drop_duplicates("seed", keep="last").set_index("seed")
    valid = runs[np.isfinite(runs[chart.x]) & np.isfinite(runs[chart.value])]
    used = (last["status"] == "done") & last.index.isin(valid["seed"])
    # A curve that ends in an overflow must not pass for a finished one.
    used &= ~np.isinf(last[chart.value]) | (score_of(chart.value) is None)
    return valid, fates_of(last["status"], used, last[HARMED])


def _progress(chart: Chart, runs: pd.DataFrame) -> list[Row]:
    """Return the mean curve of the finished seeds, followed by the curve of each other seed."""
    x, value = chart.x, chart.value
    valid, fates = courses(chart, runs)
    if is_free(chart, runs):
        # A series that costs nothing, such as the ideal link, is drawn as a horizontal line.
        return [{x: ""} | _outcome(chart, runs)]
    counts, onsets = count(fates), runs[runs[HARMED]].groupby("seed")[x].min()
    finished = valid[valid["seed"].isin(fates.index[fates["averaged"]])]
    rows: list[Row] = []
    for position, values in align(finished, x, value):
        runaways = int((onsets <= position).sum())
        rows.append({x: setting(position)} | estimate(values) | counts | {"runaway": runaways})
    rows = rows or [{x: ""}]
    rows[-1] |= counts
    for _, lone in valid.drop(finished.index).iterrows():
        alone = {"lone_seed": lone["seed"] or "0", "seeds": 1, lone["status"]: 1}
        rows.append({x: setting(lone[x]), "mean": lone[value]} | alone)
    return rows


def align(runs: pd.DataFrame, x: str, value: str) -> list[tuple[float, np.ndarray]]:
    """Return the points (x, each seed's value), over the range of x that every seed covers.

    If the seeds spend at different rates, each is interpolated at the mean cost that they had spent
    by each round. Beyond the rounds that they share, the points are those of the seed with the most
    evaluations.
    """
    if runs.empty:
        return []
    wide = pd.DataFrame({"x": runs[x], "value": runs[value]})
    wide = wide.set_axis(pd.MultiIndex.from_frame(runs[["round", "point"]])).unstack()
    common = wide.dropna()
    is_ragged = common.empty or common.index[-1] < wide.index[-1]
    if is_ragged and (not end_together(runs) or (common.empty and x == "round")):
        warn(
            f"seeds have {value} up to different rounds, so the curve shows only what they share; "
            "to compare them at one cost, use --at COST=VALUE"
        )
    spent, values = common["x"].to_numpy(), common["value"].to_numpy()
    if x == "round" or (not is_ragged and (spent == spent[:, :1]).all()):
        return list(zip(spent[:, 0], values, strict=True))
    seeds = [(run[x].to_numpy(), run[value].to_numpy()) for _, run in runs.groupby("point")]
    start, stop = max(own[0] for own, _ in seeds), min(own[-1] for own, _ in seeds)
    if start > stop:
        raise InputError(
            f"--x {x}: the seeds share no range of it, so they have no mean; draw each with --by "
            "seed"
        )
    grid = spent.mean(axis=1)
    if is_ragged:
        longest = max((own for own, _ in seeds), key=len)
        grid = np.r_[grid, longest[longest > grid.max(initial=-np.inf)], stop]
    grid = np.unique(grid.clip(start, stop))
    return list(zip(grid, np.transpose([np.interp(grid, *seed) for seed in seeds]), strict=True))
