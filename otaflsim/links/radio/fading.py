"""A channel as links see it: scaled so that E|H|² = 1 over the population."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from otaflsim.channels.base import Channel, Grid, Taps
from otaflsim.channels.calibration import band_power
from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links.batch import ByClient, Rows, stacked, take
from otaflsim.links.transport import Extras

# Taps are interpolated across this much of a Doppler cycle, which errs by (2π·0.005)²/8 = 1e-4.
_DOPPLER_CYCLES = 0.005
_LONGEST_STEP = 4096
_AT_ONCE = 16  # clients per draw, kept small because each is drawn at the instants of all of them


class Fading:
    """The channels of some clients in a batch of rounds, drawn when they are first needed."""

    law: torch.Tensor | None = None
    """Samples of |H|, [M], if its distribution differs from that of ``channel``."""
    reflected_share = 0.0
    """The fraction of E|H|² that arrives through a reconfigurable surface."""

    def __init__(
        self, channel: Channel, key: Key, clients: Sequence[int], grid: Grid, rounds: int = 1
    ) -> None:
        """Describe the channels of ``clients`` in ``rounds`` rounds, from ``grid.round`` on."""
        self.channel, self.key, self.clients, self.grid = channel, key, clients, grid
        self.rounds = range(grid.round, grid.round + rounds)

    @cached_property
    def taps(self) -> Taps:
        """The taps [batch, N, antennas, L] at the start of each round, divided by `rms`."""
        taps = self.channel.draw_rounds(self.key, self.clients, self.grid, len(self.rounds))
        gains, mean_power = taps.gains * (1 / self.rms), taps.mean_power / self.rms**2
        each = None if taps.antenna_power is None else taps.antenna_power / self.rms**2
        return Taps(gains, taps.first_lag, mean_power, taps.lost_energy, antenna_power=each)

    @cached_property
    def rms(self) -> float:
        """The channel's √E|H|² before it is normalised."""
        return math.sqrt(self.channel.moments(self.key, self.grid).power)

    @property
    def distances(self) -> torch.Tensor:
        """The clients' distances [N] in metres, if the channel `has_distances`."""
        everyone = self.channel.client_distances(self.key, self.grid)
        return torch.from_numpy(everyone[list(self.clients)])

    @property
    def length(self) -> int:
        """The number of taps, L."""
        return self.taps.gains.shape[-1]

    @property
    def gain(self) -> torch.Tensor:
        """Each client's |H|² [batch, N], averaged over the band and the antennas."""
        return self.gain_of(self.taps.gains)

    def gain_of(self, taps: torch.Tensor) -> torch.Tensor:
        """Compute `gain` for other ``taps`` [batch, N, antennas, L]."""
        return torch.from_numpy(band_power(taps.numpy(), self.grid.occupied).mean(-1))

    @property
    def extras(self) -> Extras:
        """Diagnostics of the draw."""
        return {} if self.length == 1 else {"lost_tap_energy": self.taps.lost_energy.mean(1)}

    def draws(self, *purpose: str | int) -> Draws:
        """Return random values for these clients, which all the streams of a round share."""
        return Draws(self.key.child(*purpose), self.rounds, self.clients)

    def taps_at(self, instants: Sequence[float], rows: Rows) -> torch.Tensor:
        """Draw the taps [instants, batch, n, antennas, L] at ``instants`` within each round.

        The instants are in samples at a rate equal to the bandwidth.
        """
        if not self.channel.varies:
            return take(self.taps.gains, rows).expand(len(instants), -1, -1, -1, -1)
        seconds, each = tuple(t / self.grid.bandwidth_hz for t in instants), []
        for round in self.rounds:
            grid = replace(self.grid, round=round, instants=seconds)
            taps = self.channel.draw(self.key, [self.clients[row] for row in rows], grid)
            assert taps.gains_at is not None
            each.append(taps.gains_at / self.rms)
        return stacked(each).movedim(0, 1)

    def taps_at_client_instants(self, instants: np.ndarray) -> torch.Tensor:
        """Draw taps as `taps_at` does, with separate ``instants`` [count, N] for each client."""
        order, parts = np.argsort(self.clients), ByClient()
        for start in range(0, len(order), _AT_ONCE):
            rows = order[start : start + _AT_ONCE].tolist()
            wanted, index = np.unique(instants[:, rows], return_inverse=True)
            taps = self.taps_at(wanted.tolist(), rows).movedim(1, 2)
            parts.add(rows, taps[index.reshape(-1, len(rows)), np.arange(len(rows))])
        return parts.joined().movedim(1, 2)

    def motion(self, duration: int) -> range | None:
        """Choose the instants between which taps are interpolated; None if they stand still."""
        if not self.channel.varies:
            return None
        samples = _DOPPLER_CYCLES * self.grid.bandwidth_hz / self.channel.doppler_hz
        step = int(min(max(samples, 1), _LONGEST_STEP))
        return range(0, duration + step, step)


class CompositeFading(Fading):
    """A ``direct`` fading times ``amplitudes`` [N], plus a reflection at its zero-delay tap."""

    def __init__(
        self,
        direct: Fading,
        amplitudes: torch.Tensor,
        mean_power: torch.Tensor,
        reflected: torch.Tensor | None = None,
    ) -> None:
        """Add ``reflected`` [batch, N, antennas]. ``mean_power`` [N] is that of the total."""
        super().__init__(
            direct.channel, direct.key, direct.clients, direct.grid, len(direct.rounds)
        )
        self._direct, self._amplitudes = direct, amplitudes[None, :, None, None]
        self._reflected = reflected
        gains = self._blended(direct.taps.gains, range(len(self.clients)))
        self.taps = replace(direct.taps, gains=gains, mean_power=mean_power)

    def taps_at(self, instants: Sequence[float], rows: Rows) -> torch.Tensor:
        return self._blended(self._direct.taps_at(instants, rows), rows)

    def _blended(self, direct: torch.Tensor, rows: Rows) -> torch.Tensor:
        gains = direct * take(self._amplitudes, rows)
        if self._reflected is not None:
            gains[..., -self._direct.taps.first_lag] += take(self._reflected, rows)
        return gains


def is_flat_rayleigh(channel: Channel, grid: Grid) -> bool:
    """Whether each client has one complex Gaussian gain, of the same mean power."""
    return channel.flat and channel.moments(Key(0), grid).is_rayleigh
