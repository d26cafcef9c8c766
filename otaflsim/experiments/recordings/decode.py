"""From a recording of an exported round to the server's estimate."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.formats import EXPORT_FORMAT
from otaflsim.experiments.recordings.framed import FramedRound
from otaflsim.experiments.recordings.receiver import Receiver
from otaflsim.experiments.recordings.record import TAPS, Record
from otaflsim.experiments.store.migrate import exports
from otaflsim.waveforms import sigmf_files
from otaflsim.waveforms.acquisition import Acquired, NoFrame, Template, acquire


@dataclass(frozen=True)
class Decoded:
    estimate: np.ndarray
    """[d]."""
    nmse: float
    simulated_nmse: float
    """Of the exported round itself."""
    start: float
    """Of the preamble, in samples."""
    offset_hz: float
    approximate: str
    """Why the receiver may differ from the exported round's; empty if it is the same."""


def decode(folder: Path, path: Path) -> Decoded:
    """Find the round exported to ``folder`` in the recording at ``path``, and receive it."""
    recording = sigmf_files.read(path)
    record = Record.read(folder)
    receiver, approximate = _receiver(record)
    rate, template = receiver.sample_rate, receiver.template
    try:
        if recording.sample_rate and not math.isclose(recording.sample_rate, rate, rel_tol=1e-6):
            raise InputError(
                f"its sample rate is {recording.sample_rate:.10g} Hz, and the export's is "
                f"{rate:.10g} Hz; resample it"
            )
        found = _found(recording.samples, template)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    estimate = receiver.decode(found.payload, record.updates.dtype)
    mean = record.updates.double().mean(0)
    nmse = float((estimate - mean).square().sum() / mean.square().sum())
    offset_hz = found.cycles_per_sample * rate
    return Decoded(estimate.numpy(), nmse, record.nmse, found.start, offset_hz, approximate)


def _receiver(record: Record) -> tuple[Receiver, str]:
    """With the reasons why it may differ from the exported round's."""
    if record.format == EXPORT_FORMAT:
        return record.receiver(), ""
    link, doubts = exports.replanned(record.link, record.folder / TAPS, record.first_lag)
    framed = FramedRound(link, record.seed, record.updates, [*record.clients], record.population)
    return framed.receiver, ", and ".join(doubts)


def _found(samples: np.ndarray, template: Template) -> Acquired:
    if not np.iscomplexobj(samples):
        raise InputError("holds real samples; record complex baseband, such as ci16_le or cf32_le")
    if not np.isfinite(samples).all():
        raise InputError("holds NaN or infinity; check that core:datatype is that of the samples")
    # Direct conversion adds a constant.
    samples = samples - samples.mean(axis=1, keepdims=True, dtype=complex).astype(samples.dtype)
    try:
        return _acquire(samples, template)
    except NoFrame:
        _acquire(samples.conj(), template)
    raise InputError("its spectrum is mirrored; swap I and Q, or negate Q")


def _acquire(samples: np.ndarray, template: Template) -> Acquired:
    """For a server with one antenna, the first channel that holds a frame is taken."""
    if (antennas := len(template.preamble)) > 1:
        if len(samples) != antennas:
            raise InputError(
                f"needs a channel for each of {antennas} antennas, and has {len(samples)}"
            )
        return acquire(samples, template)
    for channel in samples[:-1]:
        with suppress(NoFrame):
            return acquire(channel[None], template)
    return acquire(samples[-1:], template)
