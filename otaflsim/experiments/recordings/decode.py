"""From a recording of an exported round to the server's estimate."""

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
    """[d]."""
    nmse: float
    simulated_nmse: float
    """Of the exported round itself."""
    start: float
    """Of the preamble, in samples of the recording."""
    offset_hz: float
    """Of the carrier of the clients' sum, above the receiver's."""
    clock_ppm: float
    """Of their sample clock, above the receiver's."""
    approximate: str
    """Why the receiver may differ from the exported round's; empty if it is the same."""


def decode(folder: Path, path: Path, rate: float | None = None) -> Decoded:
    """Find the round exported to ``folder`` in the recording at ``path``, and receive it.

    ``rate`` is the sample rate in Hz of a recording that does not state it.
    """
    record = Record.read(folder)
    receiver, approximate = _receiver(record)
    heard = Baseband.read(path, rate, receiver)
    payload, timing = heard.search(lambda samples: acquire(samples, receiver.template, heard.step))
    estimate = receiver.decode(payload, record.updates.dtype)
    mean = record.updates.double().mean(0)
    nmse = float((estimate - mean).square().sum() / mean.square().sum())
    offsets = heard.offsets(timing)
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
