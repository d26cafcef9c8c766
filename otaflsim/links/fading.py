"""A channel as links see it: scaled so that E|H|² = 1 over the population."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from otaflsim.channels.base import Channel, Grid, Moments, Taps
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch

# Taps are interpolated across this much of a Doppler cycle, which errs by (2π·0.005)²/8 = 1e-4.
_DOPPLER_CYCLES = 0.005
_LONGEST_STEP = 4096


class Fading:
    """The channels of some clients in one round."""

    def __init__(self, channel: Channel, key: Key, clients: Sequence[int], grid: Grid) -> None:
        self._channel, self._key, self._clients, self._grid = channel, key, clients, grid
        taps, power = channel.draw(key, clients, grid), channel.moments(key, grid).power
        self.rms = math.sqrt(power)
        """√E|H|² of the channel itself."""
        self.taps: Taps = replace(
            taps, gains=taps.gains / self.rms, mean_power=taps.mean_power / power
        )
        """At the start of the round, divided by `rms`."""

    @property
    def length(self) -> int:
        """L, the number of taps."""
        return self.taps.gains.shape[-1]

    @property
    def gain(self) -> torch.Tensor:
        """[N]: each client's |H|², averaged over the band and the antennas."""
        return self.taps.gains.abs().square().sum(2).mean(1)

    @property
    def extras(self) -> dict[str, float]:
        """Diagnostics of the draw."""
        return {} if self.length == 1 else {"lost_tap_energy": float(self.taps.lost_energy.mean())}

    def motion(self, duration: int) -> Motion | None:
        """The taps over ``duration`` samples at the bandwidth; None if they stand still."""
        if not self._channel.varies:
            return None
        rate = self._grid.bandwidth_hz
        step = int(min(max(_DOPPLER_CYCLES * rate / self._channel.doppler_hz, 1), _LONGEST_STEP))
        instants = tuple(index * step / rate for index in range(math.ceil(duration / step) + 1))
        grid = replace(self._grid, instants=instants)
        return Motion(step, self._channel, self._key, self._clients, grid, self.rms)


@dataclass(frozen=True)
class Motion:
    """Taps that move within a round. They are drawn for a few clients at a time, being large."""

    step: int
    """Samples at the bandwidth between instants."""
    channel: Channel
    key: Key
    clients: Sequence[int]
    grid: Grid
    rms: float

    def taps(self, rows: list[int]) -> torch.Tensor:
        """[instants, n, antennas, L]."""
        taps = self.channel.draw(self.key, [self.clients[row] for row in rows], self.grid)
        assert taps.gains_at is not None
        return taps.gains_at / self.rms


def is_rayleigh(moments: Moments) -> bool:
    """Whether these are, exactly, the moments of a complex Gaussian gain."""
    return moments.error == 0 and math.isclose(moments.mean**2 / moments.power, math.pi / 4)


def is_flat_rayleigh(channel: Channel, grid: Grid) -> bool:
    """Whether each client has one complex Gaussian gain, of the same mean power."""
    return channel.flat and is_rayleigh(channel.moments(Key(0), grid))
