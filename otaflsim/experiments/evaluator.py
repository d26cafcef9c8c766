"""Evaluates a run's state. Every client is tested, and receives the model without error."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from otaflsim.data import Federation, Samples
from otaflsim.experiments.chunks import Chunks
from otaflsim.experiments.dense_route import DenseRoute
from otaflsim.experiments.participation import fairness
from otaflsim.learning import evaluation
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Cohort, Task
from otaflsim.learning.newcomers import ready_for_test, with_newcomers
from otaflsim.learning.novel import NovelTrials
from otaflsim.protocols.state import ClientStore, RunState

_NOVEL_BATCH = 500


@dataclass(frozen=True)
class Evaluator:
    algorithm: Algorithm
    task: Task
    data: Federation
    private: ClientStore
    novel: NovelTrials | None
    chunks: Chunks
    new_chunks: Chunks
    """The chunks of the clients that took no part in training."""
    dense: DenseRoute | None = None

    def scores(self, state: RunState) -> dict[str, float]:
        """Return the columns that an evaluation adds to the row of ``state``."""
        if self.novel:
            scores = self._of_novel_classes(state, self.novel)
        else:
            scores = self.chunks.retrying(partial(self._of_clients, state), len(self.data.train))
        if count := len(self.data.new_train):
            scores |= self.new_chunks.retrying(partial(self._of_new_clients, state), count)
        if state.rounds_sent:
            scores["fairness"] = fairness(torch.tensor(state.rounds_sent))
        return scores | self.algorithm.report(state.server)

    def cohort(self, state: RunState, clients: Sequence[int], round: int) -> Cohort:
        """Return the cohort of ``clients`` for testing, with the random keys of ``round``."""
        weights = self.algorithm.broadcast(state.server, self.task, clients)
        private, key = self.private.load(state.visits, clients), self.task.key.child("evaluation")
        return Cohort(self.task, clients, weights, state.server["buffers"], private, key, round)

    def _of_clients(self, state: RunState) -> dict[str, float]:
        data, objective = self.data, self.task.objective

        def held_out(chunk: Sequence[int]) -> tuple[list[Samples], list[Samples]]:
            checks = [data.validation[client] for client in chunk] if data.validation else []
            return [data.test[client] for client in chunk], checks

        def work(chunk: Sequence[int]) -> list[evaluation.Score]:
            cohort = self.cohort(state, chunk, state.round)
            return evaluation.score(self.algorithm, state.server, cohort, *held_out(chunk))

        if self.dense:
            scored: Iterable[list[evaluation.Score]] = (
                evaluation.judge(
                    objective, outputs, [data.train[c] for c in chunk], *held_out(chunk)
                )
                for chunk, outputs in self.dense.predictions(state.server["weights"])
            )
        else:
            scored = self.chunks.map(work, range(len(data.train)))
        scores = (score for chunk in scored for score in chunk)
        return evaluation.summarise(scores, objective.headline)

    def _of_new_clients(self, state: RunState) -> dict[str, float]:
        task, first = with_newcomers(self.task, self.data.new_train), len(self.data.train)

        def work(chunk: Sequence[int]) -> list[evaluation.Score]:
            cohort = ready_for_test(self.algorithm, state.server, task, chunk, state.round)
            tests = [self.data.new_test[client - first] for client in chunk]
            return evaluation.score(self.algorithm, state.server, cohort, tests)

        scored = self.new_chunks.map(work, range(first, len(task.train)))
        return evaluation.summarise_new(score for chunk in scored for score in chunk)

    def _of_novel_classes(self, state: RunState, trials: NovelTrials) -> dict[str, float]:
        assert self.data.novel_validation and self.data.novel_test
        key = self.task.key
        validation, test = (
            trials.accuracies(self._embedded(state, samples), key.child("novel", name), count)
            for name, samples, count in (
                ("validation", self.data.novel_validation, trials.validation_trials),
                ("test", self.data.novel_test, trials.test_trials),
            )
        )
        return {
            "accuracy": float(test.mean()),
            "accuracy_ci95": 1.96 * float(test.std()) / math.sqrt(len(test)),
            "accuracy_validation": float(validation.mean()),
        }

    def _embedded(self, state: RunState, samples: Samples) -> Samples:
        """Return the shared model's outputs for ``samples``, with their labels."""

        def work(x: torch.Tensor) -> torch.Tensor:
            cohort = self.cohort(state, [0], 0)
            return cohort.infer(cohort.weights, [x])[0]

        outputs = list(self.chunks.workers.map(work, samples.x.split(_NOVEL_BATCH)))
        return Samples(torch.cat(outputs), samples.y)
