"""Monte Carlo estimates of the moments of |H|, for models that have no closed form."""

from __future__ import annotations

import math
from collections.abc import Iterable

from otaflsim.channels.taps import Moments
from otaflsim.core.lazy import np

# With a partly occupied band, the frequencies must be dense enough to fall near its edges.
_FEWEST_FREQUENCIES = 256


def magnitudes(taps: np.ndarray, occupied: float = 1.0) -> np.ndarray:
    """Compute |H| [..., frequencies] of ``taps`` [..., L] across the ``occupied`` band."""
    if occupied == 1 or taps.shape[-1] == 1:
        return np.abs(np.fft.fft(taps, 4 * taps.shape[-1]))
    count = max(4 * taps.shape[-1], _FEWEST_FREQUENCIES)
    return np.abs(np.fft.fft(taps, count))[..., np.abs(np.fft.fftfreq(count)) <= occupied / 2]


def band_power(taps: np.ndarray, occupied: float) -> np.ndarray:
    """Compute the mean |H|² [...] of ``taps`` [..., L] across the ``occupied`` band."""
    if occupied == 1:
        return np.sum(np.abs(taps) ** 2, axis=-1)
    return np.mean(magnitudes(taps, occupied) ** 2, axis=-1)


def measure(batches: Iterable[np.ndarray], occupied: float = 1.0) -> Moments:
    """Measure the moments of |H| over the band, from batches of taps [draws, antennas, L]."""
    means, powers = [], []
    for taps in batches:
        response = magnitudes(taps, occupied)
        means.append(response.mean(axis=(1, 2)))
        powers.append(np.square(response).mean(axis=(1, 2)))
    each = np.concatenate(means)
    mean = float(each.mean())
    error = float(each.std()) / mean / math.sqrt(len(each)) if mean else 0.0
    return Moments(mean, float(np.concatenate(powers).mean()), error)
