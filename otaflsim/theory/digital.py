"""Quantisation, rate and outage. SNRs are linear, and rates are in bits per channel use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

from otaflsim.core.lazy import np
from otaflsim.theory.aggregation import subset_mse


def snr_gap(ber: float) -> float:
    """Return the SNR gap Γ to capacity of uncoded QAM at the bit error rate ``ber``."""
    return -math.log(5 * ber) / 1.5


def rayleigh_efficiency(snr: float) -> float:
    """Return the ergodic capacity E log₂(1 + snr·|H|²) under Rayleigh fading."""
    from scipy.special import hyperu

    # U(1, 1, x) is exp(x)·E1(x), without the overflow.
    return float(hyperu(1, 1, 1 / snr)) / math.log(2)


def rayleigh_outage(rate: float, snr: float, antennas: int = 1) -> float:
    """Return the outage probability P(log₂(1 + snr·Σ|H|²) < rate) under Rayleigh fading.

    The sum is over the antennas.
    """
    from scipy.special import gammainc

    return float(gammainc(antennas, (2**rate - 1) / snr))


def retransmissions(error: float, max_tries: int) -> tuple[float, float]:
    """Return the probability that a block is lost, and its mean number of tries.

    Each try fails independently with probability ``error``.
    """
    return error**max_tries, sum(error**failures for failures in range(max_tries))


def digital_mse(
    updates: np.ndarray, moments: Sequence[tuple[np.ndarray, float]], outage: float = 0.0
) -> float:
    """Return the MSE per entry of the mean of the quantised ``updates`` [N, d] that arrive.

    For each update, ``moments`` holds the mean [d] of its decoded value and the variance per entry.
    Each upload is lost with probability ``outage``.
    """
    decoded, variance = np.stack([m for m, _ in moments]), float(np.mean([v for _, v in moments]))
    mean = decoded.mean(0)
    bias = mean - updates.mean(0)
    # The estimate is that mean on average, except that it is zero if nobody arrives.
    of_bias = float(np.mean(bias * (bias - 2 * outage ** len(updates) * mean)))
    return subset_mse(decoded, 1 - outage, own_noise=variance) + of_bias


def rounding_variance(values: np.ndarray, step: np.ndarray | float) -> float:
    """Return the mean variance Δ²·f·(1 − f) of stochastic rounding with ``step`` Δ.

    Each value lies a fraction f of a step above a multiple of Δ.
    """
    fraction = values / np.where(step > 0, step, 1) % 1
    return float((step**2 * fraction * (1 - fraction)).mean())


@cache
def lloyd_max(bits: int) -> np.ndarray:
    """Return the 2^bits ascending levels that quantise a unit Gaussian with the least MSE.

    Each is the mean of the values that are nearest to it.
    """
    from scipy.optimize import fsolve
    from scipy.special import ndtr, ndtri

    def off_centre(levels: np.ndarray) -> np.ndarray:
        edges = np.concatenate([[0], (levels[1:] + levels[:-1]) / 2, [np.inf]])
        density = np.exp(-(edges**2) / 2) / math.sqrt(2 * math.pi)
        return levels - np.diff(density) / np.diff(ndtr(-edges))

    # With many levels, their density tends to that of a Gaussian of variance 3.
    start = math.sqrt(3) * ndtri(0.5 + (np.arange(2 ** (bits - 1)) + 0.5) / 2**bits)
    positive = fsolve(off_centre, start)
    return np.concatenate([-positive[::-1], positive])
