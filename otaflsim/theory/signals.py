"""What carrier offsets and clipping do to an OFDM signal."""

from __future__ import annotations

import cmath
import math

from otaflsim.core.lazy import np


def cfo_gain(offset: float, bins: int) -> complex:
    """Return a subcarrier's own gain c under a carrier ``offset``, given in subcarrier spacings.

    The phase is counted from the start of the DFT window. The rest of the power, 1 − |c|², leaks
    into the other subcarriers.
    """
    magnitude = float(np.sinc(offset) / np.sinc(offset / bins))
    return magnitude * cmath.exp(1j * math.pi * offset * (bins - 1) / bins)


def papr_ccdf(ratio: np.ndarray, bins: int) -> np.ndarray:
    """Return P(PAPR > ``ratio``) for Gaussian subcarriers, without oversampling."""
    return 1 - (-np.expm1(-ratio)) ** bins


def clipping(level_db: float) -> tuple[float, float]:
    """Return the Bussgang gain and distortion power of a clipped unit complex Gaussian signal."""
    level = 10 ** (level_db / 20)
    power = -math.expm1(-(level**2))
    gain = power + math.sqrt(math.pi) / 2 * level * math.erfc(level)
    return gain, power - gain**2
