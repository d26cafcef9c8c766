"""What the digital and the over-the-air links share: blocks of symbols, and noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from otaflsim.channels.base import Grid
from otaflsim.core.keys import Key
from otaflsim.core.settings import BadKey, Table
from otaflsim.links.costs import Charge, Control
from otaflsim.links.fading import Fading
from otaflsim.links.link import Link
from otaflsim.links.noise import Decibels
from otaflsim.links.open_round import Signalling
from otaflsim.waveforms import BANKS, Bank


class NoisyLink(Link):
    """Its ``snr_db`` is None where another key sets the noise."""

    snr_db: Decibels = 20.0
    """Mean received power over noise power per channel use, for a client at its budget."""
    waveform: Annotated[Bank, BeforeValidator(BANKS.build)] = Field(
        default_factory=lambda: BANKS.build({})
    )
    """The bank of orthonormal waveforms. ``digital`` forms no samples, but pays for its prefix,
    guards and roll-off."""

    @property
    def bank(self) -> Bank:
        """``waveform``, with the defaults that depend on the rest of the link."""
        return self.waveform

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        frame = self.bank.frame()
        return replace(super().grid(round, population), occupied=frame.bins / frame.size)

    def population_snr_db(self, key: Key, grid: Grid) -> float | None:
        """At the population's mean gain; None under ``sigma_g``."""
        return self.budget_in_force.mean_snr_db(self.snr_db, key, grid)

    def control_channel(self, key: Key, grid: Grid) -> Control:
        return Control(
            self.population_snr_db(key, grid) if self._limits_control else None, grid.occupied
        )

    def signalling_costs(self, key: Key, grid: Grid) -> Signalling:
        budget, control = self.budget_in_force, self.control_channel(key, grid)

        def reports(clients: Sequence[int]) -> Charge:
            return control.side_values(Fading(budget.propagation, key, clients, grid), 1)

        pilot = self.sounding_length(Fading(budget.propagation, key, [0], grid))
        return Signalling(pilot, reports, self.bandwidth_hz, budget.watts)

    def sounding_length(self, fading: Fading) -> int:
        """The length of one client's pilot."""
        return fading.length

    def to_table(self) -> Table:
        table = super().to_table()
        if self.snr_db is None:
            del table["snr_db"]
        if self.waveform.standard_numerology:
            del table["bandwidth_hz"]  # so that another channel width can be set on this table
        return table

    @property
    def _limits_control(self) -> bool:
        """Whether exact values go no faster than a client's SNR allows."""
        return bool(self.budget_in_force.power)

    def _replace_snr(self, key: str) -> None:
        """Let ``key`` set the noise in place of the default ``snr_db``."""
        if "snr_db" in self.model_fields_set and self.snr_db is not None:
            raise BadKey(key, f"{key} and snr_db both set the noise; keep one")
        vars(self)["snr_db"] = None

    @model_validator(mode="after")
    def _yield_to_power(self) -> Self:
        if self.power:
            self._replace_snr("power")
        return self

    @model_validator(mode="after")
    def _follow_the_numerology(self) -> Self:
        if standard := self.waveform.standard_numerology:
            hertz = standard.bandwidth_hz
            if "bandwidth_hz" in self.model_fields_set and self.bandwidth_hz != hertz:
                problem = f"{self.waveform.name} sets it to {hertz:.0f}, its FFT size × its spacing"
                raise BadKey("bandwidth_hz", f"{problem}; remove it, or give that")
            vars(self)["bandwidth_hz"] = hertz
        return self
