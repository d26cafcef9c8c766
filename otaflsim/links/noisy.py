"""What the digital and the over-the-air links share: a channel with noise in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from otaflsim.channels.base import Grid
from otaflsim.core.keys import Key
from otaflsim.core.settings import BadKey, Table
from otaflsim.links.costs import Charge, Control
from otaflsim.links.fading import Fading
from otaflsim.links.link import Link
from otaflsim.links.noise import Decibels
from otaflsim.links.open_round import Signalling


class NoisyLink(Link):
    """Its ``snr_db`` is None where another key sets the noise."""

    snr_db: Decibels = 20.0
    """Mean received power over noise power per channel use, for a client at its budget."""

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
        return {k: v for k, v in table.items() if k != "snr_db" or not self.budget_in_force.power}

    @property
    def _limits_control(self) -> bool:
        """Whether exact values go no faster than a client's SNR allows."""
        return bool(self.budget_in_force.power)

    @model_validator(mode="after")
    def _yield_to_power(self) -> Self:
        if self.budget_in_force.power:
            if "snr_db" in self.model_fields_set and self.snr_db is not None:
                raise BadKey("power", "power and snr_db both set the noise; keep one")
            vars(self)["snr_db"] = None
        return self
