"""Advances several runs round by round together, so that they can share the clients' work."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from otaflsim.experiments.dense_route import DenseRoute
from otaflsim.experiments.trainer import Trainer
from otaflsim.protocols.state import RunState


class Turn(NamedTuple):
    """A run that is paused between rounds. It next evaluates ``state`` if due, and trains on."""

    trainer: Trainer
    state: RunState


Turns = Generator[Turn, None, Any]


def in_lockstep(runs: Sequence[Turns]) -> None:
    """Drive ``runs`` to their ends, one round at a time.

    There is either one run, or all have the same `Kinship`. Runs that resume from an earlier round
    catch up first. Ctrl-C closes each run, which saves it.
    """
    with ExitStack() as stack:
        started = ((run, next(stack.enter_context(closing(run)), None)) for run in runs)
        waiting = {run: turn for run, turn in started if turn}
        if waiting:
            stack.enter_context(next(iter(waiting.values())).trainer.workers.torch_configured())
        while waiting:
            round = min(turn.state.round for turn in waiting.values())
            due = {run: turn for run, turn in waiting.items() if turn.state.round == round}
            dense = [(t.dense, state.server["weights"]) for t, state in due.values() if t.dense]
            if dense:
                DenseRoute.unite(dense)
            for run in due:
                if turn := next(run, None):
                    waiting[run] = turn
                else:
                    del waiting[run]
