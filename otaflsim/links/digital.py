"""The conventional uplink: each client quantises its upload and sends it alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from otaflsim.channels.superposition import frequency_response
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey
from otaflsim.core.transfer import to_device_of
from otaflsim.links import costs
from otaflsim.links.fading import Fading, is_flat_rayleigh
from otaflsim.links.link import Link, unused_mu_h
from otaflsim.links.noise import Decibels
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission
from otaflsim.links.transport import Arrival, RunningSum, Transport
from otaflsim.theory import digital as theory

_BINS = 1024
_RANGE_VALUES = 2
_LONGEST_UPLOAD = 2**53
"""Channel uses: 19 years at the default bandwidth, and the most that a float counts exactly."""


class Digital(Link):
    """Quantised uploads on orthogonal resources, as a rate model with outage.

    A client sends at the same power per channel use as under the over-the-air schemes. The
    estimate is the mean of the uploads that arrive, or zero if none does.
    """

    separable: ClassVar[bool] = True

    snr_db: Decibels = 20.0
    """Mean received power over noise power per channel use."""
    bits: int = Field(8, ge=1, le=32)
    """Bits per entry, rounded stochastically between the client's least and greatest."""
    rate: float | None = Field(None, gt=0, le=100)
    """Bits per channel use; a client whose channel cannot support it is in outage. By default,
    each client sends as fast as its channel allows."""
    ber: float | None = Field(None, gt=0, lt=0.04)
    """The error rate that uncoded QAM is sized for, which costs SNR; the errors themselves are
    not simulated. By default, codes reach capacity."""
    access: Literal["tdma", "ofdma"] = "tdma"
    """The whole band, in turn; or equal shares of it, waiting for the slowest client."""

    @model_validator(mode="after")
    def _refuse_doppler(self) -> Self:
        if self.channel.varies:
            raise BadKey("channel", "a rate model has no Doppler within a round; drop the speed")
        return self

    @property
    def _usable_snr(self) -> float:
        return 10 ** (self.snr_db / 10) / (1 if self.ber is None else theory.snr_gap(self.ber))

    def make_transport(self, transmission: Transmission, state: LinkState) -> Transport:
        return _Packets(self, self._usable_snr, transmission)

    def payload_uses(self, size: int) -> float:
        return size * self.bits / (self.rate or math.log1p(self._usable_snr) / math.log(2))

    def unused_keys(self) -> Iterator[str]:
        yield from super().unused_keys()
        if self.channel.is_scaled:
            yield unused_mu_h(self.scheme)

    @property
    def drops_values(self) -> bool:
        return self.rate is not None

    def expected_mse(self, updates: np.ndarray) -> float | None:
        if self.rate is None:
            return theory.digital_mse(updates, self.bits)
        if not is_flat_rayleigh(self.channel, self.grid(population=len(updates))):
            return None
        outage = theory.rayleigh_outage(self.rate, self._usable_snr)
        return theory.digital_mse(updates, self.bits, outage)


class _Packets(Transport):
    """Each client's packet arrives whole, at up to log₂(1 + snr·|H|²) bits a use, or not at all."""

    def __init__(self, link: Digital, snr: float, transmission: Transmission) -> None:
        super().__init__(transmission)
        self._link, self._sum = link, RunningSum()
        grid = link.grid(transmission.round, transmission.population)
        self._fading = Fading(link.channel, transmission.key, transmission.clients, grid)
        taps = self._fading.taps
        gain = frequency_response(taps.gains[:, 0], taps.first_lag, _BINS).abs().square()
        capacity = torch.log1p(snr * gain).mean(-1) / math.log(2)
        # A client whose upload would never end is in outage, and stays silent.
        capacity = torch.where(capacity * _LONGEST_UPLOAD > self._bits(0), capacity, 0)
        self._rates = capacity if link.rate is None else torch.full_like(capacity, link.rate)
        self._arrives = ((capacity >= self._rates) & (capacity > 0)).tolist()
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
        clients = len(self._arrives)
        each = torch.where(self._rates > 0, self._bits(side_values) / self._rates, 0).ceil()
        uses = int(each.sum() if self._link.access == "tdma" else clients * each.max())
        pilots = costs.pilots(self.transmission, self._fading.length, "each")
        return Arrival(
            self._sum.value / self.divisor,
            self._link.snr_db,
            costs.Charge(uses, uses, each) + pilots,
            self._fading.gain,
            sent=torch.tensor(self._arrives, dtype=torch.float64),
            extras={"outage": 1 - self._arrived / clients, **self._fading.extras},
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
    chance = to_device_of(values, key.numpy().random(len(values), dtype=np.float32))
    return low + step * (level + (chance < position - level))
