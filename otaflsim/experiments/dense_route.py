"""A run's use of the dense route, alone or in lockstep with other points of a sweep."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from otaflsim.data import Federation
from otaflsim.experiments.chunks import Chunks
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Task
from otaflsim.learning.dense.gradients import Uploads
from otaflsim.learning.dense.work import DenseWork, Run
from otaflsim.links import DataAttack, Link

T = TypeVar("T")


def dense_work(algorithm: Algorithm, link: Link, task: Task, data: Federation) -> DenseWork | None:
    """Return the dense route's work, if all clients start from the same weights and clean data."""
    if link.downlink.snr_db is not None or isinstance(link.attack, DataAttack):
        return None
    return DenseWork.of(algorithm, task, data)


@dataclass
class Company:
    """Runs that are at the same round. The first to need a result computes it for all of them."""

    runs: dict["DenseRoute", Run]
    results: dict[Hashable, list[tuple[Sequence[int], list[Any]]]] = field(default_factory=dict)


class DenseRoute:
    """Computes a run's uploads and predictions, a chunk of clients at a time."""

    def __init__(self, work: DenseWork, in_rounds: Chunks, in_tests: Chunks) -> None:
        self.work, self._in_rounds, self._in_tests = work, in_rounds, in_tests
        self._alpha = work.algorithm.alpha
        self._company: Company | None = None

    @staticmethod
    def unite(members: Sequence[tuple["DenseRoute", torch.Tensor]]) -> None:
        """Let these runs, each with its present weights, share the work of their next round."""
        work = members[0][0].work
        company = Company({route: Run(weights, route._alpha) for route, weights in members})
        for route in company.runs:
            route.work, route._company = work, company if len(members) > 1 else None

    def uploads(
        self, weights: torch.Tensor, round: int, clients: Sequence[int]
    ) -> Iterable[tuple[Sequence[int], Uploads]]:
        """Return each chunk of ``clients`` with its uploads, for the server's ``weights`` [d]."""
        chunks = self.work.chunks_of_round(clients, self._in_rounds.size)
        compute = partial(self.work.uploads, round=round)
        return self._results((round, *clients), weights, compute, chunks)

    def predictions(
        self, weights: torch.Tensor
    ) -> Iterable[tuple[Sequence[int], dict[str, torch.Tensor]]]:
        """Return each chunk of all clients with its outputs, by metric."""
        chunks = self.work.chunks_of_tests(self._in_tests.size)
        return self._results("predictions", weights, self.work.predictions, chunks)

    def _results(
        self,
        name: Hashable,
        weights: torch.Tensor,
        compute: Callable[..., list[T]],
        chunks: Iterable[list[int]],
    ) -> Iterable[tuple[Sequence[int], T]]:
        def of(runs: list[Run]) -> Iterable[tuple[Sequence[int], list[T]]]:
            return self._in_rounds.workers.map(lambda c: (c, compute(runs, clients=c)), chunks)

        company = self._company
        if company and company.runs[self].weights is weights:
            place = list(company.runs).index(self)
            # A later run that asks for other clients computes alone, or each might for all.
            if name not in company.results and place == 0:
                company.results[name] = list(of(list(company.runs.values())))
            if name in company.results:
                return [(chunk, each[place]) for chunk, each in company.results[name]]
        return ((chunk, own) for chunk, [own] in of([Run(weights, self._alpha)]))
