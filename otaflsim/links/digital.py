"""The conventional uplink: each client quantises its upload and sends it alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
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
from otaflsim.links.fading import Fading
from otaflsim.links.framing import frame_for
from otaflsim.links.link import unused_mu_h
from otaflsim.links.noisy import NoisyLink
from otaflsim.links.schemes.inversion import above
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission
from otaflsim.links.transport import Arrival, RunningSum, Transport
from otaflsim.theory import digital as theory
from otaflsim.waveforms import Frame

_RANGE_VALUES = 2
_USUAL_TRIES, _USUAL_THRESHOLD = 4, 0.1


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
    threshold: float | None = Field(None, ge=0, le=10)
    """A client whose |H|² is below this fraction of its own mean stays silent, and is in outage.
    By default 0.1, which bounds the mean airtime; or 0 where ``rate`` bounds it."""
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

    def frame(self, fading: Fading) -> Frame:
        """The blocks that the packets fill, one after another."""
        refusal = ", and a rate model has no interference between blocks; lengthen it"
        is_standard = self.bank.standard_numerology
        return frame_for(self.bank, fading.taps, refusal=None if is_standard else refusal)[0]

    def sending(self, fading: Fading) -> torch.Tensor:
        """Which clients [N] are not in a deep fade."""
        return above(fading.gain, self._threshold * fading.taps.mean_power)

    def packets(
        self,
        fading: Fading,
        frame: Frame,
        sending: torch.Tensor,
        transmission: Transmission,
        bits: int,
    ) -> Packets:
        """The fate of so many bits from each client that is ``sending``."""
        taps = fading.taps
        gain = sum(
            frame.in_use(frequency_response(own, taps.first_lag, frame.size)).abs().square()
            for own in taps.gains.unbind(1)
        )
        snr = torch.as_tensor(gain)[sending] * self._usable_snr(transmission.key, fading.grid)
        snr = snr * self.concentration(len(snr))
        if not (self._is_coded and len(snr)):
            return AtCapacity(snr, bits, self.rate)
        clients = compress(transmission.clients, sending.tolist())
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
        return boost * size * self.bits / rate / grid.occupied

    def uplink_assumptions(self, snr_db: float) -> str:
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
        return self.rate is not None or self._is_coded or self._threshold > 0

    def expected_mse(self, updates: np.ndarray) -> float | None:
        outage = self._outage(len(updates)) if self.drops_values else 0.0
        return None if outage is None else theory.digital_mse(updates, self.bits, outage)

    def _outage(self, clients: int) -> float | None:
        """The chance that a packet does not arrive, where a closed form is known."""
        grid, channel = self.grid(population=clients), self.channel
        if self._is_coded or self.budget_in_force.is_set or not channel.flat or channel.path_loss:
            return None
        moments = channel.moments(Key(0), grid)
        if self.rate is None and math.isclose(moments.mean**2, moments.power):
            return float(self._threshold > 1)
        if self.rate is None and grid.antennas == 1 and (law := channel.distribution()):
            return float(law.cdf(math.sqrt(self._threshold * moments.power)))
        if not moments.is_rayleigh or (self.rate and self._threshold and self.access == "fdma"):
            return None
        snr = self._usable_snr(Key(0), grid) * self.concentration(clients)
        least = math.log2(1 + snr * grid.antennas * self._threshold)
        return theory.rayleigh_outage(max(self.rate or 0, least), snr, grid.antennas)

    @property
    def _threshold(self) -> float:
        usual = _USUAL_THRESHOLD if self.rate is None else 0.0
        return usual if self.threshold is None else self.threshold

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
        self._frame, self._sending = link.frame(self._fading), link.sending(self._fading)
        self._packets = link.packets(
            self._fading, self._frame, self._sending, transmission, self._bits(0)
        )
        fates = iter(self._packets.arrives)
        self._arrives = [sends and next(fates) for sends in self._sending.tolist()]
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
        each, senders = torch.zeros(clients, dtype=torch.float64), int(self._sending.sum())
        each[self._sending] = self._packets.uses(self._bits(side_values)).double()
        uses = int(each.sum() if link.access == "tdma" else senders * each.max())
        frame = self._frame
        block = frame.duration(frame.period) / frame.period
        energy = each * link.concentration(senders) * block / frame.bins
        pilots = costs.pilots(self.transmission, self._fading.length, "each")
        snr_db = link.population_snr_db(self.transmission.key, self._fading.grid)
        assert snr_db is not None
        return Arrival(
            self._sum.value / self.divisor,
            snr_db,
            costs.Charge(uses, uses * block / frame.symbols, energy) + pilots,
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
