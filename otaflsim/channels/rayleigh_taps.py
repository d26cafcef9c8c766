"""Frequency-selective fading in its simplest form."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from otaflsim.channels.base import Grid, Moments
from otaflsim.channels.clarke import Motion, Scattering
from otaflsim.channels.flat import RAYLEIGH, Rayleigh
from otaflsim.channels.multipath import MAX_TAPS
from otaflsim.channels.noise import complex_normal
from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np


class RayleighTaps(Scattering):
    """Frequency-selective fading with independent Rayleigh taps.

    With as many equal taps as there are bins, the subcarriers fade independently.
    """

    taps: int = Field(64, ge=1, le=MAX_TAPS)
    """The number of taps, which are 1 / ``bandwidth_hz`` seconds apart."""
    decay_db: float = Field(0.0, ge=0, le=100)
    """The drop in mean power from each tap to the next, in dB."""

    def sample(self, rng: np.random.Generator, count: int, grid: Grid) -> np.ndarray:
        return complex_normal(rng, (count, grid.antennas, self.taps)) * np.sqrt(self._profile)

    @property
    def flat(self) -> bool:
        return self.taps == 1

    def distribution(self) -> Any:
        return Rayleigh(mu_h=self.mu_h).distribution()

    @property
    def _profile(self) -> np.ndarray:
        powers = 10 ** (-self.decay_db * np.arange(self.taps) / 10)
        return powers / powers.sum()

    def _sample_rounds(self, draws: Draws, grid: Grid) -> np.ndarray | None:
        if self.correlation:
            return None
        return draws.complex_normal(grid.pairs, self.taps).numpy() * np.sqrt(self._profile)

    def _moved(self, motion: Motion, key: Key, ids: list[int], grid: Grid) -> np.ndarray:
        amplitudes, first = np.sqrt(self._profile), None
        if grid.time is None:
            draws = Draws(key.child("fading"), range(grid.round, grid.round + 1), ids)
            still = self._sample_rounds(draws, grid)
            [first] = self._draw_clients(key, ids, grid).gains if still is None else still
            first = first / np.where(amplitudes > 0, amplitudes, 1)
        return motion.scattered((grid.pairs, self.taps), first) * amplitudes

    def _raw_moments(self, grid: Grid) -> Moments:
        return RAYLEIGH

    def _raw_covariance(self, grid: Grid) -> np.ndarray:
        return np.diag(self._profile)
