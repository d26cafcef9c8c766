"""Personalised accuracy. Test labels are read here alone, after the algorithm has predicted."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from otaflsim.core.errors import Diverged
from otaflsim.data.federation import Federation, Samples
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Cohort, State


class Score(NamedTuple):
    """One client's result for one metric."""

    metric: str
    correct: int
    total: int


def score(algorithm: Algorithm, server: State, cohort: Cohort, data: Federation) -> list[Score]:
    """The scores of a cohort's clients on their own test and validation data."""
    tests = [data.test[client] for client in cohort.clients]
    checks = [data.validation[client] for client in cohort.clients] if data.validation else []
    inputs = [test.x for test in tests]
    if checks:
        inputs = [torch.cat([x, check.x]) for x, check in zip(inputs, checks, strict=True)]
    results = []
    for metric, outputs in algorithm.predict(server, cohort, inputs).items():
        ends = np.cumsum([len(output) for output in outputs])
        everyone = np.split(best_class(torch.cat(list(outputs))).cpu().numpy(), ends[:-1])
        for row, (guesses, test) in enumerate(zip(everyone, tests, strict=True)):
            results.append(_compare(metric, guesses[: len(test)], test))
            if checks and metric == "accuracy":
                results.append(_compare("accuracy_validation", guesses[len(test) :], checks[row]))
    for train, test in zip(cohort.train, tests, strict=True):
        results.append(_compare("accuracy_majority", np.bincount(train.labels).argmax(), test))
    return results


def best_class(scores: torch.Tensor) -> torch.Tensor:
    """The label [m] of the highest of ``scores`` [m, classes]."""
    best, label = scores.max(1)
    if not best.isfinite().all():
        raise Diverged("a prediction is not finite")
    return label


def accuracies(scores: Iterable[Score], *, pooled: bool) -> dict[str, float]:
    """Each metric over all samples together (``pooled``), or as the mean over clients."""
    by_metric = defaultdict(list)
    for entry in scores:
        if entry.total:
            by_metric[entry.metric].append(entry)
    return {
        metric: fmean(
            [entry.correct / entry.total for entry in entries],
            [entry.total for entry in entries] if pooled else None,
        )
        for metric, entries in by_metric.items()
    }


def _compare(metric: str, guesses: np.ndarray | np.integer, truth: Samples) -> Score:
    return Score(metric, int((guesses == truth.labels).sum()), len(truth))
