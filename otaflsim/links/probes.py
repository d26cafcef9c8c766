"""Transports that repeat a transmission with one effect removed, or that measure it.

Every random draw is determined by its key, so a slot that is opened again has the same fading and
noise.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, cast

from otaflsim.core.lazy import torch
from otaflsim.links.batch import Rows, RunningSum, take
from otaflsim.links.mixers import SampleMixer
from otaflsim.links.over_the_air import OverTheAir
from otaflsim.links.radio.noise import NoiseLevel
from otaflsim.links.radio.radio import Radio
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Stage, Transport


@dataclass(frozen=True)
class _NoiselessPayload:
    """A noise level that applies to the pilots and the plan, but adds no noise to the payload."""

    level: Any

    def rms(self, scale: torch.Tensor, clients: int, channel_rms: float) -> torch.Tensor:
        return torch.zeros_like(scale)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.level, name)


def without_noise(radio: Radio) -> Radio:
    """Remove the payload's noise and impulses. The channel estimates and the plan stay the same."""
    hushed = cast(NoiseLevel, _NoiselessPayload(radio.noise.level))
    return replace(radio, noise=replace(radio.noise, level=hushed))


def without_neighbours(radio: Radio) -> Radio:
    return replace(radio, interferers=())


def without_receiver(radio: Radio) -> Radio:
    """Remove the server's front ends."""
    return replace(radio, hardware=replace(radio.hardware, receiver={}))


def without_transmitter(radio: Radio) -> Radio:
    """Remove the clients' front ends, clipping and carrier offsets."""
    impairments = radio.hardware.impairments.model_copy(update={"cfo": 0.0, "clip_db": None})
    return replace(radio, hardware=replace(radio.hardware, impairments=impairments, transmitter={}))


class ExactMeanOfDelivered(Stage):
    """A stage that returns the exact mean of the uploads that the inner transport delivers.

    It keeps the losses of whole uploads, and removes every other error.
    """

    def __init__(self, inner: Transport, slot: Slot, memory: Memory) -> None:
        super().__init__(slot, inner(slot, memory))
        self._sum = RunningSum()

    def add(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        self.inner.add(rows, values)
        arrived = values
        if self.delivered is not None:
            arrived = values * take(self.delivered, rows).to(values)[..., None]
        self._sum.add_rows(arrived)
        return arrived

    def close(self, side_values: int) -> BatchReception:
        mean = self._sum.value / self.divisor.to(self._sum.value)[:, None]
        return replace(self.inner.close(side_values), estimate=mean, noise=None)


@dataclass
class Readings:
    """The measurements of one round, each in a dict by the sender's id."""

    gain: dict[int, float] = field(default_factory=dict)
    """The sender's |H|², relative to the population's mean."""
    length: dict[int, float] = field(default_factory=dict)
    """The norm of the values that the sender hands to the physical layer."""
    power: dict[int, float] = field(default_factory=dict)
    """The mean power of the sender's radiated symbols, relative to the power budget."""
    arrived: dict[int, float] = field(default_factory=dict)
    """The projection ⟨y, u⟩/‖u‖, where u holds the values that the sender transmits, and y is what
    the server would decode from u alone."""


class Metered(Stage):
    """Records each sender's `Readings.gain` and `Readings.length`, in a batch of one round."""

    def __init__(self, readings: Readings, inner: Transport, slot: Slot, memory: Memory) -> None:
        super().__init__(slot, inner(slot, memory))
        self._readings = readings

    def add(self, rows: Rows, values: torch.Tensor) -> torch.Tensor | None:
        lengths = (float(row.double().norm()) for row in values[0])
        self._readings.length.update(zip(self.slot.ids(rows), lengths, strict=True))
        return self.inner.add(rows, values)

    def close(self, side_values: int) -> BatchReception:
        received = self.inner.close(side_values)
        self._readings.gain.update(zip(self.slot.senders, received.gain[0].tolist(), strict=True))
        return received


class MeteredAir(OverTheAir):
    """Records each sender's `Readings.power` and `Readings.arrived`, in a batch of one round."""

    def __init__(self, readings: Readings, *arguments: Any, on_samples: bool) -> None:
        super().__init__(*arguments, on_samples=on_samples)
        self._readings = readings

    def close(self, side_values: int) -> BatchReception:
        received, own = super().close(side_values), self._own
        budget = float(self._coder.scale(self._scaling_levels(self._levels.joined())))
        power = (own.radiated.joined()[0] / (budget or 1)).square() / own.uses
        self._readings.power.update(zip(self.slot.senders, power.tolist(), strict=True))
        return received

    def _radiate(
        self, rows: Rows, values: torch.Tensor, levels: torch.Tensor, scale: torch.Tensor
    ) -> None:
        super()._radiate(rows, values, levels, scale)
        for place, row in enumerate(rows if self._scheme.codes_linearly else ()):
            own = slice(place, place + 1)
            heard = self._decode_one_sender(
                range(row, row + 1), values[:, own], levels[:, own], scale
            )
            sent = values[0, place].double()
            along = heard[0].double().dot(sent) / sent.norm()
            self._readings.arrived[self.slot.senders[row]] = float(along)

    def _decode_one_sender(
        self, row: Rows, values: torch.Tensor, level: torch.Tensor, scale: torch.Tensor
    ) -> torch.Tensor:
        """Compute one sender's term [1, size] of the estimate, under the plan for all of them."""
        alone, frame = self._own.afresh(), self._frame
        alone.send(row, values, level, scale)
        mixer, antennas = alone.mixer, range(alone.combiner.values.shape[1])
        if isinstance(mixer, SampleMixer):
            bins = map(frame.demodulate, map(mixer.samples, antennas))
        else:
            bins = map(mixer.bins, antennas)
        return self._coder.receive(bins, frame, alone.combiner, None, level, self.slot.size)
