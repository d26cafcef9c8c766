"""How sparse a signal must be for approximate message passing (AMP) to recover it."""

from __future__ import annotations

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple


class Transition(NamedTuple):
    sparsity: float
    """The sparsity ρ. Without noise, m measurements recover a signal exactly if it has fewer than
    ρ·m nonzero entries."""
    threshold: float
    """The soft threshold λ that achieves this, in standard deviations of the residual."""


@lru_cache
def amp_transition(undersampling: float) -> Transition:
    """Return the phase transition of AMP with soft thresholds, at ``undersampling`` δ = m/d < 1.

    ρ = max_λ (1 − 2g/δ)/(1 + λ² − 2g), where g = (1 + λ²)·Φ(−λ) − λ·φ(λ).
    """
    from scipy.optimize import minimize_scalar

    def sparsity(threshold: float) -> float:
        tail = math.erfc(threshold / math.sqrt(2)) / 2
        g = (1 + threshold**2) * tail - threshold * NormalDist().pdf(threshold)
        return (1 - 2 * g / undersampling) / (1 + threshold**2 - 2 * g)

    best = minimize_scalar(lambda x: -sparsity(x), bounds=(1e-6, 8), method="bounded")
    return Transition(float(-best.fun), float(best.x))
