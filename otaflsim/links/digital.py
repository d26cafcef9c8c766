"""The conventional uplink: each client quantises its upload and sends it alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from otaflsim.channels.base import Grid
from otaflsim.channels.superposition import frequency_response
from otaflsim.core import draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey
from otaflsim.core.transfer import to_device_of
from otaflsim.links import assumptions, costs
from otaflsim.links.codes.base import Packets
from otaflsim.links.codes.capacity import AtCapacity
from otaflsim.links.codes.nr import NrPackets, mcs_table
from otaflsim.links.fading import Fading, is_flat_rayleigh
from otaflsim.links.link import unused_mu_h
from otaflsim.links.noisy import NoisyLink
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission
from otaflsim.links.transport import Arrival, RunningSum, Transport
from otaflsim.theory import digital as theory

_BINS = 1024
_RANGE_VALUES = 2
_USUAL_TRIES = 4


class Digital(NoisyLink):
    """Quantised uploads on orthogonal resources, as a rate model with outage.

    A client has the same power budget as under the over-the-air schemes. The estimate is the mean
    of the uploads that arrive, or zero if none does.
    """

    separable: ClassVar[bool] = True

    bits: int = Field(8, ge=1, le=32)
    """Bits per entry, rounded stochastically between the client's least and greatest."""
    rate: float | None = Field(None, gt=0, le=100)
    """Bits per channel use; a client whose channel cannot support it is in outage. By default,
    each client sends as fast as its channel allows."""
    ber: float | None = Field(None, gt=0, lt=0.04)
    """The error rate that uncoded QAM is sized for, which costs SNR; the errors themselves are
    not simulated. By default, codes reach capacity."""
    access: Literal["tdma", "ofdma", "fdma"] = "tdma"
    """The whole band, in turn; or equal shares of it, waiting for the slowest client. Each share
    has 1/N of a client's power under ``ofdma``, and all of it under ``fdma``."""
    coding: Literal["capacity", "nr"] = "capacity"
    """Ideal codes; or NR's, with its choice of modulation and rate, and retransmissions."""
    max_tries: Annotated[int, Field(ge=1, le=64)] = _USUAL_TRIES
    """Under ``nr``, how often a code block may be sent before the packet is given up."""
    antennas: Annotated[int, Field(ge=1, le=1024)] = 1
    """Antennas at the server, which it combines for the best SNR of each client in turn."""

    def grid(self, round: int = 0, population: int = 1) -> Grid:
        return replace(super().grid(round, population), antennas=self.antennas)

    def make_transport(self, transmission: Transmission, state: LinkState) -> Transport:
        return _Uploads(self, transmission)

    def packets(self, fading: Fading, transmission: Transmission, bits: int) -> Packets:
        """The fate of so many bits from each sender."""
        taps, key, clients = fading.taps, transmission.key, transmission.clients
        gain = sum(
            frequency_response(own, taps.first_lag, _BINS).abs().square()
            for own in taps.gains.unbind(1)
        )
        snr = torch.as_tensor(gain) * self._usable_snr(key, fading.grid)
        snr = snr * self.concentration(len(clients))
        if not self._is_coded:
            return AtCapacity(snr, bits, self.rate)
        keys = [transmission.stream_key("blocks", client) for client in clients]
        return NrPackets(snr, bits, self.max_tries, keys)

    def concentration(self, senders: int) -> int:
        """A client's power per channel use, over what it has when it fills the band."""
        return senders if self.access == "fdma" else 1

    def payload_uses(self, size: int, senders: int, key: Key, grid: Grid) -> float:
        boost = self.concentration(senders)
        snr = self._usable_snr(key, grid) * grid.antennas * boost
        rate = self.rate or math.log1p(snr) / math.log(2)
        if self._is_coded:
            [row], _ = mcs_table().choose(np.full((1, 1), snr))
            rate = float(mcs_table().efficiency[row])
        return boost * size * self.bits / rate

    def stated_assumptions(self, snr_db: float) -> str:
        departures: dict[str, list[str]] = {
            "codes": ["nr"] * self._is_coded + ["uncoded QAM"] * bool(self.ber),
            "channel knowledge": [],
            "synchronisation": [],
            "hardware": [],
        }
        channel = assumptions.of_channel(self.budget_in_force, snr_db)
        return f"{channel}; {assumptions.of_radio(departures)}"

    def cautions(self) -> Iterator[str]:
        yield from super().cautions()
        if self.channel.is_scaled:
            yield unused_mu_h(self.scheme)

    @property
    def drops_values(self) -> bool:
        return self.rate is not None or self._is_coded

    def expected_mse(self, updates: np.ndarray) -> float | None:
        if not self.drops_values:
            return theory.digital_mse(updates, self.bits)
        grid = self.grid(population=len(updates))
        if (
            self.rate is None
            or self.budget_in_force.is_set
            or not is_flat_rayleigh(self.channel, grid)
        ):
            return None
        snr = self._usable_snr(Key(0), grid) * self.concentration(len(updates))
        outage = theory.rayleigh_outage(self.rate, snr, grid.antennas)
        return theory.digital_mse(updates, self.bits, outage)

    @property
    def _is_coded(self) -> bool:
        return self.coding == "nr"

    def _usable_snr(self, key: Key, grid: Grid) -> float:
        snr_db = self.population_snr_db(key, grid)
        assert snr_db is not None
        return 10 ** (snr_db / 10) / (1 if self.ber is None else theory.snr_gap(self.ber))

    @model_validator(mode="after")
    def _refuse_what_is_not_modelled(self) -> Self:
        if self.channel.varies:
            raise BadKey("channel", "a rate model has no Doppler within a round; drop the speed")
        for key in ("rate", "ber"):
            if self._is_coded and getattr(self, key) is not None:
                raise BadKey(key, 'coding = "nr" chooses its own modulation and rate; keep one')
        if not self._is_coded and self.max_tries != _USUAL_TRIES:
            raise BadKey("max_tries", 'has no effect without coding = "nr"; set that too')
        return self


class _Uploads(Transport):
    """Each client's packet arrives whole, or not at all."""

    def __init__(self, link: Digital, transmission: Transmission) -> None:
        super().__init__(transmission)
        self._link, self._sum = link, RunningSum()
        key, grid = transmission.key, link.grid(transmission.round, transmission.population)
        self._fading = Fading(link.budget_in_force.propagation, key, transmission.clients, grid)
        self._packets = link.packets(self._fading, transmission, self._bits(0))
        self._arrives = self._packets.arrives
        self._arrived = sum(self._arrives)

    @property
    def divisor(self) -> int:
        return super().divisor if self.transmission.error_feedback else max(self._arrived, 1)

    def weight(self, row: int) -> float:
        return self._arrives[row] / max(self._arrived, 1)

    def carried(self, rows: list[int], values: torch.Tensor) -> torch.Tensor:
        return values * to_device_of(values, [self._arrives[row] for row in rows])[:, None]

    def send(self, rows: list[int], values: torch.Tensor) -> torch.Tensor:
        decoded = torch.empty_like(values)
        for index, (row, own) in enumerate(zip(rows, values.detach(), strict=True)):
            key = self.transmission.stream_key("rounding", self.transmission.clients[row])
            packet = _quantise(own, self._link.bits, key) * self._arrives[row]
            decoded[index] = packet
            self._sum.add(packet)
        return decoded

    def receive(self, side_values: int) -> Arrival:
        link, clients = self._link, len(self._arrives)
        each = self._packets.uses(self._bits(side_values))
        uses = int(each.sum() if link.access == "tdma" else clients * each.max())
        pilots = costs.pilots(self.transmission, self._fading.length, "each")
        snr_db = link.population_snr_db(self.transmission.key, self._fading.grid)
        assert snr_db is not None
        return Arrival(
            self._sum.value / self.divisor,
            snr_db,
            costs.Charge(uses, uses, each * link.concentration(clients)) + pilots,
            self._fading.gain,
            sent=torch.tensor(self._arrives, dtype=torch.float64),
            extras={"outage": 1 - self._arrived / clients}
            | self._packets.extras
            | self._fading.extras,
        )

    def _bits(self, side_values: int) -> int:
        exact = (_RANGE_VALUES + side_values) * costs.SIDE_BITS
        return self.transmission.size * self._link.bits + exact


def _quantise(values: torch.Tensor, bits: int, key: Key) -> torch.Tensor:
    """Round to one of 2^bits levels, up or down with the odds that leave no bias."""
    low, high = torch.aminmax(values)
    step = (high - low) / (2**bits - 1)
    position = (values - low) / torch.where(step > 0, step, 1)
    level = position.floor()
    chance = draws.uniform(key, len(values), values)
    return low + step * (level + (chance < position - level))
