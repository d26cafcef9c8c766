"""The reference that every radio is compared with."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from otaflsim.channels.base import Grid
from otaflsim.core.defaults import changed_keys
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Table
from otaflsim.links.costs import Charge
from otaflsim.links.fading import Fading
from otaflsim.links.link import Link
from otaflsim.links.open_round import Signalling
from otaflsim.links.scheme import ArrayScheme, Scheme
from otaflsim.links.schemes.analog import Analog
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission
from otaflsim.links.transport import Arrival, RunningSum, Transport


class _AnalogArray(Analog, ArrayScheme):
    """The radio that an ideal link stands in for. It only sounds the channels."""

    antennas: int = Field(1, ge=1, le=1024)


class Ideal(Link):
    """The exact mean, as a reference.

    It checks ``antennas`` and the keys of ``analog``, so that one override turns a radio into its
    paired reference. Scheduling, compression, error feedback, attacks, groups and the
    downlink still apply. A scheduler that reads the channels sees the radio's estimates of them,
    and so picks the same clients.
    """

    separable: ClassVar[bool] = True
    _radio: Scheme | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _drop_radio_keys(cls, table: object, handler: Any) -> Any:
        if not isinstance(table, Mapping):
            return handler(table)
        unused = cls.accepted_keys() - cls.model_fields.keys()
        radio = {str(key).lower(): v for key, v in table.items() if str(key).lower() in unused}
        own = {key: value for key, value in table.items() if str(key).lower() not in unused}
        link = handler(own)
        is_paired = link.chosen_scheduler.reads_channels
        shared = {"bandwidth_hz", "cell", "power", *(["channel"] if is_paired else [])}
        given = {key: getattr(link, key) for key in shared & link.model_fields_set}
        paired = _AnalogArray.model_validate(given | radio)
        vars(link)["bandwidth_hz"] = paired.bandwidth_hz
        link._radio = paired if is_paired else None
        return link

    @model_validator(mode="after")
    def _refuse_energy_budgets(self) -> Self:
        if self.chosen_scheduler.reads_energy:
            problem = "follows the energy spent, and ideal radiates none"
            raise BadKey("scheduling", f"{problem}; use a radio at a high snr_db as the reference")
        return self

    def to_table(self) -> Table:
        if self._radio is None:
            return super().to_table()
        table, own = self._radio.to_table(), super().to_table()
        changed = {key.partition(".")[0] for key in changed_keys(self._radio)} - own.keys()
        if "bandwidth_hz" not in table:
            del own["bandwidth_hz"]
        return own | {key: value for key, value in table.items() if key in changed}

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        grid = self._radio.grid if self._radio else super().grid
        return grid(round, population)

    def sounded_gains(self, fading: Fading) -> torch.Tensor:
        return self._radio.sounded_gains(fading) if self._radio else fading.gain

    @classmethod
    def accepted_keys(cls) -> set[str]:
        return super().accepted_keys() | _AnalogArray.accepted_keys()

    def make_transport(self, transmission: Transmission, state: LinkState) -> Transport:
        return _ExactMean(transmission)

    def payload_uses(self, size: int, senders: int, key: Key, grid: Grid) -> float:
        return math.ceil(size / 2)

    def expected_mse(self, updates: np.ndarray) -> float:
        return 0.0

    def signalling_costs(self, key: Key, grid: Grid) -> Signalling:
        return Signalling(0, lambda clients: Charge(), self.bandwidth_hz, 0.0)

    def uplink_assumptions(self, snr_db: float) -> str:
        return "an ideal link, which delivers the exact mean"


class _ExactMean(Transport):
    def __init__(self, transmission: Transmission) -> None:
        super().__init__(transmission)
        self._sum = RunningSum()

    def send(self, rows: list[int], values: torch.Tensor) -> torch.Tensor:
        self._sum.add(values.sum(0))
        return values

    def receive(self, side_values: int) -> Arrival:
        uses = math.ceil((self.transmission.size + side_values) / 2)
        ones = torch.ones(self.divisor, dtype=torch.float64)
        return Arrival(self._sum.value / self.divisor, math.inf, Charge(uses, uses), ones, ones)
