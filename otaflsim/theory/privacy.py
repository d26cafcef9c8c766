"""The differential privacy of Gaussian noise, composed over rounds.

The privacy cost R is the Rényi divergence divided by its order. Costs add up across rounds.
"""

import math
from typing import Any


def gaussian_cost(sensitivity: Any, deviation: Any) -> Any:
    """Return the privacy cost R of one release with Gaussian noise of this standard ``deviation``.

    One client can change the release by at most ``sensitivity``.
    """
    return sensitivity**2 / (2 * deviation**2)


def gaussian_delta(cost: float, epsilon: float) -> float:
    """Return the exact δ at ``epsilon`` of a Gaussian mechanism with this ``cost``."""
    from scipy.special import log_ndtr, ndtr

    shift = math.sqrt(2 * cost)
    below = math.exp(min(epsilon + log_ndtr(-shift / 2 - epsilon / shift), 0))
    return float(ndtr(shift / 2 - epsilon / shift)) - below


def renyi_epsilon(cost: float, delta: float) -> float:
    """Return the upper bound on ε that Rényi privacy gives at its best order."""
    return cost + 2 * math.sqrt(cost * math.log(1 / delta))


def gaussian_epsilon(cost: float, delta: float) -> float:
    """Return the exact ε at ``delta`` of a Gaussian mechanism with this ``cost``."""
    from scipy.optimize import brentq

    if cost == 0 or gaussian_delta(cost, 0) <= delta:
        return 0.0
    return float(brentq(lambda e: gaussian_delta(cost, e) - delta, 0, renyi_epsilon(cost, delta)))
