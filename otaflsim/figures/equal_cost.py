"""Implements ``--at``, which interpolates each run's metric at one cost and never extrapolates."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from otaflsim.core.errors import InputError, warn
from otaflsim.core.settings import suggest
from otaflsim.figures.cells import number
from otaflsim.figures.labels import COSTS, METRICS
from otaflsim.figures.results import Results

ROUNDING = 1e-9
"""Costs within this relative difference count as equal, because a sum of floats is not exact."""


def parse(given: str | Mapping[str, float], results: Results) -> tuple[str, float]:
    """Parse ``--at`` into the name of a cost and its amount."""
    if isinstance(given, Mapping):
        given = ",".join(f"{name}={amount}" for name, amount in given.items())
    name, _, text = (part.strip() for part in str(given).partition("="))
    amount, option = number(text), f"--at {given}"
    if amount is None or not 0 <= amount < math.inf:
        raise InputError(
            f"{option}: write one COST=VALUE, with a finite number that is 0 or more and has no "
            "unit, as in energy=0.5"
        )
    if "round" not in results.metrics:
        raise InputError(
            f"{option}: this option needs runs with rounds, and these have none; leave it out"
        )
    rows = results.rows
    logged = [metric for metric in results.metrics if rows[metric].notna().any()]
    # A metric of the user's own may be a cost too.
    allowed = [metric for metric in logged if metric in COSTS or metric not in METRICS]
    cost = next((metric for metric in allowed if metric.lower() == name.lower()), None)
    if cost is None:
        remedy = suggest(name, [metric for metric in logged if metric in COSTS] or ["round"])
        raise InputError(f"{option}: this is not a cost that these runs log; {remedy}")
    if (rows.dropna(subset=cost).groupby("point")[cost].diff() < 0).any():
        raise InputError(f"{option}: {cost} does not accumulate; use round or a cost")
    if (most := rows[cost].max()) < amount * (1 - ROUNDING):
        warn(
            f"{option}: no run gets that far, as the most that one spends is {most:.6g}; give a "
            "smaller value, or run longer"
        )
    return cost, amount


def read_at(run: pd.DataFrame, metric: str, cost: str, amount: float) -> tuple[float, int | None]:
    """Return a run's metric at the moment when it has spent ``amount`` of ``cost``.

    Also return the position of the first evaluation at or after that moment, or None if there is
    none. The metric is NaN unless it was evaluated at that moment, or both before and after it.
    """
    spent, values = run[cost].to_numpy(), run[metric].to_numpy()
    is_scored = ~np.isnan(values) & np.isfinite(spent)
    has_reached = spent >= amount * (1 - ROUNDING)
    before, after = (np.flatnonzero(is_scored & side) for side in (~has_reached, has_reached))
    if not len(after):
        return math.nan, None
    right = int(after[0])
    if spent[right] <= amount * (1 + ROUNDING):
        return values[right], right
    if not len(before) or not np.isfinite(values[[before[-1], right]]).all():
        return math.nan, right
    left = before[-1]
    share = (amount - spent[left]) / (spent[right] - spent[left])
    return (1 - share) * values[left] + share * values[right], right


def end_together(runs: pd.DataFrame) -> bool:
    """Return whether all runs end on first passing the same cost, as they do under ``stop_at``."""
    costs = [cost for cost in COSTS if cost in runs and cost != "round"]
    is_last = ~runs["point"].duplicated(keep="last")
    return bool((runs.loc[~is_last, costs].max() < runs.loc[is_last, costs].min()).any())
