"""Sionna's models without a geometry: TDL and CDL of 3GPP TR 38.901, and block fading."""

from __future__ import annotations

from abc import abstractmethod
from functools import lru_cache
from typing import Any, ClassVar, Literal

from pydantic import Field

from otaflsim.channels import backend
from otaflsim.channels.base import Grid, Moments
from otaflsim.channels.flat import RAYLEIGH, Rayleigh
from otaflsim.channels.multipath import Mobile, Multipath, Paths, Request
from otaflsim.core.keys import Key


class DelayLine(Mobile):
    """The base class of models with a fixed power-delay profile, whose taps cover every path."""

    profile: Literal["a", "b", "c", "d", "e"] = "a"
    """The delay profile of TR 38.901. Profiles A to C have no line of sight, and D and E have
    one."""
    delay_spread_seconds: float = Field(100e-9, gt=0)
    """The rms delay spread in seconds."""

    @abstractmethod
    def _build(self, antennas: int, client_antennas: int = 1) -> Any:
        """Build the Sionna model, with one transmitter."""

    def _paths(self, request: Request) -> Paths:
        return backend.one_link_each(
            _model(self, request.antennas, request.client_antennas), request
        )

    @property
    def _max_delay(self) -> float:
        return _last_delay(self)

    def _nominal_power(self, grid: Grid) -> float:
        return 1.0


@lru_cache(maxsize=16)
def _model(channel: DelayLine, antennas: int, client_antennas: int) -> Any:
    return channel._build(antennas, client_antennas)


@lru_cache(maxsize=16)
def _last_delay(channel: DelayLine) -> float:
    return float(channel._paths(Request(Key(0), Key(0), range(1), 1)).delays.max())


class TDL(DelayLine):
    """The tapped delay line (TDL) of 3GPP TR 38.901.

    Its scattered paths fade independently at each antenna.
    """

    _calibration_draws: ClassVar[int] = 2**14

    def _build(self, antennas: int, client_antennas: int = 1) -> Any:
        return backend.phy().channel.tr38901.TDL(
            self.profile.upper(),
            self.delay_spread_seconds,
            self.carrier_hz,
            min_speed=self.speed_mps,
            num_rx_ant=antennas,
            num_tx_ant=client_antennas,
            **backend.options(),
        )


class CDL(DelayLine):
    """The clustered delay line (CDL) of 3GPP TR 38.901.

    Its angles of arrival make the antennas correlated.
    """

    @property
    def _group_size(self) -> int:
        return 16

    def _build(self, antennas: int, client_antennas: int = 1) -> Any:
        return backend.phy().channel.tr38901.CDL(
            self.profile.upper(),
            self.delay_spread_seconds,
            self.carrier_hz,
            backend.line_array(client_antennas, self.carrier_hz),
            backend.line_array(antennas, self.carrier_hz),
            "uplink",
            min_speed=self.speed_mps,
            max_speed=self.speed_mps,
            **backend.options(),
        )


class SionnaRayleigh(Multipath):
    """Rayleigh block fading drawn by Sionna, with the same distribution as ``rayleigh``."""

    @property
    def flat(self) -> bool:
        return True

    def distribution(self) -> Any:
        return Rayleigh(mu_h=self.mu_h).distribution()

    def _paths(self, request: Request) -> Paths:
        fading = backend.phy().channel.RayleighBlockFading
        return backend.one_link_each(
            fading(1, request.antennas, 1, request.client_antennas, **backend.options()), request
        )

    @property
    def _max_delay(self) -> float:
        return 0.0

    def _raw_moments(self, grid: Grid) -> Moments:
        return RAYLEIGH
