"""The clients' transmitters and the server's receiver in one round: offsets and front ends."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError
from otaflsim.core.family import is_built_in
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.frontends import Burst, FrontEnd
from otaflsim.frontends.base import Side
from otaflsim.frontends.clock import Delay
from otaflsim.frontends.limiter import Limiter
from otaflsim.frontends.oscillator import CarrierOffset
from otaflsim.frontends.phase_noise import PhaseNoise
from otaflsim.frontends.rapp import Rapp
from otaflsim.frontends.stage import Stage
from otaflsim.links.batch import Rows, stacked, take, unbatch
from otaflsim.links.radio.impairments import Impairments
from otaflsim.links.transport import Slot
from otaflsim.waveforms import Frame


@dataclass(frozen=True)
class Hardware:
    """The impairments and front ends of a radio. Front ends are stored by their config keys."""

    impairments: Impairments
    transmitter: Mapping[str, FrontEnd]
    receiver: Mapping[str, FrontEnd]

    @property
    def keys_that_need_samples(self) -> list[str]:
        """The keys of the effects that need samples, as they are not one gain on each bin."""
        own = [f"impairments.{key}" for key in self.impairments.keys_that_need_samples]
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

    @property
    def is_memoryless(self) -> bool:
        """Whether the transmitter's front ends only scale each sample, by its own magnitude."""
        return all(type(stage) is Rapp for stage in self.transmitter.values())

    def _front_ends(self) -> Iterator[tuple[str, FrontEnd]]:
        yield from ((f"transmitter.{key}", stage) for key, stage in self.transmitter.items())
        yield from ((f"receiver.{key}", stage) for key, stage in self.receiver.items())


@dataclass(frozen=True)
class Emission:
    """The description of one waveform from each client, which is a payload or a pilot.

    Times are in samples at a rate equal to the bandwidth.
    """

    frame: Frame
    draws: Draws
    amplitude: torch.Tensor
    """The rms [batch] of samples at the power budget."""
    start: int = 0
    """The time of its first sample, counted from the start of the payload."""
    cuts: Sequence[int] = ()
    """The times within it at which the channels are sounded again, and another burst begins."""
    filled: float = 1.0
    """The share of the blocks' symbols that are not padding."""


class Devices:
    """The `Hardware` of a slot's senders, with their random offsets drawn."""

    def __init__(self, hardware: Hardware, slot: Slot, bandwidth_hz: float, size: int) -> None:
        """Draw the offsets. ``size`` is a full block's `Frame.size`, which scales ``cfo``."""
        self.hardware, self._slot, self._bandwidth_hz = hardware, slot, bandwidth_hz
        draws = Draws(slot.key.child("offsets"), slot.rounds, slot.senders)
        delay, offset, phase = hardware.impairments.offsets(draws)
        self.rotation = None if phase is None else torch.exp(1j * phase)
        """The factor [batch, N] by which each client's phase error multiplies its signal."""
        self.delay = delay
        """Each client's timing offset [batch, N], in samples at a rate equal to the bandwidth."""
        self._cycles = None if offset is None else offset / size

    def turn(self, rows: Rows, samples: float) -> torch.Tensor:
        """Compute the phasor [batch, n] by which the carriers rotate in ``samples`` samples."""
        if self._cycles is None:
            return torch.ones(1, len(rows), dtype=torch.complex128)
        return torch.exp(2j * math.pi * samples * take(self._cycles, rows))

    def radiate(
        self, bins: torch.Tensor, rows: Rows, emission: Emission
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Transmit precoded ``bins`` [batch, n, blocks, K] through the clients' hardware.

        Return the samples, and the square root of each client's radiated energy.
        """
        frame, factor = emission.frame, emission.frame.bank.oversampling
        bins = bins.expand(len(self._slot.rounds), -1, -1, -1)
        impairments, radiated = self.hardware.impairments, root_energy(bins.flatten(2)).flatten()
        stages: list[Stage] = []
        if impairments.clip_db is not None:
            # The limiter measures all samples, whose mean power the padding has lowered.
            stages.append(Limiter(impairments.clip_db - 10 * math.log10(emission.filled)))
        if self.delay is not None:
            delay = take(self.delay, rows)
            shifts = (delay * factor).ceil()
            stages.append(Delay(shifts.long().flatten().tolist()))
            bins = bins * delay_response(delay - shifts / factor, frame).to(bins).unsqueeze(-2)
        if self._cycles is not None:
            cycles = take(self._cycles, rows).flatten() / factor
            stages.append(CarrierOffset(cycles, emission.start * factor))
        stages += self._front_end_stages("transmitter", emission, self._slot.ids(rows))

        samples = frame.modulate(bins).flatten(0, 1)
        for stage in sorted(stages, key=lambda stage: stage.order):
            entered = None if stage.keeps_energy else root_energy(samples)
            samples = stage(samples)
            if entered is not None:
                radiated = radiated * (root_energy(samples) / torch.where(entered > 0, entered, 1))
        return samples.unflatten(0, bins.shape[:2]), radiated.view(bins.shape[:2])

    def convert(
        self, samples: torch.Tensor, antennas: Sequence[int], emission: Emission
    ) -> torch.Tensor:
        """Pass the ``samples`` [batch, antennas, T] through the receiver's front ends."""
        for stage in sorted(
            self._front_end_stages("receiver", emission, antennas), key=lambda s: -s.order
        ):
            samples = stage(samples.flatten(0, 1)).view_as(samples)
        return samples

    def _front_end_stages(
        self, side: Side, emission: Emission, ids: Sequence[int]
    ) -> list[_FrontEndStage]:
        table = self.hardware.transmitter if side == "transmitter" else self.hardware.receiver
        rate, seed = self._bandwidth_hz * emission.frame.bank.oversampling, self._slot.key
        return [
            _FrontEndStage(stage, side, key, emission, rate, seed, ids)
            for key, stage in table.items()
        ]


@dataclass(frozen=True)
class _FrontEndStage(Stage):
    """A front end, called on each burst of an emission, for each round of the batch."""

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

    def __call__(self, samples: torch.Tensor) -> torch.Tensor:
        emission, ids, outputs = self.emission, self.ids, []
        devices = [self.seed.child("device", self.side, self.label, id) for id in ids]
        cuts = [cut * emission.frame.bank.oversampling for cut in emission.cuts]
        rounds = emission.draws.rounds
        amplitudes = unbatch(emission.amplitude, len(rounds))
        for round, own, amplitude in zip(rounds, samples.split(len(ids)), amplitudes, strict=True):
            bursts = []
            for index, part in enumerate(own.tensor_split(cuts, -1)):
                key = emission.draws.key.child(round, self.side, self.label, index)
                burst = Burst(self.sample_rate, amplitude, self.side, key, devices)
                bursts.append(self._output(part, burst, [key.child(id) for id in ids]))
            outputs.append(bursts[0] if len(bursts) == 1 else torch.cat(bursts, -1))
        return stacked(outputs).flatten(0, 1)

    def _output(self, samples: torch.Tensor, burst: Burst, keys: list[Key]) -> torch.Tensor:
        if is_built_in(self.front_end):
            return self.front_end(samples, burst, keys)
        # A plug-in may work in place.
        output, key = self.front_end(samples.clone(), burst, keys), f"link.{self.side}.{self.label}"
        if not (torch.is_tensor(output) and output.is_complex() and output.shape == samples.shape):
            found = type(output).__name__
            found = f"{output.dtype} {list(output.shape)}" if torch.is_tensor(output) else found
            wanted = f"a complex tensor {list(samples.shape)}"
            raise InputError(f"{key}: must return {wanted}, and gave {found}; correct its __call__")
        if output.is_cpu and not output.sum().isfinite() and samples.sum().isfinite():
            raise InputError(
                f"{key}: gave NaN or infinity for finite samples; its __call__ must return finite "
                "ones, and if it reads burst.amplitude, reads_amplitude must stay true"
            )
        return output.to(samples)


def budget_amplitude(scale: torch.Tensor, frame: Frame) -> torch.Tensor:
    """Return the rms of samples whose bins in use have the rms ``scale``.

    It is never zero, so that it can be divided by.
    """
    share = frame.bins / (frame.size * frame.bank.oversampling)
    return torch.where(scale == 0, 1, scale) * math.sqrt(share)


def delay_response(delay: torch.Tensor, frame: Frame) -> torch.Tensor:
    """Compute the frequency response [..., K] of delays [...], which are in samples."""
    return torch.exp(-2j * math.pi * delay[..., None] * frame.frequencies())


def root_energy(signals: torch.Tensor) -> torch.Tensor:
    """Compute the norm of ``signals`` [..., T], in double precision."""
    return norms(signals.detach()).double()
