"""The `Grid` on which a link samples a channel, and the `Taps` and `Moments` that it gets back."""

from __future__ import annotations

import math
from dataclasses import dataclass

from otaflsim.core.lazy import torch


@dataclass(frozen=True)
class Grid:
    """The band, the antennas and the time at which a channel is sampled."""

    bandwidth_hz: float = 15.36e6
    """The bandwidth in Hz. Taps are ``1 / bandwidth_hz`` seconds apart."""
    antennas: int = 1
    """The number of antennas at the server."""
    population: int = 1
    """The total number of clients. Their ids run from 0 to ``population - 1``."""
    round: int = 0
    """The zero-based round whose fading is wanted."""
    instants: tuple[float, ...] | None = None
    """The times in seconds, from the start of the round, at which `Taps.gains_at` is wanted. The
    times of pilots may be negative."""
    occupied: float = 1.0
    """The fraction of the band that is in use, around its centre. A mean "over the band" is taken
    over this part."""
    time: float | None = None
    """The time in seconds on the simulated clock at the start of the round, or None without a
    clock."""
    client_antennas: int = 1
    """The number of antennas at each client, M."""

    @property
    def pairs(self) -> int:
        """The number of pairs of a server antenna a and a client antenna m.

        `Taps` holds that pair at the index a·M + m.
        """
        return self.antennas * self.client_antennas

    @property
    def of_any_client(self) -> Grid:
        """This grid, reduced to the fields that the distribution of one antenna's draw needs."""
        return Grid(self.bandwidth_hz, self.antennas, occupied=self.occupied)


@dataclass(frozen=True)
class Taps:
    """One round's impulse responses. Tensors are on the CPU, in double precision.

    Client n's response at f Hz is H(f) = Σ_l gains[n, :, l]·exp(−j2πf(first_lag + l)/bandwidth).
    ``first_lag`` and the number of taps L are the same for every client and round. Where
    clients have several antennas, the axis of the antennas runs over `Grid.pairs`.
    """

    gains: torch.Tensor
    """The complex taps [n, antennas, L] at the start of the round, whichever instants are asked
    for."""
    first_lag: int
    """The delay of tap 0, in samples. It is 0, or negative if a path's sinc pulse starts early."""
    mean_power: torch.Tensor
    """Each client's long-term E|H|² [n], averaged over fading, antennas and the band."""
    lost_energy: torch.Tensor
    """The fraction [n] of each client's path energy that falls outside the L taps."""
    gains_at: torch.Tensor | None = None
    """The complex taps [instants, n, antennas, L], if the grid has instants and the channel
    varies."""
    antenna_power: torch.Tensor | None = None
    """The long-term E|H|² [n, antennas] at each antenna, if it differs between access points."""

    @property
    def powers(self) -> torch.Tensor:
        """The long-term E|H|², as [n, antennas] or [n, 1]."""
        return self.mean_power[:, None] if self.antenna_power is None else self.antenna_power


@dataclass(frozen=True)
class Moments:
    """The moments of |H| over fading, clients, antennas and the band."""

    mean: float
    """The mean magnitude, μ_h = E|H|."""
    power: float
    """The mean power, E|H|²."""
    error: float = 0.0
    """The relative standard error of ``mean`` if it was measured, and 0 if it is a closed form."""

    @property
    def std(self) -> float:
        """The standard deviation σ_h of |H|."""
        return math.sqrt(max(self.power - self.mean**2, 0.0))

    @property
    def is_rayleigh(self) -> bool:
        """Whether these are, exactly, the moments of a complex Gaussian gain."""
        return self.error == 0 and math.isclose(self.mean**2 / self.power, math.pi / 4)
