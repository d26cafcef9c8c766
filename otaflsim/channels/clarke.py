"""Clarke's fading in continuous time: any instant is computed directly from its key."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from pydantic import Field, model_validator

from otaflsim.channels.base import Channel, Grid
from otaflsim.channels.grouped import GroupDraw
from otaflsim.channels.multipath import SPEED_OF_LIGHT, USUAL_CARRIER_HZ
from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey

_WAVES = 32
_AT_ONCE = 2**18  # the number of phases that are computed at once


def correlation(cycles: float | np.ndarray) -> np.ndarray:
    """Return the correlation J0(2π·f_D·τ) of gains that are ``cycles`` = f_D·τ apart."""
    from scipy.special import j0

    return np.asarray(j0(2 * math.pi * cycles))


@dataclass(frozen=True)
class Motion:
    """Generates time-varying gains [instants, clients, *shape] of unit mean power.

    The gains are independent along ``shape``. Under a clock they are functions of time alone.
    Without one they start from the round's own draw.
    """

    draws: Draws
    start: float | None
    """The clock in Doppler cycles, or None without a clock."""
    cycles: np.ndarray
    """The instants in Doppler cycles, counted from ``start``. The first is 0."""

    def scattered(self, shape: tuple[int, ...], first: np.ndarray | None) -> np.ndarray:
        """Draw CN(0, 1) values with the `correlation` J0, which start at ``first`` if given."""
        gains = self._waves("scatter", shape, _WAVES)
        # M waves of equal strength have E|H|⁴ = 2 − 1/M. This leaves errors of order 1/M² in the
        # law. Gaussian strengths would instead give each client a long-term power of its own.
        gains *= np.sqrt(1 + (np.abs(gains) ** 2 - 2) / (4 * _WAVES))
        if first is None:
            return gains
        return gains + np.multiply.outer(correlation(self.cycles), first - gains[0])

    def direct(self, shape: tuple[int, ...], first: np.ndarray | None) -> np.ndarray:
        """Draw a line-of-sight wave from a uniform angle, which starts at ``first`` if given."""
        gains = self._waves("sight", shape, 1)
        return gains if first is None else gains * (first / gains[0])

    def _waves(self, purpose: str, shape: tuple[int, ...], count: int) -> np.ndarray:
        """Compute Σ_i exp(j2π·cycles·cos θ_i + jφ_i)/√count.

        Each θ_i is uniform on the i-th of ``count`` equal parts of 0..π.
        """
        draws, size, parts = self.draws.child(purpose), count * math.prod(shape), []
        step = max(1, _AT_ONCE // size)
        for row in range(0, len(draws), step):
            place, phase = draws[row : row + step].symmetric(2, *shape, count)[0].unbind(1)
            shift = ((torch.arange(count) + (place + 1) / 2) * (math.pi / count)).cos()
            # Whole turns go first, so that a late clock costs the small steps no precision.
            phase = (shift * (self.start or 0.0) + phase / 2) % 1
            steps = torch.from_numpy(self.cycles).view(-1, *[1] * shift.ndim)
            turns = (phase + shift * own for own in steps.split(max(1, _AT_ONCE // shift.numel())))
            angles = (2 * math.pi * own for own in turns)
            parts.append(
                torch.cat([torch.complex(a.cos().sum(-1), a.sin().sum(-1)) for a in angles])
            )
        return torch.cat(parts, 1).numpy() / math.sqrt(count)


class Scattering(Channel):
    """The base class of fading from isotropic scattering, through which the clients may move."""

    speed_mps: float | None = Field(None, ge=0, le=1e5)
    """The clients' speed in m/s. It makes the taps vary within a round. Under a clock it also sets
    how they vary between rounds, so a speed of 0 freezes them. By default, the fading between
    rounds follows ``correlation``."""
    carrier_hz: float | None = Field(None, gt=0, le=1e12)
    """The carrier frequency in Hz, which with ``speed_mps`` sets the Doppler shift. The default is
    3.5e9."""

    @abstractmethod
    def _moved(self, motion: Motion, key: Key, ids: list[int], grid: Grid) -> np.ndarray:
        """Draw taps [instants, clients, antennas, L] along ``motion``, at the scale of `sample`."""

    @property
    def doppler_hz(self) -> float:
        return (self.speed_mps or 0) * (self.carrier_hz or USUAL_CARRIER_HZ) / SPEED_OF_LIGHT

    @property
    def clocked_speed(self) -> float:
        return (self.speed_mps or 0.0) if self._samples_rounds else 0.0

    @property
    def follows_clock(self) -> bool:
        return self.speed_mps is not None and self._samples_rounds

    def _draw_clients(self, key: Key, ids: list[int], grid: Grid) -> GroupDraw:
        if not self.follows_clock or (grid.time is None and not grid.instants):
            return super()._draw_clients(key, ids, grid)
        draws, start = Draws(key.child("motion"), range(grid.round, grid.round + 1), ids), None
        if grid.time is not None:
            draws, start = Draws(key.child("clock"), range(1), ids), grid.time * self.doppler_hz
        motion = Motion(draws, start, np.array(grid.instants or [0.0]) * self.doppler_hz)
        return GroupDraw(self._moved(motion, key, ids, replace(grid, instants=None)))

    @model_validator(mode="after")
    def _carrier_applies(self) -> Self:
        if self.carrier_hz and self.speed_mps is None and self._samples_rounds:
            raise BadKey("carrier_hz", "sets only the Doppler shift; give speed_mps, or remove it")
        return self
