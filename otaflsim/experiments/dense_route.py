"""Runs the dense route for one run, alone or in lockstep with other points of a sweep."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from otaflsim.data import Federation
from otaflsim.experiments.chunks import Chunks
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import State, Task
from otaflsim.learning.dense.gradients import Uploads
from otaflsim.learning.dense.work import Computed, DenseWork, Run
from otaflsim.links import DataAttack, Link, Reception
from otaflsim.links.together import kind_of, send_together
from otaflsim.links.transport import Slot
from otaflsim.protocols.collector import DenseUpload

T = TypeVar("T")
ByChunk = Iterable[tuple[Sequence[int], T]]


def dense_work(algorithm: Algorithm, link: Link, task: Task, data: Federation) -> DenseWork | None:
    """Return the dense route's work, or None if the run cannot use that route.

    The route needs all clients to start from the same weights, and their data not to be poisoned.
    """
    if not link.downlink.is_perfect or isinstance(link.attack, DataAttack):
        return None
    return DenseWork.of(algorithm, task, data)


@dataclass
class _Team:
    """A team holds runs that are at the same round. The first run computes the results of all."""

    runs: dict["DenseRoute", Run]
    results: dict[Hashable, dict["DenseRoute", Any]] = field(default_factory=dict)


class DenseRoute:
    """Computes a run's uploads and predictions, a chunk of clients at a time."""

    def __init__(self, work: DenseWork, link: Link, in_rounds: Chunks, in_tests: Chunks) -> None:
        self._work, self._link, self._alpha = work, link, work.algorithm.alpha
        self._in_rounds, self._in_tests = in_rounds, in_tests
        self._team: _Team | None = None
        self._seconds_owed, self._goes_alone = 0.0, False

    @staticmethod
    def unite(members: Sequence[tuple["DenseRoute", torch.Tensor]]) -> None:
        """Let these runs share the work of their next round.

        Each comes with its present weights.
        """
        team = _Team({route: Run(weights, route._alpha) for route, weights in members})
        for route in team.runs:
            route._work, route._team = members[0][0]._work, team if len(members) > 1 else None

    def uploads(
        self, weights: torch.Tensor, round: int, clients: Sequence[int]
    ) -> ByChunk[DenseUpload]:
        """Return each chunk of ``clients`` with its uploads, for the server's ``weights`` [d]."""
        work = self._work

        def of(runs: Sequence[Run]) -> ByChunk[Computed]:
            chunks = work.chunks_of_round(clients, self._in_rounds.size)
            return self._by_chunk(partial(work.uploads, runs, round), chunks)

        def of_team(runs: dict[DenseRoute, Run]) -> dict[DenseRoute, ByChunk[DenseUpload]]:
            started, computed = time.perf_counter(), list(of(list(runs.values())))
            slot = Slot(work.key, range(round, round + 1), tuple(clients), work.population, work.d)
            receptions = _receptions(list(runs), slot, computed)
            seconds = time.perf_counter() - started
            for route in runs:
                route._seconds_owed += seconds / len(runs) - seconds * (route is self)
            return {
                route: [
                    (c, DenseUpload(*each.of_run(i), receptions.get(i))) for c, each in computed
                ]
                for i, route in enumerate(runs)
            }

        if shared := self._shared((round, *clients), weights, of_team):
            return shared
        alone = of([Run(weights, self._alpha)])
        return ((chunk, DenseUpload(*each.of_run(0))) for chunk, each in alone)

    def predictions(self, weights: torch.Tensor) -> ByChunk[State]:
        """Return each chunk of all clients with its outputs, by metric."""

        def of(runs: Sequence[Run]) -> ByChunk[list[State]]:
            chunks = self._work.chunks_of_tests(self._in_tests.size)
            return self._by_chunk(partial(self._work.predictions, runs), chunks)

        def of_team(runs: dict[DenseRoute, Run]) -> dict[DenseRoute, ByChunk[State]]:
            computed = list(of(list(runs.values())))
            return {route: [(c, each[i]) for c, each in computed] for i, route in enumerate(runs)}

        if shared := self._shared("predictions", weights, of_team):
            return shared
        return ((chunk, own) for chunk, [own] in of([Run(weights, self._alpha)]))

    def take_time_adjustment(self) -> float:
        """Return and reset the seconds that make this run's time an even share of its team's."""
        owed, self._seconds_owed = self._seconds_owed, 0.0
        return owed

    @cached_property
    def _kind_of_link(self) -> str | None:
        return kind_of(self._link)

    def _by_chunk(self, work: Callable[[list[int]], T], chunks: Iterable[list[int]]) -> ByChunk[T]:
        return self._in_rounds.workers.map(lambda chunk: (chunk, work(chunk)), chunks)

    def _shared(
        self,
        name: Hashable,
        weights: torch.Tensor,
        of_team: Callable[[dict["DenseRoute", Run]], dict["DenseRoute", T]],
    ) -> T | None:
        """Return this run's part of the team's result, or None if it must compute alone."""
        team = self._team
        if team is None or self._goes_alone or team.runs[self].weights is not weights:
            return None
        # Only the first run computes for the team. Otherwise, each run whose scheduler picks other
        # clients would compute those clients for the whole team.
        if name not in team.results and self is next(iter(team.runs)):
            try:
                team.results[name] = of_team(team.runs)
            # After a failure, such as a lack of memory, each run goes on alone and meets only its
            # own errors.
            except Exception:
                for route in team.runs:
                    route._goes_alone = True
        return team.results.get(name, {}).pop(self, None)


def _receptions(
    routes: Sequence[DenseRoute], slot: Slot, computed: ByChunk[Computed]
) -> dict[int, Reception | None]:
    """Send the uploads of runs with the same kind of link together.

    Return their receptions, keyed by each run's index in ``routes``.
    """
    kinds: dict[str, list[int]] = {}
    for place, route in enumerate(routes):
        if kind := route._kind_of_link:
            kinds.setdefault(kind, []).append(place)
    receptions: dict[int, Reception | None] = {}
    for places in (places for places in kinds.values() if len(places) > 1):
        links = [routes[place]._link for place in places]
        chunks = ((chunk, Uploads(each.gradients, places)) for chunk, each in computed)
        receptions.update(zip(places, send_together(links, slot, chunks), strict=True))
    return receptions
