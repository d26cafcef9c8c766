"""Personalised scores. Test targets are read here alone, after the algorithm has predicted."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from otaflsim.core.declarations import still_holds
from otaflsim.core.errors import Diverged
from otaflsim.data.samples import Samples
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Cohort, Inferred, State
from otaflsim.learning.objectives import Objective, Ratio, merit

PERSONALISED = "accuracy"
"""The entry of `Algorithm.predict` that every algorithm has, whatever the objective."""
TEST_LOSS = "test_loss"
NEW = "_new"
SUMMARIES = ("_mean", "_pooled", "_worst_decile")
"""What the headline's name ends in, for each way to sum it up over clients."""


class Score(NamedTuple):
    """One client's result for one metric, ``total / divisor``."""

    metric: str
    total: float
    divisor: float


def score(
    algorithm: Algorithm,
    server: State,
    cohort: Cohort,
    tests: Sequence[Samples],
    checks: Sequence[Samples] = (),
) -> list[Score]:
    """The scores of a cohort's clients on their ``tests`` and on any validation ``checks``."""
    objective, inputs = cohort.task.objective, [test.x for test in tests]
    if checks:
        inputs = [torch.cat([x, check.x]) for x, check in zip(inputs, checks, strict=True)]
    headline = objective.headline
    ratios: list[tuple[str, Ratio]] = []
    others: list[tuple[str, Ratio]] = []
    may_rule_out = False
    for entry, outputs in algorithm.predict(server, cohort, inputs).items():
        joined = objective.predictions(torch.cat(list(outputs)), tests[0].y)
        _require_finite(joined.amax(1) if objective.has_classes else joined)
        if entry == PERSONALISED:
            may_rule_out = objective.has_classes and not isinstance(outputs, Inferred)
        rows = joined.split([len(output) for output in outputs])
        for row, (own, test) in enumerate(zip(rows, tests, strict=True)):
            tested, checked = own[: len(test)], own[len(test) :]
            if len(test):
                ratios.append((_column(entry, objective), objective.score(tested, test.y)))
            if entry == PERSONALISED and len(checked):
                ratios.append((f"{headline}_validation", objective.score(checked, checks[row].y)))
            if entry == PERSONALISED and len(test):
                others += _further(objective, tested, test.y, scores_of(algorithm, outputs))
    if objective.has_classes:
        for train, test in zip(cohort.train, tests, strict=True):
            hits = int((np.bincount(train.labels).argmax() == test.labels).sum())
            ratios.append(("accuracy_majority", (hits, len(test))))
    scores = _on_host(ratios + others)
    for place, (metric, total, _) in enumerate(scores):
        # A method such as a vote may give the true class no probability, and still be sound.
        is_sound = math.isfinite(total) or (may_rule_out and total == math.inf)
        if not is_sound and (place < len(ratios) or metric == TEST_LOSS):
            raise Diverged(f"{metric} is not finite")
    return scores


def scores_of(algorithm: Algorithm, outputs: Sequence[torch.Tensor]) -> str | None:
    """Whether the class scores ``outputs`` are ``logits`` or ``probabilities``, if it is known."""
    if isinstance(outputs, Inferred) and outputs.is_untouched:
        return "logits"
    return algorithm.scores_are if still_holds(type(algorithm), "scores_are", ["predict"]) else None


def best_class(scores: torch.Tensor) -> torch.Tensor:
    """The label [m] of the highest of ``scores`` [m, classes]."""
    best, label = scores.max(1)
    _require_finite(best)
    return label


def summarise(scores: Iterable[Score], headline: str) -> dict[str, float]:
    """Return each metric as the mean over clients, and the headline's `SUMMARIES`."""
    by_metric = _by_metric(scores)
    means = {name: _mean(own) for name, own in by_metric.items()}
    ranked = sorted(by_metric.get(headline, ()), key=lambda s: merit(headline, s.total / s.divisor))
    worst = ranked[: math.ceil(len(ranked) / 10)]
    summaries = _mean(ranked), _mean(ranked, pooled=True), _mean(worst)
    named = {headline + end: value for end, value in zip(SUMMARIES, summaries, strict=True)}
    return {headline: math.nan} | means | {k: v for k, v in named.items() if k not in means}


def summarise_new(scores: Iterable[Score]) -> dict[str, float]:
    """Return each metric as the mean over new clients."""
    return {name + NEW: _mean(own) for name, own in _by_metric(scores).items()}


def _column(entry: str, objective: Objective) -> str:
    if entry.startswith(PERSONALISED):
        return objective.headline + entry.removeprefix(PERSONALISED)
    return entry if objective.has_classes else f"{objective.headline}_{entry}"


def _further(
    objective: Objective, outputs: torch.Tensor, targets: torch.Tensor, kind: str | None
) -> list[tuple[str, Ratio]]:
    """One client's test loss, and the objective's own metrics."""
    if objective.has_classes and kind == "probabilities":
        outputs = outputs.log()
    ratios = dict(objective.metrics(outputs, targets))
    if objective.headline != TEST_LOSS and (kind or not objective.has_classes):
        ratios[TEST_LOSS] = Objective.score(objective, outputs, targets)
    return list(ratios.items())


def _on_host(ratios: list[tuple[str, Ratio]]) -> list[Score]:
    """In one transfer, as each would make a GPU wait."""
    numbers = [number for _, ratio in ratios for number in ratio]
    tensors = [n.double().reshape(()) for n in numbers if isinstance(n, torch.Tensor)]
    moved = iter(torch.stack(tensors).tolist() if tensors else ())
    plain = [next(moved) if isinstance(n, torch.Tensor) else float(n) for n in numbers]
    triples = zip(ratios, plain[::2], plain[1::2], strict=True)
    return [Score(name, total, count) for (name, _), total, count in triples]


def _by_metric(scores: Iterable[Score]) -> dict[str, list[Score]]:
    """A client with nothing to divide by has no score."""
    by_metric = defaultdict(list)
    for entry in scores:
        if entry.divisor:
            by_metric[entry.metric].append(entry)
    return by_metric


def _mean(scores: Sequence[Score], *, pooled: bool = False) -> float:
    values, weights = [s.total / s.divisor for s in scores], [s.divisor for s in scores]
    return fmean(values, weights if pooled else None) if values else math.nan


def _require_finite(values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise Diverged("a prediction is not finite")
