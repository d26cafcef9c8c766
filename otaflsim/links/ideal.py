"""The ideal link, which is the error-free reference for every radio."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from otaflsim.channels.base import Grid
from otaflsim.core.defaults import changed_keys
from otaflsim.core.factored import Factored
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Table
from otaflsim.links.air_link import AirLink
from otaflsim.links.batch import ByClient, Rows, RunningSum
from otaflsim.links.costs import SIDE_BITS, Charge
from otaflsim.links.link import Link
from otaflsim.links.open_round import Signalling
from otaflsim.links.radio.fading import Fading
from otaflsim.links.scheme import ArrayScheme
from otaflsim.links.schemes.analog import Analog
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Transmission, Transport
from otaflsim.waveforms import Bank


class _AnalogArray(Analog, ArrayScheme):
    """The scheme of the radio that an ideal link replaces. It is used only to estimate channels."""

    antennas: int = Field(1, ge=1, le=1024)


class Ideal(Link):
    """The server receives the exact mean of the uploads, which makes this link the reference.

    It accepts and checks ``antennas`` and the keys of ``analog``, so that one override turns a
    radio into its paired reference. Scheduling, compression, error feedback, attacks, groups and
    the downlink still apply. A scheduler that reads the channels sees the estimates that the radio
    would have, and so picks the same clients. A downlink with a ``scheme`` is simulated as it is
    for that radio.
    """

    separable: ClassVar[bool] = True
    _radio: AirLink | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _drop_radio_keys(cls, table: object, handler: Any) -> Any:
        if not isinstance(table, Mapping):
            return handler(table)
        unused = cls.accepted_keys() - cls.model_fields.keys()
        radio = {str(key).lower(): v for key, v in table.items() if str(key).lower() in unused}
        own = {key: value for key, value in table.items() if str(key).lower() not in unused}
        link = handler(own)
        is_paired = link.chosen_scheduler.reads_channels or link.downlink.scheme
        has_channel = is_paired or "csi_age_seconds" in radio
        shared = {
            "bandwidth_hz",
            "cell",
            "power",
            *(["channel", "downlink"] if has_channel else []),
        }
        given = {key: getattr(link, key) for key in shared & link.model_fields_set}
        if link.cell and not is_paired:  # no antenna is then looked at
            given["cell"] = link.cell.model_copy(update={"access_points": None})
        paired = AirLink.holding(_AnalogArray, given | radio)
        vars(link)["bandwidth_hz"] = paired.bandwidth_hz
        link._radio = paired if is_paired else None
        return link

    @model_validator(mode="after")
    def _refuse_energy_budgets(self) -> Self:
        if self.chosen_scheduler.reads_energy:
            problem = "this scheduler follows the energy spent, and the ideal link radiates none"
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

    @property
    def bank(self) -> Bank:
        return self._radio.bank if self._radio else super().bank

    def sounded_gains(self, fading: Fading, reachable: int) -> torch.Tensor:
        return self._radio.sounded_gains(fading, reachable) if self._radio else fading.gain[0]

    @classmethod
    def accepted_keys(cls) -> set[str]:
        return super().accepted_keys() | _AnalogArray.accepted_keys()

    def physical_layer(self, slot: Slot) -> Transport:
        return ExactMean

    def payload_uses(self, size: int, senders: int, key: Key, grid: Grid) -> float:
        return math.ceil(size / 2)

    def expected_mse(self, updates: np.ndarray) -> float:
        return 0.0

    def signalling_costs(
        self, key: Key, round: int, population: int, time: float | None
    ) -> Signalling:
        return Signalling(0, lambda clients: Charge(), self.bandwidth_hz, 0.0)

    def uplink_assumptions(self, snr_db: float) -> str:
        return "an ideal link, which delivers the exact mean"


class ExactMean(Transmission):
    """A transmission that delivers the exact mean."""

    def __init__(self, slot: Slot, memory: Memory) -> None:
        self.slot, self._sum, self._individual = slot, RunningSum(), ByClient()
        self.takes_factored = not slot.separate

    def add(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        self._sum.add_rows(values)
        if self.slot.separate:
            self._individual.add(rows, values.clone())
        return values

    def add_factored(self, rows: Rows, uploads: Factored) -> torch.Tensor:
        total = uploads.sums(torch.ones_like(uploads.norms[:1]))[:, 0]
        self._sum.add(total.clone())
        return total

    def close(self, side_values: int) -> BatchReception:
        words = self.slot.size + side_values + self.slot.index_bits / SIDE_BITS
        count, uses = len(self.slot.senders), math.ceil(words / 2)
        ones = torch.ones(1, count, dtype=torch.float64)
        individual = self._individual.joined() if self.slot.separate else None
        mean, snr_db = self._sum.value / count, ones[:, 0] * math.inf
        return BatchReception(mean, snr_db, Charge(uses, uses), ones, ones, individual=individual)
