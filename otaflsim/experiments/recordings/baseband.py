"""Reads and checks a user's recording, and prepares it for the receiver of an exported round."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.experiments.recordings.receiver import Receiver
from otaflsim.waveforms import sigmf_files
from otaflsim.waveforms.acquisition import NoFrame
from otaflsim.waveforms.iq_order import refuse_a_wrong_order
from otaflsim.waveforms.synchronisation import Template
from otaflsim.waveforms.timing import Timing

Found = TypeVar("Found")
_MOST_OVERSAMPLED = 256  # times the bandwidth


@dataclass(frozen=True)
class Baseband:
    path: Path
    samples: np.ndarray
    """The complex samples [channels, T], with each channel's mean removed."""
    rate: float
    """The stated sample rate in Hz."""
    step: float
    """The ratio of that sample rate to the export's."""
    antennas: int
    """The number of antennas at the server."""

    @classmethod
    def read(cls, path: Path, rate: float | None, receiver: Receiver) -> Self:
        """Read the recording at ``path``. If no sample rate is stated, assume the export's."""
        recording = sigmf_files.read(path, rate)
        samples, rate = recording.samples, recording.sample_rate or receiver.sample_rate
        frame, bandwidth = receiver.plan.frame, receiver.link.bandwidth_hz
        antennas = len(receiver.template.preamble)
        lowest, highest = bandwidth * frame.bins / frame.size, bandwidth * _MOST_OVERSAMPLED
        if not lowest * (1 - 1e-6) <= rate <= highest:
            problem = (
                f"its sample rate is {rate:.10g} Hz, and this export's signal needs {lowest:.10g} "
                f"to {highest:.10g} Hz; give the rate in Hz, or record at another one"
            )
        elif not np.iscomplexobj(samples):
            problem = (
                "the recording holds real samples; record complex baseband, such as ci16_le "
                "or cf32_le"
            )
        elif not np.isfinite(samples).all():
            problem = (
                "the recording holds NaN or infinity; check its core:datatype (a raw file "
                "must be cf32_le)"
            )
        elif antennas not in (1, len(samples)):
            problem = (
                f"the recording needs a channel for each of {antennas} antennas, and has "
                f"{len(samples)}; record all of the server's antennas"
            )
        else:
            # A direct-conversion receiver adds a DC offset, which would hide a weak frame.
            mean = samples.mean(axis=1, keepdims=True, dtype=complex).astype(samples.dtype)
            return cls(path, samples - mean, rate, rate / receiver.sample_rate, antennas)
        raise InputError(f"{path}: {problem}")

    def search(self, template: Template, find: Callable[[np.ndarray], Found]) -> Found:
        """Call ``find`` on the server's samples [antennas, T], and name the file in any error.

        The order of I and Q is checked first, on the preamble of ``template``.
        """
        try:
            refuse_a_wrong_order(self.samples, template, self.step, self.antennas)
            return self._on_any_channel(find)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def offsets(self, timing: Timing) -> tuple[float, float]:
        """Return the sender's carrier offset in Hz and clock offset in ppm from the receiver's."""
        return timing.cycles_per_sample * self.rate, (self.step / timing.step - 1) * 1e6

    def _on_any_channel(self, find: Callable[[np.ndarray], Found]) -> Found:
        """Call ``find`` on the samples.

        With one server antenna, try each channel until one works.
        """
        *others, last = np.split(self.samples, len(self.samples) // self.antennas)
        for channels in others:
            with suppress(NoFrame):
                return find(channels)
        return find(last)
