"""The clients' transmitters and the server's receiver in one round: offsets and front ends."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.frontends import Burst, FrontEnd
from otaflsim.frontends.base import Side
from otaflsim.frontends.clock import Delay
from otaflsim.frontends.limiter import Limiter
from otaflsim.frontends.oscillator import CarrierOffset
from otaflsim.frontends.phase_noise import PhaseNoise
from otaflsim.frontends.stage import Stage
from otaflsim.links.impairments import Impairments
from otaflsim.links.transmission import Transmission
from otaflsim.waveforms import Frame


@dataclass(frozen=True)
class Hardware:
    """All that departs from an ideal radio. Front ends go by their keys in the config."""

    impairments: Impairments
    transmitter: Mapping[str, FrontEnd]
    receiver: Mapping[str, FrontEnd]

    @property
    def needing_samples(self) -> list[str]:
        """The keys of the effects that are no gain per bin."""
        own = [f"impairments.{key}" for key in self.impairments.needing_samples]
        return own + [key for key, _ in self._front_ends()]

    @property
    def oscillators(self) -> dict[str, float]:
        """The linewidth in Hz of each stage of phase noise, by its key."""
        stages = self._front_ends()
        return {key: each.linewidth_hz for key, each in stages if isinstance(each, PhaseNoise)}

    @property
    def needs_scale_first(self) -> bool:
        """Whether no client can send before the shared scale is known."""
        return any(stage.reads_amplitude for stage in self.transmitter.values())

    def _front_ends(self) -> Iterator[tuple[str, FrontEnd]]:
        yield from ((f"transmitter.{key}", stage) for key, stage in self.transmitter.items())
        yield from ((f"receiver.{key}", stage) for key, stage in self.receiver.items())


@dataclass(frozen=True)
class Emission:
    """One waveform from each client: a payload or a pilot. Times are samples at the bandwidth."""

    frame: Frame
    key: Key
    amplitude: torch.Tensor
    """The rms of samples at the power budget."""
    start: int = 0
    """From the start of the payload."""
    cuts: Sequence[int] = ()
    """Where, within it, the channels are sounded again and another burst begins."""
    filled: float = 1.0
    """The share of the blocks' symbols that are not padding."""


class Radios:
    """`Hardware` with one round's offsets drawn."""

    def __init__(
        self, hardware: Hardware, transmission: Transmission, bandwidth_hz: float, size: int
    ) -> None:
        """``size`` is a full block's `Frame.size`, whose bin spacing is the unit of ``cfo``."""
        self._hardware, self.transmission = hardware, transmission
        self._bandwidth_hz, impairments = bandwidth_hz, hardware.impairments
        key = transmission.key.child("impairments", transmission.round)
        delay, offset, phase = impairments.offsets(key, transmission.clients)
        self.rotation = torch.exp(1j * phase)
        """[N]: what each client's phase error multiplies its signal by."""
        self.delay = delay if impairments.timing else None
        """[N], in samples at the bandwidth."""
        self._cycles = offset / size if impairments.cfo else None

    def radiate(
        self, bins: torch.Tensor, rows: list[int], emission: Emission
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The samples [n, T] of precoded ``bins`` [n, blocks, K], and their root energy [n]."""
        frame, factor = emission.frame, emission.frame.bank.oversampling
        impairments, radiated = self._hardware.impairments, root_energy(bins)
        stages: list[Stage] = []
        if impairments.clip_db is not None:
            # The limiter measures all samples, whose mean power the padding has lowered.
            stages.append(Limiter(impairments.clip_db - 10 * math.log10(emission.filled)))
        if self.delay is not None:
            shifts = (self.delay * factor).ceil()
            stages.append(Delay(shifts.long().tolist()))
            fraction = delay_response((self.delay - shifts / factor)[rows], frame)
            bins = bins * fraction.to(bins)[:, None]
        if self._cycles is not None:
            stages.append(CarrierOffset(self._cycles / factor, emission.start * factor))
        stages += self._placed("transmitter", emission, self.transmission.clients)

        samples = frame.modulate(bins)
        for stage in sorted(stages, key=lambda stage: stage.order):
            entered = None if stage.keeps_energy else root_energy(samples)
            samples = stage(samples, rows)
            if entered is not None:
                radiated = radiated * (root_energy(samples) / torch.where(entered > 0, entered, 1))
        return samples, radiated

    def convert(
        self, samples: torch.Tensor, antennas: Sequence[int], emission: Emission
    ) -> torch.Tensor:
        """What the receiver's stages make of the ``samples`` [antennas, T] that reach it."""
        stages = self._placed("receiver", emission, antennas)
        for stage in sorted(stages, key=lambda stage: -stage.order):
            samples = stage(samples, list(range(len(antennas))))
        return samples

    def _placed(self, side: Side, emission: Emission, ids: Sequence[int]) -> list[_Placed]:
        table = self._hardware.transmitter if side == "transmitter" else self._hardware.receiver
        rate, seed = self._bandwidth_hz * emission.frame.bank.oversampling, self.transmission.key
        return [
            _Placed(stage, side, key, emission, rate, seed, ids) for key, stage in table.items()
        ]


@dataclass(frozen=True)
class _Placed(Stage):
    """A front end, called on each burst of an emission."""

    keeps_energy: ClassVar[bool] = False

    front_end: FrontEnd
    side: Side
    label: str
    emission: Emission
    sample_rate: float
    seed: Key
    ids: Sequence[int]

    @property
    def order(self) -> float:
        return self.front_end.order

    def __call__(self, samples: torch.Tensor, rows: list[int]) -> torch.Tensor:
        emission, ids, outputs = self.emission, [self.ids[row] for row in rows], []
        devices = [self.seed.child("device", self.side, self.label, id) for id in ids]
        cuts = [cut * emission.frame.bank.oversampling for cut in emission.cuts]
        for index, part in enumerate(samples.tensor_split(cuts, -1)):
            key = emission.key.child(self.side, self.label, index)
            burst = Burst(self.sample_rate, emission.amplitude, self.side, key, devices)
            outputs.append(self._output(part, burst, [key.child(id) for id in ids]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _output(self, samples: torch.Tensor, burst: Burst, keys: list[Key]) -> torch.Tensor:
        if type(self.front_end).__module__.startswith("otaflsim."):
            return self.front_end(samples, burst, keys)
        # A plug-in may work in place.
        output, key = self.front_end(samples.clone(), burst, keys), f"link.{self.side}.{self.label}"
        if not (torch.is_tensor(output) and output.is_complex() and output.shape == samples.shape):
            found = type(output).__name__
            found = f"{output.dtype} {list(output.shape)}" if torch.is_tensor(output) else found
            wanted = f"a complex tensor {list(samples.shape)}"
            raise InputError(f"{key}: must return {wanted}, and gave {found}; mend it")
        if output.is_cpu and not output.sum().isfinite() and samples.sum().isfinite():
            raise InputError(
                f"{key}: gave NaN or infinity for finite samples; mend it, and if it reads "
                "burst.amplitude, leave reads_amplitude true"
            )
        return output.to(samples)


def budget_amplitude(scale: torch.Tensor, frame: Frame) -> torch.Tensor:
    """The rms of samples whose bins in use have the rms ``scale``; never zero, to be divided by."""
    share = frame.bins / (frame.size * frame.bank.oversampling)
    return torch.where(scale == 0, 1, scale) * math.sqrt(share)


def delay_response(delay: torch.Tensor, frame: Frame) -> torch.Tensor:
    """What delays [n], in samples at the bandwidth, multiply the bins by: [n, K]."""
    return torch.exp(-2j * math.pi * delay[:, None] * frame.frequencies())


def root_energy(signals: torch.Tensor) -> torch.Tensor:
    """The norm of each row of ``signals`` [n, ...]."""
    return norms(signals.detach()).double()
