"""Decodes the server's estimate from a recording of an exported round."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from otaflsim.experiments.recordings.baseband import Baseband
from otaflsim.experiments.recordings.framed import FramedRound
from otaflsim.experiments.recordings.receiver import Receiver
from otaflsim.experiments.recordings.record import TAPS, Record
from otaflsim.experiments.store.migrate import exports
from otaflsim.waveforms.acquisition import acquire


@dataclass(frozen=True)
class Decoded:
    estimate: np.ndarray
    """The estimated mean update [d]."""
    nmse: float
    simulated_nmse: float
    """The NMSE that the exported round had in simulation."""
    start: float
    """The start of the preamble, in samples of the recording."""
    offset_hz: float
    """The carrier frequency of the clients' sum minus the receiver's, in Hz."""
    clock_ppm: float
    """How much faster the clients' sample clock runs than the receiver's, in ppm."""
    approximate: str
    """Why the receiver may differ from the exported round's. It is empty if they are the same."""


def decode(folder: Path, path: Path, rate: float | None = None) -> Decoded:
    """Find the round exported to ``folder`` in the recording at ``path``, and decode it.

    ``rate`` is the sample rate in Hz of a recording that does not state it.
    """
    record = Record.read(folder)
    receiver, approximate = _receiver(record)
    baseband = Baseband.read(path, rate, receiver)
    payload, timing = baseband.search(
        receiver.template, lambda samples: acquire(samples, receiver.template, baseband.step)
    )
    estimate = receiver.decode(payload, record.updates.dtype)
    mean = record.updates.double().mean(0)
    nmse = float((estimate - mean).square().sum() / mean.square().sum())
    offsets = baseband.offsets(timing)
    return Decoded(estimate.numpy(), nmse, record.nmse, timing.start, *offsets, approximate)


def _receiver(record: Record) -> tuple[Receiver, str]:
    """Build the receiver, with the reasons why it may differ from the exported round's."""
    doubts: list[str] = []
    if record.format < exports.FIRST_WITH_A_PLAN:
        link, doubts = exports.replanned(record.link, record.folder / TAPS, record.first_lag)
        senders = [*record.clients], record.population
        receiver = FramedRound(link, record.seed, record.updates, *senders).receiver
    else:
        receiver = record.receiver()
    if record.format < exports.FIRST_WITH_NR_ORDER:
        receiver = replace(receiver, plan=exports.as_it_was_sent(receiver.plan))
    return receiver, ", and ".join(doubts)
