"""Turns a user's options into charts: what goes on each axis, and which runs are kept apart."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from otaflsim.core.errors import InputError, warn
from otaflsim.core.settings import suggest
from otaflsim.figures import equal_cost, estimates, pairs, tuning
from otaflsim.figures.cells import is_numeric, ordered
from otaflsim.figures.chart import COLUMNS, Chart
from otaflsim.figures.display import Name
from otaflsim.figures.energy import unit_of_energy
from otaflsim.figures.labels import (
    COSTS,
    METRICS,
    OPTIONAL_COSTS,
    is_accuracy,
    is_name,
    score_of,
    series_text,
)
from otaflsim.figures.names import find_value
from otaflsim.figures.options import listed, refuse_unfit, with_display
from otaflsim.figures.results import Results

KINDS = ("curves", "heatmap", "bars")


def make_chart(
    results: Results,
    *,
    x: str | None = None,
    y: str | None = None,
    value: str | None = None,
    by: Sequence[str] = (),
    target: float | None = None,
    at: str | Mapping[str, float] | None = None,
    better: str | None = None,
    kind: str | None = None,
    versus: str | Sequence[str] = (),
    **display: Any,
) -> Chart:
    """Build the chart that `plot`'s options ask for. ``display`` holds the fields of `Display`."""
    if kind is not None and kind not in KINDS:
        raise InputError(f"--kind {kind}: {suggest(kind, KINDS)}")
    named = [*at] if isinstance(at, Mapping) else [str(at).partition("=")[0]]
    for name in [value, *named, *(axis for axis in (x, y) if axis and not results.find_key(axis))]:
        _require_cost(str(name).strip().lower(), results)
    if y and not value and ({y, y.lower()} & set(results.metrics) or not results.find_key(y)):
        value, y = results.metric(y, "--y"), None
    chart = Chart(
        kind=kind or "",
        value=results.metric(value or results.headline, "--value"),
        x=_resolve_x(results, x) if x else "",
        y=results.key(y, "--y") if y else "",
    )
    if at is not None:
        if target is not None:
            raise InputError("--at fixes the cost, and --target asks for it; give one of them")
        if chart.x in results.metrics:
            raise InputError(f"--at shows one cost, so --x {x} has no range; leave out one of them")
        chart = replace(chart, at=equal_cost.parse(at, results))
    if target is not None:
        chart = _with_direction(_with_target(chart, results, target), better)
    for metric in filter(None, [chart.value, chart.goal]):
        if results.rows[metric].isna().all():
            raise InputError(f"no run has a value of {metric}; choose another metric with --value")
        _check_range(metric, results)
    chart = _with_axes(chart, results)
    chart = replace(chart, versus=_baseline(results, listed(versus)))
    refuse_unfit(display, chart.kind, chart.value_axis)
    panels = {
        n: results.key(str(display[n]), f"--{n}") for n in ("row", "column") if display.get(n)
    }
    keys = [results.key(key, "--by") for key in by]
    implied = [*(key for key, _ in chart.versus if key not in chart.places), *panels.values()]
    keys += [key for key in dict.fromkeys(implied) if key not in keys]
    chart = replace(chart, by=_series_keys(chart, results, keys))
    chart = _with_all_changes(chart, results)
    for place in chart.places:
        if chart.places.count(place) > 1:
            raise InputError(
                f"{place} is used twice; give it to one of --x, --y, --by, --row and --column"
            )
        if place in COLUMNS:
            raise InputError(f"{place} names a column of the figure's CSV; rename that key")
    if chart.is_progress:
        _warn_of_gaps(chart.value, results)
    if chart.shows_energy and "energy" in results.metrics:
        chart = replace(chart, energy_unit=unit_of_energy(results))
    chart = replace(chart, tuned=tuning.summarise(results.rows, _named_places(chart, results)))
    chart = (pairs if chart.versus else estimates).fill(chart, results)
    return with_display(chart, {**display, **panels})


def _require_cost(name: str, results: Results) -> None:
    """Refuse runs that lack this cost, since they would pass for runs that spend none of it."""
    if name not in OPTIONAL_COSTS or "round" not in results.metrics:
        return
    rows = results.rows.dropna(subset="round")
    has_cost = rows["point"].isin(rows.dropna(subset=name)["point"] if name in rows else [])
    if has_cost.all():
        return
    remedy = f"give them {OPTIONAL_COSTS[name]}"
    if not has_cost.any():
        raise InputError(f"{name}: these runs do not log it; {remedy}")
    first, varied = rows[~has_cost].iloc[0], [k for k in results.keys if rows[k].nunique() > 1]
    keys = [key for key in varied if is_name(key)] or varied
    series = series_text(keys, list(first[keys]), str) or first["source"]
    raise InputError(
        f"{name}: some runs do not log it, such as those of {series}; {remedy}, "
        "or leave them out with --where"
    )


def _named_places(chart: Chart, results: Results) -> list[str]:
    """Return the keys by which a caption may name a series: all but the numbers along an axis."""
    axes = [key for key in (chart.y, chart.x) if key in results.keys]
    return [*chart.by, *(key for key in axes if not is_numeric(results.rows[key]))]


def _baseline(results: Results, given: list[str]) -> tuple[Name, ...]:
    rows = results.rows
    values = {key: ordered(rows[key]) for key in (*results.keys, "source")}
    varied = {key: found for key, found in values.items() if len(found) > 1}
    baseline = tuple(find_value(name, varied, "--versus") for name in given)
    if len(dict(baseline)) < len(baseline):
        raise InputError(
            "--versus: this option names one series, so give it only one value of each key"
        )
    return baseline


def _check_range(metric: str, results: Results) -> None:
    """Refuse values in a unit that other tools use, since labels and units would misstate them."""
    values = results.rows[metric]
    if is_accuracy(metric):
        is_outside = (values > 1 + 1e-6) | ((values < 0) & (metric in METRICS))
        remedy = "give it as a fraction from 0 to 1, not in percent"
    else:
        is_outside = (values < 0) & (metric in ("mse", "nmse") or score_of(metric) == "test_nmse")
        remedy = f"if it is in dB, rename its column {metric}_db"
    if is_outside.any():
        row = results.rows[is_outside].iloc[0]
        raise InputError(f"{row['source']}: {metric} is {row[metric]:g}, out of range; {remedy}")


def _with_all_changes(chart: Chart, results: Results) -> Chart:
    """Add every key in which run folders differ to the keys that name the series.

    Run folders have no labels. A legend that showed one of several changes would suggest that this
    change caused the whole difference.
    """
    shown = [key for key in chart.places if key in results.keys]
    if not results.folders or "source" in chart.places or any(map(is_name, shown)):
        return chart
    varied = (key for key in results.keys if results.rows[key].nunique() > 1)
    # A key that is shown already implies the rest of its table, which some runs may lack.
    tables = tuple(f"{k.rpartition('.')[0]}." for k in shown if (results.rows[k] == "").any())
    others = [key for key in varied if key not in shown and not key.startswith(tables)]
    # Naming a key that moves in step with an axis would cut each line into its points.
    series = len(results.rows[list(chart.by)].drop_duplicates()) if chart.by else 1
    moving = [k for k in others if len(results.rows[[*chart.by, k]].drop_duplicates()) > series]
    if moving:
        warn(f"these runs also differ in {', '.join(moving)}, in step with the figure's axis")
    return replace(chart, by=(*chart.by, *(key for key in others if key not in moving)))


def _warn_of_gaps(metric: str, results: Results) -> None:
    """Warn if a score overflowed within a run, because its curve skips that point silently."""
    ends = results.rows.drop_duplicates("point", keep="last")
    # A seed that ends in an overflow is marked in the figure itself.
    rows = results.rows[results.rows["point"].isin(ends["point"][ends[metric].abs() != math.inf])]
    rounds = rows.loc[(rows[metric].abs() == math.inf) & (rows["status"] == "done"), "round"]
    if score_of(metric) and len(rounds):
        warn(
            f"{metric} is infinite in {len(rounds)} of the evaluations, first at round "
            f"{rounds.min():.0f}; the curves leave those out"
        )


def _resolve_x(results: Results, name: str) -> str:
    if key := results.find_key(name):
        return key
    if "round" in results.metrics and name.lower() in results.metrics:
        return name.lower()
    choices = [*results.keys, *(COSTS if "round" in results.metrics else ())]
    known = [choice for choice in choices if choice in results.rows]
    raise InputError(f"--x {name}: not a swept key or a cost of these runs; {suggest(name, known)}")


def _with_target(chart: Chart, results: Results, target: float) -> Chart:
    """Set the chart up to show the cost of reaching ``target``.

    The cost is ``x`` or ``value``, whichever accumulates. By default, it is the airtime.
    """
    if "round" not in results.metrics:
        raise InputError("--target needs runs with rounds; leave it out for link-only results")
    if chart.x in results.metrics:
        chart = replace(chart, value=chart.x, goal=chart.value, x="")
    elif chart.value in COSTS:
        chart = replace(chart, goal=results.metric(results.headline, "--target"))
    else:
        chart = replace(chart, value=results.metric("airtime_seconds", "--x"), goal=chart.value)
    if chart.goal in COSTS or (results.rows.groupby("point")[chart.value].diff() < 0).any():
        raise InputError("--target needs a cost and a metric, as in --x energy --y accuracy")
    if not math.isfinite(target) or (is_accuracy(chart.goal) and not 0 < target <= 1):
        raise InputError(f"--target {target:g}: give a finite level; for 75% accuracy, 0.75")
    return replace(chart, target=float(target))


def _with_direction(chart: Chart, better: str | None) -> Chart:
    if better not in (None, "higher", "lower"):
        raise InputError(f"--better {better}: choose higher or lower")
    is_known = is_accuracy(chart.goal) or (chart.goal in METRICS and chart.goal != "snr_db")
    if better is None and not is_known:
        raise InputError(
            f"--target: it is not known whether {chart.goal} rises or falls to the target; give "
            "--better higher or lower"
        )
    return replace(chart, rises=better == "higher" if better else is_accuracy(chart.goal))


def _with_axes(chart: Chart, results: Results) -> Chart:
    """Fill in the kind and the axes that were left open."""
    rows, kind, x, y = results.rows, chart.kind, chart.x, chart.y
    varied = [key for key in results.keys if rows[key].nunique() > 1]
    numeric = [key for key in varied if key != "label" and is_numeric(rows[key])]
    if kind == "heatmap" and not x and not y and len(numeric) == 2:
        x, y = numeric
    if kind == "heatmap" or y:
        if not (x and y) or x in results.metrics or kind not in ("", "heatmap"):
            raise InputError("a heat map, and no other kind, takes swept keys as both --x and --y")
        return replace(chart, kind="heatmap", x=x, y=y)
    if not x and kind != "bars":
        is_one_point = chart.target is not None or chart.at is not None
        if "round" in results.metrics and not is_one_point:
            x = "round"
        elif numeric and (not is_one_point or kind == "curves"):
            x = max(numeric, key=lambda key: rows[key].nunique())
    is_continuous = bool(x) and (x in results.metrics or is_numeric(rows[x]))
    if kind == "curves" and not is_continuous:
        raise InputError("--kind curves needs numbers on --x; name such a key, or use --kind bars")
    if kind == "bars" and x in results.metrics:
        raise InputError(f"--x {x}: bars show each run's last row; use --value {x}")
    if x in results.metrics:
        return replace(chart, kind="progress", x=x)
    return replace(chart, kind=kind or ("curves" if is_continuous else "bars"), x=x)


def _series_keys(chart: Chart, results: Results, by: list[str]) -> tuple[str, ...]:
    """Return ``by``, with every further key that keeps different runs out of one mean or line."""
    runs = results.rows.drop_duplicates("point")
    axes = [axis for axis in (chart.x, chart.y) if axis and axis not in results.metrics]

    if results.is_named and "source" not in (*by, *axes):
        by = [*by, "source"]

    def varies(key: str, within: list[str]) -> bool:
        counts = runs.groupby(within)[key].nunique() if within else [runs[key].nunique()]
        return bool(max(counts) > 1)

    def splits(key: str) -> bool:
        if varies(key, [*by, *axes]):
            return True
        # A key that merely moves in step with x does not break the line.
        return chart.kind == "curves" and varies(key, by) and varies(chart.x, [*by, key])

    # A label implies its case's keys, and a part's name implies the keys that only it takes.
    keys = [key for key in results.keys if key not in axes]
    names = [key for key in keys if key in ("source", "label")]
    shared = [key for key in keys if key not in names and (runs[key] != "").all()]
    for tier in (*([name] for name in names), shared, *([key] for key in keys)):
        by = by + [key for key in tier if splits(key)]
    for key in results.apart if chart.kind == "curves" else ():
        if key not in axes and varies(key, by):
            by = [*by, key]
    return tuple(by)
