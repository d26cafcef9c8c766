"""The chance that a majority vote over Rayleigh fading outputs −1.

``plus`` and ``minus`` count the votes; ``noise_power`` is per channel use, for a budget of 1.
"""

from __future__ import annotations

from otaflsim.core.lazy import np


def obda_minus(plus: int, minus: int, share: float, received: float, noise_power: float) -> float:
    """Return the probability of −1 under one-bit digital aggregation (OBDA) with 4-QAM signs.

    Each sign is sent with probability ``share``, and arrives at the power ``received``.
    """
    from scipy.stats import binom, norm

    ayes, noes = np.arange(plus + 1), np.arange(minus + 1)
    flips = norm.sf(np.subtract.outer(ayes, noes) * np.sqrt(received / noise_power))
    return float(binom.pmf(ayes, plus, share) @ flips @ binom.pmf(noes, minus, share))


def fsk_minus(plus: int, minus: int, noise_power: float) -> float:
    """Return the probability of −1 under energy detection of FSK votes that each have energy 2.

    An error floor remains even without noise.
    """
    return (2 * minus + noise_power) / (2 * (plus + minus) + 2 * noise_power)
