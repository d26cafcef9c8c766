"""Estimates the standard error of a mean over rounds that may be correlated."""

from __future__ import annotations

import math
from collections.abc import Sequence

from otaflsim.core.lazy import np

_TIMES_IN_A_BATCH, _FEWEST_BATCHES = 5, 8


def correlation_time(correlation: float) -> float:
    """Return τ = (1 + ρ)/(1 − ρ), the number of correlated rounds worth one independent round."""
    return (1 + correlation) / (1 - correlation) if correlation < 1 else math.inf


def of_independent(values: Sequence[float] | np.ndarray) -> float:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))


def by_batch_means(values: Sequence[float] | np.ndarray, known_time: float) -> float:
    """Estimate the standard error by the method of batch means, or return NaN with too few batches.

    Each batch is much longer than the correlation time. That time is ``known_time`` in rounds,
    unless neighbouring ``values`` show a longer one.
    """
    series = np.asarray(values) - np.mean(values)
    series /= np.abs(series).max() or 1  # so that the squares stay in range
    measured = float(series[1:] @ series[:-1] / (series @ series or 1))
    length = _TIMES_IN_A_BATCH * max(known_time, correlation_time(measured))
    batches = min(int(len(series) / length), math.isqrt(len(series)))
    if batches < _FEWEST_BATCHES:
        return math.nan
    return of_independent([np.mean(batch) for batch in np.array_split(values, batches)])
