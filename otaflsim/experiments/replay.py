"""Trains a run again up to one of its rounds, and keeps a copy of what that round sent."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

import torch

from otaflsim.core.errors import Diverged, InputError, SimulationWarning
from otaflsim.core.settings import Table
from otaflsim.experiments import memory
from otaflsim.experiments.original import StoredRun
from otaflsim.experiments.replay_check import ReplayCheck, recorded_rows
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.trainer import Trainer
from otaflsim.links import Reception
from otaflsim.links.resending import SentRound, has_signals
from otaflsim.links.transport import MAIN_STREAM
from otaflsim.protocols.base import Step
from otaflsim.protocols.state import RunState
from otaflsim.protocols.tap import TappedParties


class NothingSent(InputError):
    """The run diverged in the round that was asked for, before the uploads were on the air."""


@dataclass(frozen=True)
class Replayed:
    """One replayed round of a run."""

    round: int
    """The number of the round, counted from 1."""
    module: torch.nn.Module
    """The initial model."""
    trainer: Trainer
    reception: Reception
    """The reception of the model update, as the server had it."""
    sent: SentRound | None
    """What the clients sent. It is None if no client was chosen."""
    other_streams: dict[str, Reception]
    divergence: str
    """The run's own message, if it diverged in this round or in the evaluation after it."""
    checked: str
    """A sentence that says which recorded metrics the replay was compared with."""
    spans: list[tuple[int, str, float, float]]
    """Each client's activities with their start and end times, as `TappedParties` records them."""
    cell: int
    """The edge server whose uplink is shown."""


class _Received(NamedTuple):
    reception: Reception
    sent: SentRound | None
    other_streams: dict[str, Reception]


def replay(original: StoredRun, round: int) -> Replayed:
    """Replay a run to the one-based ``round``, and capture its signals if the link has any."""
    replayed = replay_without_signals(original, round)
    if replayed.sent is None or not has_signals(replayed.sent.link):
        return replayed
    with as_in_training(replayed.trainer):
        signals = replayed.sent.again(capture=True).reception.signals
    return replace(replayed, reception=replace(replayed.reception, signals=signals))


def replay_without_signals(original: StoredRun, round: int) -> Replayed:
    """Train from round 0 with the clients' files in a temporary folder, and check the result."""
    manifest = original.manifest()
    _check_round(original, manifest, round)
    checkpoint = Folder(original.path).checkpoint(torch.device("cpu"))
    if checkpoint.changed_model is not None:
        raise InputError(
            f"callbacks: callbacks changed the model of {original.path} during the run, which a "
            "replay cannot repeat; choose a run without such callbacks"
        )
    with warnings.catch_warnings(action="ignore", category=SimulationWarning):
        experiment = original.experiment(manifest)
        trainer = experiment.trainer()
    parties, dtype = trainer.parties, getattr(torch, experiment.config.dtype)
    senders = parties.places_in(round - 1) or parties.population
    memory.require(memory.of_replay(parties.link, senders, parties.upload_size, dtype))
    check = ReplayCheck(original.path, recorded_rows(checkpoint.history), trainer.new_history())
    with as_in_training(trainer):
        state = _train(trainer, trainer.start, round - 1, check)
        tapped, step, divergence = _tapped_step(trainer, state)
        if bool(divergence) != (round > manifest["round"]):
            found = f"diverges ({divergence})" if divergence else "does not diverge"
            check.refuse(f"it {found} in round {round}")
        received = _received_in_round(original, tapped, round, divergence)
        if step:
            state = _advance(trainer, state, step, check)
            covering = min((row for row in check.rows if row >= round), default=round)
            _train(trainer, state, covering, check)
    checked = check.summary()
    checked += f" It diverges in round {round}, as the run did." if divergence else ""
    message = manifest["message"] if _diverged_in(manifest, round) else ""
    timeline = tapped.spans, tapped.taps[0].cell if tapped.taps else 0
    return Replayed(int(round), experiment.module, trainer, *received, message, checked, *timeline)


@contextmanager
def as_in_training(trainer: Trainer) -> Iterator[None]:
    """Set torch up as the run did, and silence the warnings that the run has already given."""
    with (
        trainer.workers.torch_configured(),
        warnings.catch_warnings(action="ignore", category=SimulationWarning),
    ):
        yield


def _check_round(original: StoredRun, manifest: Table, round: object) -> None:
    """Refuse a ``round`` that the run did not reach.

    A round in which the run diverged can be replayed, although the manifest does not count it.
    """
    done = manifest["round"]
    last = done + _diverged_in(manifest, done + 1)
    if not last:
        raise InputError(f"round: {original.path} has saved no round; let it train first")
    if isinstance(round, bool) or not isinstance(round, Integral) or not 1 <= int(round) <= last:
        end = {"diverged": "diverged in", "done": "ended with"}.get(manifest["status"], "saved")
        raise InputError(
            f"round: {original.path} {end} round {last}, and the first round is 1; "
            f"give a whole number from 1 to {last}, not {round!r}"
        )


def _diverged_in(manifest: Table, round: int) -> bool:
    return str(manifest["message"]).startswith(f"diverged in round {round}:")


def _train(trainer: Trainer, state: RunState, until: int, check: ReplayCheck) -> RunState:
    while state.round < until:
        try:
            step = trainer.step(state)
        except Diverged as error:
            check.refuse(f"it diverges ({error}) in round {state.round + 1}")
        state = _advance(trainer, state, step, check)
    return state


def _advance(trainer: Trainer, state: RunState, step: Step, check: ReplayCheck) -> RunState:
    check.add_round(step.metrics)
    trainer.discard_files(state, step.state, saved=trainer.start)
    return step.state


def _tapped_step(trainer: Trainer, state: RunState) -> tuple[TappedParties, Step | None, str]:
    """Run one round while recording its uplinks.

    Return the recording parties, and either the step or the reason why the round diverged.
    """
    plain = trainer.parties
    trainer.parties = tapped = TappedParties(**vars(plain))
    try:
        step, divergence = trainer.step(state), ""
    except Diverged as error:
        step, divergence = None, str(error)
    finally:
        trainer.parties = plain
    return tapped, step, divergence


def _received_in_round(
    original: StoredRun, tapped: TappedParties, round: int, divergence: str
) -> _Received:
    tap = tapped.taps[0] if tapped.taps else None
    if divergence and not (tap and tap.has_uploads):
        remedy = f"choose round {round - 1}, whose estimate made the model that failed"
        raise NothingSent(
            f"round: {original.path} diverged in round {round} before the uploads were sent, as "
            f"{divergence}; {remedy if round > 1 else 'try smaller local step sizes'}"
        )
    if tap is None or (reception := tap.reception()) is None:
        raise InputError(
            f"round: the clients sent no update in round {round} of {original.path}; "
            "choose another round"
        )
    others = {name: own for name, own in tap.receptions.items() if name != MAIN_STREAM}
    return _Received(reception, tap.sent() if tap.has_uploads else None, others)
