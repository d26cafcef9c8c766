"""The error of a channel estimate from pilots."""

from __future__ import annotations

from otaflsim.core.lazy import np


def pilot_error(
    frequencies: np.ndarray, covariance: np.ndarray, noise: float, *, is_lmmse: bool
) -> float:
    """Return the estimation error E|Ĥ − H|² on the pilot's bins.

    Each bin has unit pilot power and the noise power ``noise``, σ². ``frequencies`` are fractions
    of the bandwidth, and ``covariance`` is that of the L taps. LS keeps the noise of every
    dimension that the taps span. LMMSE has the error λ·σ²/(λ + σ²) in a dimension with channel
    power λ.
    """
    dft = np.exp(-2j * np.pi * np.outer(frequencies, np.arange(len(covariance))))
    if not is_lmmse:
        return noise * int(np.linalg.matrix_rank(dft, rtol=1e-3)) / len(frequencies)
    powers = np.linalg.eigvals(covariance @ dft.conj().T @ dft).real.clip(0)
    return float(np.sum(powers * noise / (powers + noise))) / len(frequencies)
