"""Flat fading with closed-form moments. Phases are uniform, and antennas fade independently."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from otaflsim.channels.base import Grid, Moments
from otaflsim.channels.clarke import Motion, Scattering
from otaflsim.channels.memory import gauss_markov
from otaflsim.channels.noise import complex_normal
from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.core.settings import BadKey

RAYLEIGH = Moments(mean=math.sqrt(math.pi) / 2, power=1.0)

Normals = Callable[[str], "np.ndarray"]
"""A function that returns independent CN(0, 1) arrays for ``"scatter"`` and for ``"sight"``."""

# Limits on σ_h/μ_h. Beyond them the Nakagami shape, or its gains, cannot be held in a float.
_LEAST_SPREAD, _MOST_SPREAD = 1e-5, 5.0


class FlatChannel(Scattering):
    """The base class of one-tap channels that are functions of Gaussian values.

    With ``correlation``, those values are Gauss–Markov processes over the rounds.
    """

    _direct_part: ClassVar[str] = "sight"

    @abstractmethod
    def _gain(self, normals: Normals) -> np.ndarray:
        """Make H, of unit mean power, from Gaussian values."""

    def sample(self, rng: np.random.Generator, count: int, grid: Grid) -> np.ndarray:
        scatter, sight = complex_normal(rng, (2, count, grid.antennas, 1))
        return self._gain({"scatter": scatter, "sight": sight}.__getitem__)

    @property
    def flat(self) -> bool:
        return True

    def _sample_rounds(self, draws: Draws, grid: Grid) -> np.ndarray:
        shape = grid.pairs, 1
        return self._gain(lambda part: gauss_markov(draws.child(part), self.correlation, shape))

    def _moved(self, motion: Motion, key: Key, ids: list[int], grid: Grid) -> np.ndarray:
        shape, rounds = (grid.pairs, 1), range(grid.round, grid.round + 1)

        def normals(part: str) -> np.ndarray:
            draws, first = Draws(key.child("fading", part), rounds, ids), None
            if grid.time is None:
                [first] = gauss_markov(draws, self.correlation, shape)
            return (motion.direct if part == self._direct_part else motion.scattered)(shape, first)

        return self._gain(normals)

    @property
    def _rms(self) -> float:
        return self.mu_h / self._raw_moments(Grid()).mean


class Constant(FlatChannel):
    """A channel without fading, in which |H| = μ_h. A speed only rotates its phase."""

    _direct_part: ClassVar[str] = "scatter"

    def _gain(self, normals: Normals) -> np.ndarray:
        return np.exp(1j * np.angle(normals("scatter")))

    def _raw_moments(self, grid: Grid) -> Moments:
        return Moments(1.0, 1.0)


class Rayleigh(FlatChannel):
    """Flat Rayleigh fading, in which H is complex Gaussian and σ_h = μ_h·√(4/π − 1)."""

    def distribution(self) -> Any:
        from scipy import stats

        return stats.rayleigh(scale=self._rms / math.sqrt(2))

    def _gain(self, normals: Normals) -> np.ndarray:
        return normals("scatter")

    def _raw_moments(self, grid: Grid) -> Moments:
        return RAYLEIGH


class Nakagami(FlatChannel):
    """Flat Nakagami-m fading, with the shape m that gives |H| the mean μ_h and deviation σ_h.

    |H|² is gamma distributed.
    """

    sigma_h: float = Field(0.5, ge=0)
    """The standard deviation of |H|, before any path loss. At 0 the gain is constant."""

    @model_validator(mode="after")
    def _spread_is_representable(self) -> Self:
        if self.sigma_h and not _LEAST_SPREAD <= self.sigma_h / self.mu_h <= _MOST_SPREAD:
            limits = f"from {_LEAST_SPREAD:g} to {_MOST_SPREAD:g} times mu_h"
            raise BadKey("sigma_h", f"should be 0, or {limits}, got {self.sigma_h:g}")
        return self

    @property
    def is_scaled(self) -> bool:
        return super().is_scaled and not self.sigma_h  # otherwise σ_h/μ_h sets the shape

    def distribution(self) -> Any:
        from scipy import stats

        if self.sigma_h == 0:
            return None
        return stats.nakagami(_shape(self.sigma_h / self.mu_h), scale=self._rms)

    def _gain(self, normals: Normals) -> np.ndarray:
        from scipy.special import gammainccinv

        scatter = normals("scatter")
        size = np.abs(scatter)
        if self.sigma_h == 0:
            return scatter / size
        # Matching quantiles with Rayleigh's pairs the draws of all the points of a sweep.
        m = _shape(self.sigma_h / self.mu_h)
        return scatter / size * np.sqrt(gammainccinv(m, np.exp(-(size**2))) / m)

    def _raw_moments(self, grid: Grid) -> Moments:
        return Moments(1 / math.hypot(1, self.sigma_h / self.mu_h), 1.0)


@lru_cache
def _shape(spread: float) -> float:
    """Solve E|H|²/μ_h² = m·Γ(m)²/Γ(m + ½)² for the m at which σ_h/μ_h = ``spread``."""
    from scipy import optimize, special

    def excess(log_m: float) -> float:
        m = math.exp(log_m)
        return m / special.poch(m, 0.5) ** 2 - 1 - spread**2

    return math.exp(optimize.brentq(excess, -10, 25))


class Rician(FlatChannel):
    """Flat Rician fading, which adds a line of sight of uniform phase to Rayleigh scattering."""

    k_factor: float = Field(3.0, ge=0, le=1e6)
    """The Rician K-factor: the power of the line of sight over that of the scattering. It is
    linear, not in dB."""

    def distribution(self) -> Any:
        from scipy import stats

        k = self.k_factor
        return stats.rice(math.sqrt(2 * k), scale=self._rms / math.sqrt(2 * (1 + k)))

    def _gain(self, normals: Normals) -> np.ndarray:
        k, scatter, sight = self.k_factor, normals("scatter"), normals("sight")
        return (math.sqrt(k) * sight / np.abs(sight) + scatter) / math.sqrt(1 + k)

    def _raw_moments(self, grid: Grid) -> Moments:
        from scipy.special import i0e, i1e

        k = self.k_factor
        laguerre = float((1 + k) * i0e(k / 2) + k * i1e(k / 2))
        return Moments(RAYLEIGH.mean * laguerre / math.sqrt(1 + k), 1.0)
