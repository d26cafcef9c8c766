"""The conventional uplink: each client quantises its upload and sends it alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from otaflsim.channels.superposition import frequency_response
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey
from otaflsim.core.transfer import to_device_of
from otaflsim.links import fading
from otaflsim.links.base import Decibels, Link
from otaflsim.links.reception import Reception
from otaflsim.links.uplink import SIDE_BITS, RunningSum, Slot, Uplink
from otaflsim.theory import digital as theory

_BINS = 1024
_RANGE_VALUES = 2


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
    """Bits per channel use; a client whose channel cannot bear it is in outage. By default,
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

    def _uplink(self, slot: Slot) -> Uplink:
        return _DigitalUplink(self, slot)

    def _predicted_mse(self, updates: np.ndarray) -> float | None:
        if self.rate is None:
            return theory.digital_mse(updates, self.bits)
        if not fading.is_flat_rayleigh(self.channel, self.grid(population=len(updates))):
            return None
        outage = theory.rayleigh_outage(self.rate, self._usable_snr)
        return theory.digital_mse(updates, self.bits, outage)


class _DigitalUplink(Uplink):
    def __init__(self, link: Digital, slot: Slot) -> None:
        super().__init__(slot)
        self._link = link
        self._fading = fading.draw(link.channel, link.grid(slot.round, slot.population), slot)
        taps = self._fading.taps
        gain = frequency_response(taps.gains[:, 0], taps.first_lag, _BINS).abs().square()
        capacity = torch.log1p(link._usable_snr * gain).mean(-1) / math.log(2)
        self._rates = capacity if link.rate is None else torch.full_like(capacity, link.rate)
        self._arrives = ((capacity >= self._rates) & (capacity > 0)).tolist()
        self._arrived = set(compress(slot.clients, self._arrives))
        self._sum = RunningSum()

    def weights(self, clients: Sequence[int]) -> list[float]:
        return [(client in self._arrived) / max(len(self._arrived), 1) for client in clients]

    def _send(self, rows: list[int], upload: torch.Tensor) -> None:
        for row, values in zip(rows, upload.detach(), strict=True):
            key = self.slot.stream_key("rounding", self.slot.clients[row])
            decoded = _quantise(values, self._link.bits, key) * self._arrives[row]
            self._keep([row], decoded[None])
            self._sum.add(decoded)

    def _receive(self, side_values: int) -> Reception:
        link, clients, arrived = self._link, len(self.slot.clients), len(self._arrived)
        bits = self.slot.d * link.bits + (_RANGE_VALUES + side_values) * SIDE_BITS
        each = torch.where(self._rates > 0, bits / self._rates, 0).ceil()
        uses = int(each.sum() if link.access == "tdma" else clients * each.max())
        pilots = link._sounded(self.slot, clients) * self._fading.taps.gains.shape[-1]
        return self._judge(
            self._sum.value / max(arrived, 1),
            snr_db=link.snr_db,
            channel_uses=uses,
            airtime_seconds=(uses + pilots) / link.bandwidth_hz,
            energy=(float(each.sum()) + pilots) / link.bandwidth_hz,
            extras={"outage": 1 - arrived / clients, **self._fading.extras},
        )


def _quantise(values: torch.Tensor, bits: int, key: Key) -> torch.Tensor:
    """Round to one of 2^bits levels, up or down with the odds that leave no bias."""
    low, high = torch.aminmax(values)
    step = (high - low) / (2**bits - 1)
    position = (values - low) / torch.where(step > 0, step, 1)
    level = position.floor()
    chance = to_device_of(values, key.numpy().random(len(values), dtype=np.float32))
    return low + step * (level + (chance < position - level))
