"""From a received pilot to taps: least squares, and the linear estimate of least MSE.

A pilot of unit power on the bins k gives y = F·h + noise, with F[k, l] = exp(−j2π·f_k·lag_l).
Both estimators are linear in the matched filter's output z = Fᴴy, and need G = FᴴF.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from otaflsim.channels.base import Channel, Grid
from otaflsim.core.lazy import np, torch
from otaflsim.waveforms import Frame

# With guard bands, some combinations of taps lie almost wholly out of band. LS leaves those out.
_LEAST_EIGENVALUE = 1e-6
_DELAYS = 32  # the number of timing offsets over which the covariance is averaged


@dataclass(frozen=True)
class Window:
    """The taps that are estimated: the channel's, and ``margin`` more on each side."""

    channel: Channel
    grid: Grid
    taps: int
    timing: float
    """The largest timing offset, which moves the taps into the margin."""
    margin: int
    reflected_share: float = 0.0
    """The share of the power that a surface brings, at the tap of no delay."""
    first_lag: int = 0

    @property
    def length(self) -> int:
        return self.taps + 2 * self.margin


@dataclass(frozen=True)
class Filter:
    """A linear channel estimator ĥ = B·diag(w)·Bᴴz, where BᴴGB is diagonal."""

    basis: torch.Tensor
    """The basis B, [L, r]."""
    eigenvalues: torch.Tensor
    """The diagonal [r] of BᴴGB."""
    bins: int
    is_lmmse: bool

    def taps(self, matched: torch.Tensor, power: torch.Tensor, noise: float) -> torch.Tensor:
        """Estimate taps from z [..., n, antennas, L], at a mean ``power`` [n, antennas or 1]."""
        return (matched @ self.basis.conj() * self._weights(power, noise)) @ self.basis.T

    def powers(self, power: torch.Tensor, noise: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Return E|Ĥ|² on a bin, and the error's fraction, for each true mean ``power``.

        The fraction is of H's power under LMMSE, and of Ĥ's power under LS.
        """
        if self.is_lmmse:
            own = power * (self.eigenvalues**2 * self._weights(power, noise)).sum(-1) / self.bins
            return own, (1 - own / power).clamp(0, 1)
        error = noise * len(self.eigenvalues) / self.bins
        return power + error, error / (power + error)

    def _weights(self, power: torch.Tensor, noise: float) -> torch.Tensor:
        return 1 / (self.eigenvalues + self.is_lmmse * noise / power[..., None])


@lru_cache(maxsize=32)
def design(window: Window, pilot: Frame, *, is_lmmse: bool) -> Filter:
    """Design the estimator: G⁺z for LS, or R·(G·R + σ²I)⁻¹z for LMMSE with tap covariance R."""
    from scipy.linalg import toeplitz

    ones = torch.ones(pilot.bins, dtype=torch.complex128)
    gram = torch.from_numpy(toeplitz(matched(ones, pilot, 0, window.length).numpy()))
    root = torch.eye(window.length, dtype=torch.complex128)
    if is_lmmse:
        variances, directions = torch.linalg.eigh(torch.from_numpy(_covariance(window) + 0j))
        root = directions * variances.clamp_min(0).sqrt()
    eigenvalues, vectors = torch.linalg.eigh(root.mH @ gram @ root)
    kept = eigenvalues > eigenvalues.max() * _LEAST_EIGENVALUE ** (2 if is_lmmse else 1)
    return Filter(root @ vectors[:, kept], eigenvalues[kept], pilot.bins, is_lmmse)


def matched(bins: torch.Tensor, pilot: Frame, first_lag: int, length: int) -> torch.Tensor:
    """Compute the matched filter's output Fᴴy [..., length] for the bins y [..., K]."""
    padded = torch.nn.functional.pad(bins, (0, pilot.guard)).roll(-(pilot.bins // 2), -1)
    return torch.fft.ifft(padded, norm="forward").roll(-first_lag, -1)[..., :length]


def _covariance(window: Window) -> np.ndarray:
    own = window.channel.tap_covariance(window.grid) * (1 - window.reflected_share)
    own[-window.first_lag, -window.first_lag] += window.reflected_share
    if not window.timing:
        return own
    lags = np.subtract.outer(np.arange(window.length) - window.margin, np.arange(window.taps))
    delays = window.timing * ((2 * np.arange(_DELAYS) + 1) / _DELAYS - 1)
    shifts = (np.sinc(lags - delay) for delay in delays)
    return np.asarray(sum(shift @ own @ shift.T for shift in shifts)) / _DELAYS
