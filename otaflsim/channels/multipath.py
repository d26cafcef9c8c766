"""Channels given as paths with continuous delays, and their conversion to taps."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from pydantic import Field

from otaflsim.channels import sampling
from otaflsim.channels.base import Channel, Grid, Moments
from otaflsim.channels.calibration import magnitudes
from otaflsim.channels.grouped import GroupDraw
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np

SPEED_OF_LIGHT = 299_792_458.0
USUAL_CARRIER_HZ = 3.5e9
MAX_TAPS = 4096
MAX_DOPPLER_CYCLES = 128

SINC_TAIL = 6  # taps kept before the first delay and after the last, as Sionna does
_STEPS_PER_CYCLE = 16
_VISITS = 128


@dataclass(frozen=True)
class Request:
    """A request to a multipath model for the paths of some clients."""

    geometry: Key
    fading: Key
    clients: range
    antennas: int
    steps: int = 1
    rate_hz: float = 1.0
    """Step k is ``k / rate_hz`` seconds into the round."""
    seconds: np.ndarray | None = None
    """The time of each step in seconds. If it is given, it replaces ``steps`` and ``rate_hz``."""
    client_antennas: int = 1


@dataclass(frozen=True)
class Paths:
    """Complex gains [clients, pairs, paths, steps] and delays [clients, paths] in seconds."""

    gains: np.ndarray
    delays: np.ndarray

    @property
    def energies(self) -> np.ndarray:
        """The energy [clients, paths] of each path at the first step, averaged over antennas."""
        return np.mean(np.abs(self.gains[..., 0]) ** 2, axis=1)


class Multipath(Channel):
    """The base class of models that give paths, which are sampled into taps by sinc pulses.

    Every client's paths have the same mean total power.
    """

    _calibration_draws: ClassVar[int] = 2048

    @abstractmethod
    def _paths(self, request: Request) -> Paths:
        """Draw the paths. Their gains at the first step must not depend on the number of steps."""

    @property
    @abstractmethod
    def _max_delay(self) -> float:
        """The longest delay that the taps cover, in seconds."""

    def sample(self, rng: np.random.Generator, count: int, grid: Grid) -> np.ndarray:
        key = Key(int(rng.integers(2**63)))
        request = Request(key.child("geometry"), key.child("fading"), range(count), grid.antennas)
        gains = self._sampled(request, grid).gains
        return gains if grid.instants else gains[0]

    @property
    def flat(self) -> bool:
        return False

    def _checked_sample(self, key: Key, count: int, grid: Grid) -> np.ndarray:
        """Draw checked taps for all of a client's antennas together, as they share its paths."""
        return sampling.checked(self.sample, self._label, key, count, grid)

    def _draw_group(self, key: Key, index: int, grid: Grid) -> GroupDraw:
        clients = range(index * self._group_size, (index + 1) * self._group_size)
        fading = key.child("fading", grid.round, index)
        return self._sampled(Request(key.child("geometry"), fading, clients, grid.antennas), grid)

    def _weighted_mean(self, key: Key, grid: Grid, weights: np.ndarray | None) -> float:
        """Return the mean |H|, weighted by the clients' long-term gains.

        Under path loss the strongest clients count most, and they tend to fade least.
        """
        raw = self._raw(grid)
        if weights is None or not self._has_fixed_positions:
            return raw.mean
        mean = power = 0.0
        for response, shares in self._weighted_group_draws(key, grid, weights):
            mean += np.average(response.mean(axis=(1, 2)), weights=shares) / _VISITS
            power += np.average(np.mean(response**2, axis=(1, 2)), weights=shares) / _VISITS
        return mean * math.sqrt(raw.power / power)

    def _weighted_group_draws(
        self, key: Key, grid: Grid, weights: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Draw groups of clients with frequencies in proportion to their weights.

        Yield each draw's |H| [clients, pairs, frequencies] and its clients' weights.
        """
        size = self._group_size
        shares = np.pad(weights, (0, -len(weights) % size)).reshape(-1, size)
        cumulative = np.cumsum(shares.sum(axis=1)) / shares.sum()
        visits = np.searchsorted(cumulative, (np.arange(_VISITS) + 0.5) / _VISITS)
        for visit, index in enumerate(map(int, visits)):
            gains = self._draw_group(key, index, replace(grid, round=-1 - visit)).gains[0]
            yield magnitudes(gains, grid.occupied), shares[index]

    @property
    def _has_fixed_positions(self) -> bool:
        """Whether a client's position shapes its fading as well as its long-term gain."""
        return False

    def _sampled(self, request: Request, grid: Grid) -> GroupDraw:
        lags = self._lags(grid.bandwidth_hz)
        request = replace(request, client_antennas=grid.client_antennas)
        is_still = not grid.instants and grid.time is None
        paths = self._paths(request) if is_still else self._paths_at(request, grid)
        pulses = np.sinc(lags - paths.delays[..., None] * grid.bandwidth_hz)
        gains = np.moveaxis(paths.gains, -1, 0) @ pulses
        # Oscillators are not locked together. Without this, CDL-D's clients would add coherently.
        phases = request.fading.child("phase").numpy().uniform(0, 2 * np.pi, len(request.clients))
        energies = paths.energies
        lost = np.sum(energies * np.maximum(1 - np.sum(pulses**2, axis=-1), 0), axis=-1)
        total = np.maximum(energies.sum(axis=-1), np.finfo(float).tiny)
        return GroupDraw(gains * np.exp(1j * phases)[:, None, None], int(lags[0]), lost / total)

    def _lags(self, bandwidth_hz: float) -> np.ndarray:
        if self.flat:
            return np.arange(1)
        count = math.ceil(self._max_delay * bandwidth_hz) + 2 * SINC_TAIL + 1
        if count > MAX_TAPS:
            raise InputError(
                f"channel: delays of {self._max_delay:g} s need {count} taps at this bandwidth, "
                f"and the limit is {MAX_TAPS}; shorten the delays or lower bandwidth_hz"
            )
        return np.arange(count) - SINC_TAIL

    def _paths_at(self, request: Request, grid: Grid) -> Paths:
        """Draw the paths at the grid's instants. If those are many, interpolate by a spline."""
        from scipy.interpolate import CubicSpline

        instants, clock = np.array(grid.instants or [0.0]), grid.time or 0.0
        cycles = instants.max() * self.doppler_hz
        if cycles > MAX_DOPPLER_CYCLES:
            raise InputError(
                f"channel: a round lasts {cycles:.0f} Doppler cycles, and the limit is "
                f"{MAX_DOPPLER_CYCLES}; lower the speed or raise bandwidth_hz"
            )
        rate_hz = _STEPS_PER_CYCLE * self.doppler_hz
        first, end = math.floor(instants.min() * rate_hz), math.ceil(cycles * _STEPS_PER_CYCLE) + 4
        is_shifted = bool(clock or first)
        if is_shifted and len(instants) <= end - first:
            return self._paths(replace(request, seconds=clock + instants))
        knots = np.arange(first, end) / rate_hz
        seconds = clock + knots if is_shifted else None
        paths = self._paths(replace(request, steps=len(knots), rate_hz=rate_hz, seconds=seconds))
        return Paths(CubicSpline(knots, paths.gains, axis=-1)(instants), paths.delays)


class Mobile(Multipath):
    """The base class of multipath models with a carrier, moving clients and a linear array."""

    carrier_hz: float = Field(USUAL_CARRIER_HZ, ge=0.5e9, le=100e9)
    """The carrier frequency in Hz."""
    speed_mps: float = Field(0.0, ge=0)
    """The clients' speed in m/s. It makes the taps vary within a round and, under a clock, between
    rounds. At 0, the fading between rounds follows ``correlation``."""

    @property
    def doppler_hz(self) -> float:
        return self.speed_mps * self.carrier_hz / SPEED_OF_LIGHT

    @property
    def clocked_speed(self) -> float:
        return self.speed_mps

    def _raw_moments(self, grid: Grid) -> Moments:
        if grid.antennas > 1:
            return self._raw(replace(grid, antennas=1))
        return super()._raw_moments(grid)
