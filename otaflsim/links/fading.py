"""A channel as links see it: scaled so that E|H|² = 1 over the population."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from otaflsim.channels.base import Channel, Grid, Taps
from otaflsim.channels.calibration import band_power
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch

# Taps are interpolated across this much of a Doppler cycle, which errs by (2π·0.005)²/8 = 1e-4.
_DOPPLER_CYCLES = 0.005
_LONGEST_STEP = 4096


class Fading:
    """The channels of some clients in one round, drawn when they are first needed."""

    law: torch.Tensor | None = None
    """Draws of |H| [M], if it does not have the law of ``channel``."""

    def __init__(self, channel: Channel, key: Key, clients: Sequence[int], grid: Grid) -> None:
        self.channel, self.key, self.clients, self.grid = channel, key, clients, grid

    @cached_property
    def taps(self) -> Taps:
        """At the start of the round, divided by `rms`."""
        taps = self.channel.draw(self.key, self.clients, self.grid)
        return replace(taps, gains=taps.gains / self.rms, mean_power=taps.mean_power / self._power)

    @property
    def rms(self) -> float:
        """√E|H|² of the channel itself."""
        return math.sqrt(self._power)

    @cached_property
    def _power(self) -> float:
        return self.channel.moments(self.key, self.grid).power

    @property
    def distances(self) -> torch.Tensor:
        """[N], in metres, if the channel `has_distances`."""
        everyone = self.channel.client_distances(self.key, self.grid.population)
        return torch.from_numpy(everyone[list(self.clients)])

    @property
    def length(self) -> int:
        """L, the number of taps."""
        return self.taps.gains.shape[-1]

    @property
    def gain(self) -> torch.Tensor:
        """[N]: each client's |H|², averaged over the band and the antennas."""
        return self.gain_of(self.taps.gains)

    def gain_of(self, taps: torch.Tensor) -> torch.Tensor:
        """`gain`, for other ``taps`` [N, antennas, L]."""
        return torch.from_numpy(band_power(taps.numpy(), self.grid.occupied)).mean(1)

    @property
    def extras(self) -> dict[str, float]:
        """Diagnostics of the draw."""
        return {} if self.length == 1 else {"lost_tap_energy": float(self.taps.lost_energy.mean())}

    def taps_at(self, instants: Sequence[int], rows: Sequence[int]) -> torch.Tensor:
        """[instants, n, antennas, L], so many samples at the bandwidth into the round."""
        if not self.channel.varies:
            return self.taps.gains[list(rows)].expand(len(instants), -1, -1, -1)
        grid = replace(self.grid, instants=tuple(t / self.grid.bandwidth_hz for t in instants))
        taps = self.channel.draw(self.key, [self.clients[row] for row in rows], grid)
        assert taps.gains_at is not None
        return taps.gains_at / self.rms

    def motion(self, duration: int) -> Motion | None:
        """The taps over ``duration`` samples at the bandwidth; None if they stand still."""
        if not self.channel.varies:
            return None
        samples = _DOPPLER_CYCLES * self.grid.bandwidth_hz / self.channel.doppler_hz
        step = int(min(max(samples, 1), _LONGEST_STEP))
        return Motion(step, partial(self.taps_at, range(0, duration + step, step)))


@dataclass(frozen=True)
class Motion:
    """Taps that move within a round. They are drawn for a few clients at a time, being large."""

    step: int
    """Samples at the bandwidth between instants."""
    taps: Callable[[list[int]], torch.Tensor]
    """Of some rows: [instants, n, antennas, L]."""


def is_flat_rayleigh(channel: Channel, grid: Grid) -> bool:
    """Whether each client has one complex Gaussian gain, of the same mean power."""
    return channel.flat and channel.moments(Key(0), grid).is_rayleigh
