"""Sets up a config's protocol and its evaluation on a device."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from otaflsim.data import Federation
from otaflsim.experiments import participation
from otaflsim.experiments.chunks import Chunks
from otaflsim.experiments.config import Config
from otaflsim.experiments.dense_route import DenseRoute, dense_work
from otaflsim.experiments.evaluator import Evaluator
from otaflsim.experiments.hardware import Workers, choose_threads
from otaflsim.experiments.mutation import refusing_in_place_writes
from otaflsim.experiments.poisoning import poisoned
from otaflsim.experiments.store.history import History
from otaflsim.experiments.store.private import PrivateStore
from otaflsim.learning.cohort import State, Task
from otaflsim.learning.engine import Engine
from otaflsim.protocols.base import Step
from otaflsim.protocols.ledger import first_totals
from otaflsim.protocols.parties import Parties
from otaflsim.protocols.state import RunState


class Trainer:
    """Trains and evaluates. Call its methods inside ``with trainer.workers.torch_configured()``."""

    def __init__(
        self, config: Config, data: Federation, task: Task, server: State, private: Path | None
    ) -> None:
        """Set the run up from the server's initial state ``server``.

        ``private`` is the folder for the clients' private state.
        """
        algorithm, engine, x = config.algorithm, task.engine, data.train[0].x
        self.protocol = protocol = config.chosen_protocol
        link = config.effective_link
        link = link.for_residuals() if algorithm.uploads_residuals else link
        population, largest = len(data.train), max(map(len, data.train))
        places = participants(config, population)
        side_by_side = engine.concurrent and x.device.type == "cpu"
        self.workers = Workers(choose_threads(config.threads), side_by_side=side_by_side)
        chunks = partial(Chunks, self.workers, config.chunk_size, engine, x)
        self._chunks = in_rounds, in_tests, of_new = (
            chunks(min(largest, algorithm.samples_per_pass(task))),
            chunks(largest),
            chunks(max(map(len, data.new_train), default=1)),
        )
        self._private, self._link_private = PrivateStore(private), PrivateStore(private, "link-")
        train = poisoned(link, data.train, data.classes)
        self.parties = Parties(
            algorithm,
            link,
            task,
            local_task=task if train is data.train else replace(task, train=train),
            places=places,
            upload_size=algorithm.upload_size(task),
            private=self._private,
            link_private=self._link_private,
            in_chunks=in_rounds.map,
            devices=config.devices,
            has_clock=config.has_clock,
            steps_per_round=protocol.steps_per_round,
        )
        self.evaluator = Evaluator(
            algorithm, task, data, self._private, config.novel, in_tests, of_new
        )
        self._data = data
        self.dense: DenseRoute | None = None
        self._choose_route()
        batteries = config.devices.charged(population) if config.devices else {}
        may_miss = batteries or self.parties.has_real_downlink or not protocol.waits_for_all
        all_send = participation.takes_everyone(link, places, population) and not may_miss
        rounds_sent = () if all_send else (0,) * population
        self.start = RunState(server, rounds_sent=rounds_sent, batteries=batteries)
        """The state before the first round."""

    @property
    def task(self) -> Task:
        return self.parties.task

    def new_history(self) -> History:
        """Return the history before the first round, with the costs that this run measures."""
        history = History(headline=self.task.objective.headline)
        history.totals |= first_totals(self.parties)
        return history

    def step(self, state: RunState) -> Step:
        """Run the round that follows ``state``, in smaller chunks if memory runs out."""
        started, parties = time.perf_counter(), self.parties
        work = partial(self.protocol.step, parties, state)
        with refusing_in_place_writes(state.server):
            clients = parties.places_in(state.round) or parties.population
            after, metrics, snr_db = self._chunks[0].retrying(work, clients)
        if state.rounds_sent:
            senders = sum(after.rounds_sent) - sum(state.rounds_sent)
            metrics = metrics | {"participation": senders / parties.population}
        seconds = (
            time.perf_counter() - started + (self.dense.take_time_adjustment() if self.dense else 0)
        )
        return Step(after, metrics | {"train_seconds": seconds}, snr_db)

    def evaluate(self, state: RunState) -> dict[str, float]:
        """Return the scores of ``state``."""
        with refusing_in_place_writes(state.server):
            return self.evaluator.scores(replace(state, server=dict(state.server)))

    def adopt(self, engine: Engine) -> None:
        """Compute with ``engine`` from now on, since a callback has changed the run's model."""
        if not engine.concurrent:
            self.workers.take_turns()
        task, local = (replace(t, engine=engine) for t in (self.task, self.parties.local_task))
        self.parties = replace(self.parties, task=task, local_task=local)
        self.evaluator = replace(self.evaluator, task=task)
        self._choose_route()

    def _choose_route(self) -> None:
        parties, (in_rounds, in_tests, _) = self.parties, self._chunks
        work = dense_work(parties.algorithm, parties.link, parties.task, self._data)
        self.dense = DenseRoute(work, parties.link, in_rounds, in_tests) if work else None
        self.parties = replace(parties, dense=self.dense.uploads if self.dense else None)
        self.evaluator = replace(self.evaluator, dense=self.dense)
        for chunks in (in_rounds, in_tests):
            chunks.plan_for(parties.population if work else None)

    def shrunk_chunks(self) -> tuple[int, ...]:
        """Return the chunk sizes if a lack of memory has shrunk any, or else an empty tuple."""
        has_shrunk = any(chunks.size != chunks.planned for chunks in self._chunks)
        return tuple(chunks.size for chunks in self._chunks) if has_shrunk else ()

    def limit_chunks(self, sizes: Sequence[int]) -> None:
        """Restore the sizes from `shrunk_chunks`, so that a resumed run has the same rounding."""
        for chunks, size in zip(self._chunks, sizes, strict=False):
            chunks.limit_to(size)

    def discard_files(self, before: RunState, after: RunState, saved: RunState) -> None:
        """Delete the clients' files that a round has replaced, and that no checkpoint names."""
        self._private.discard(before.visits, after.visits, saved.visits)
        self._link_private.discard(before.link_visits, after.link_visits, saved.link_visits)

    def prune_files(self, saved: RunState) -> None:
        """Delete all the clients' files but those of the state that has just been ``saved``."""
        self._private.prune(saved.visits)
        self._link_private.prune(saved.link_visits)


def participants(config: Config, population: int) -> int:
    """Return the largest number of the ``population`` clients that take part in a round."""
    default = None if config.chosen_protocol.employs_everyone else config.algorithm.participants
    return participation.places(config.clients_per_round, population, default)
