"""Quantisation, rate and outage. SNRs are linear, and rates are in bits per channel use."""

from __future__ import annotations

import math

from otaflsim.core.lazy import np
from otaflsim.theory.aggregation import subset_mse


def snr_gap(ber: float) -> float:
    """Γ: the factor of SNR by which uncoded QAM at this error rate falls short of capacity."""
    return -math.log(5 * ber) / 1.5


def rayleigh_efficiency(snr: float) -> float:
    """E log₂(1 + snr·|H|²) under Rayleigh fading."""
    from scipy.special import hyperu

    # U(1, 1, x) is exp(x)·E1(x), without the overflow.
    return float(hyperu(1, 1, 1 / snr)) / math.log(2)


def rayleigh_outage(rate: float, snr: float, antennas: int = 1) -> float:
    """P(log₂(1 + snr·Σ|H|²) < rate) under Rayleigh fading, summed over the antennas."""
    from scipy.special import gammainc

    return float(gammainc(antennas, (2**rate - 1) / snr))


def retransmissions(error: float, max_tries: int) -> tuple[float, float]:
    """The chance that a block is lost, and its mean tries, if each try fails independently."""
    return error**max_tries, sum(error**failures for failures in range(max_tries))


def digital_mse(updates: np.ndarray, bits: int, outage: float = 0.0) -> float:
    """Per entry, of the mean of the stochastically rounded ``updates`` [N, d] that arrive."""
    rounding = float(np.mean([_rounding_variance(row, bits) for row in updates]))
    return subset_mse(updates, 1 - outage, own_noise=rounding)


def _rounding_variance(values: np.ndarray, bits: int) -> float:
    """Δ²·f·(1 − f), averaged over the values, which lie a fraction f of a step Δ above a level."""
    step = np.ptp(values) / (2**bits - 1)
    fraction = (values - values.min()) / (step or 1) % 1
    return float((step**2 * fraction * (1 - fraction)).mean())
