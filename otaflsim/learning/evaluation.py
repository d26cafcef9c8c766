"""Computes the personalised scores.

Only this module reads test targets, and it does so after the algorithm has predicted.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from otaflsim.core.declarations import still_holds
from otaflsim.core.errors import Diverged
from otaflsim.core.family import is_built_in
from otaflsim.data.samples import Samples
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Cohort, Inferred, State
from otaflsim.learning.objectives import Classification, Objective, Ratio, Regression, merit

PERSONALISED = "accuracy"
"""The entry of `Algorithm.predict` that every algorithm has, whatever the objective."""
TEST_LOSS = "test_loss"
NEW = "_new"
SUMMARIES = ("_mean", "_pooled", "_worst_decile")
"""The suffixes of the main score's columns, one for each way to summarise it over clients."""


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
    """Score a cohort's clients on their ``tests``, and on any validation sets ``checks``."""
    inputs = [test.x for test in tests]
    if checks:
        inputs = [torch.cat([x, check.x]) for x, check in zip(inputs, checks, strict=True)]
    predicted = algorithm.predict(server, cohort, inputs)
    own = predicted.get(PERSONALISED, ())
    return judge(
        cohort.task.objective,
        {entry: torch.cat(list(outputs)) for entry, outputs in predicted.items()},
        *(cohort.train, tests, checks),
        kind=scores_of(algorithm, own),
        may_rule_out=not isinstance(own, Inferred),
    )


def judge(
    objective: Objective,
    predicted: Mapping[str, torch.Tensor],
    train: Sequence[Samples],
    tests: Sequence[Samples],
    checks: Sequence[Samples],
    kind: str | None = "logits",
    may_rule_out: bool = False,
) -> list[Score]:
    """Score the ``predicted`` outputs, which hold each client's test and then validation samples.

    ``checks`` are the validation sets. ``kind`` is the result of `scores_of` for the personalised
    outputs. Set ``may_rule_out`` if the outputs are not a network's own, and so may give a class
    zero probability.
    """
    headline, may_rule_out = objective.headline, may_rule_out and objective.has_classes
    parts = [part for pair in zip(tests, checks, strict=True) for part in pair] if checks else tests
    tested = range(0, len(parts), 2 if checks else 1)
    by_part = _ByPart(objective, parts)
    ratios: list[tuple[str, Ratio]] = []
    others: list[tuple[str, Ratio]] = []
    for entry, outputs in predicted.items():
        outputs = objective.predictions(outputs, tests[0].y)
        _require_finite(outputs.amax(1) if objective.has_classes else outputs)
        ratios += [(_column(entry, objective), r) for r in by_part.scores(outputs, tested)]
        if entry != PERSONALISED:
            continue
        checked = by_part.scores(outputs, range(1, len(parts), 2)) if checks else []
        ratios += [(f"{headline}_validation", ratio) for ratio in checked]
        outputs = outputs.log() if objective.has_classes and kind == "probabilities" else outputs
        others += by_part.metrics(outputs, tested)
        if headline != TEST_LOSS and (kind or not objective.has_classes):
            others += [(TEST_LOSS, ratio) for ratio in by_part.losses(outputs, tested)]
    if objective.has_classes:
        for own, test in zip(train, tests, strict=True):
            hits = int((np.bincount(own.labels).argmax() == test.labels).sum())
            ratios.append(("accuracy_majority", (hits, len(test))))
    scores = _on_host(ratios + others)
    for place, (metric, total, _) in enumerate(scores):
        # A method such as a vote may give the true class no probability, and still be sound.
        is_sound = math.isfinite(total) or (may_rule_out and total == math.inf)
        if not is_sound and (place < len(ratios) or metric == TEST_LOSS):
            raise Diverged(f"{metric} is not finite")
    return scores


def scores_of(algorithm: Algorithm, outputs: Sequence[torch.Tensor]) -> str | None:
    """Return whether the class scores are ``logits`` or ``probabilities``, or None if unknown."""
    if isinstance(outputs, Inferred) and outputs.is_untouched:
        return "logits"
    return algorithm.scores_are if still_holds(type(algorithm), "scores_are", ["predict"]) else None


def best_class(scores: torch.Tensor) -> torch.Tensor:
    """Return the label [m] with the highest of the ``scores`` [m, classes]."""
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


class _ByPart:
    """Scores the chosen ``parts`` of some outputs, such as each client's test samples.

    A built-in objective scores all samples at once, and a plug-in is called for each part.
    """

    def __init__(self, objective: Objective, parts: Sequence[Samples]) -> None:
        self._objective, self._parts = objective, parts
        self._sizes = [len(part) for part in parts]
        self._targets = torch.cat([part.y for part in parts]) if is_built_in(objective) else None

    def scores(self, outputs: torch.Tensor, chosen: range) -> list[Ratio]:
        if self._targets is None:
            return [self._objective.score(*pair) for pair in self._pairs(outputs, chosen)]
        assert isinstance(self._objective, Classification | Regression)
        return self._sums(self._objective.terms(outputs, self._targets), chosen)

    def losses(self, outputs: torch.Tensor, chosen: range) -> list[Ratio]:
        if self._targets is None:
            return [Objective.score(self._objective, *p) for p in self._pairs(outputs, chosen)]
        return self._sums([self._objective.loss(outputs, self._targets)], chosen)

    def metrics(self, outputs: torch.Tensor, chosen: range) -> list[tuple[str, Ratio]]:
        pairs = self._pairs(outputs, chosen) if self._targets is None else ()
        return [entry for pair in pairs for entry in self._objective.metrics(*pair).items()]

    def _pairs(self, outputs: torch.Tensor, chosen: range) -> list[tuple[torch.Tensor, ...]]:
        each = outputs.split(self._sizes)
        return [(each[i], self._parts[i].y) for i in chosen if self._sizes[i]]

    def _sums(self, terms: Sequence[torch.Tensor], chosen: range) -> list[Ratio]:
        """Add up the ``terms`` [m] of a sum, and of its divisor if that is no count."""
        count = len(self._sizes)
        owners = np.arange(count).repeat(self._sizes)
        sums = [np.bincount(owners, t.detach().double().cpu().numpy(), count) for t in terms]
        totals, divisors = sums[0].tolist(), sums[1].tolist() if sums[1:] else self._sizes
        return [(totals[i], divisors[i]) for i in chosen if self._sizes[i]]


def _on_host(ratios: list[tuple[str, Ratio]]) -> list[Score]:
    """Copy the ratios to the CPU in one transfer, because each transfer makes a GPU wait."""
    numbers = [number for _, ratio in ratios for number in ratio]
    tensors = [n.double().reshape(()) for n in numbers if isinstance(n, torch.Tensor)]
    moved = iter(torch.stack(tensors).tolist() if tensors else ())
    plain = [next(moved) if isinstance(n, torch.Tensor) else float(n) for n in numbers]
    triples = zip(ratios, plain[::2], plain[1::2], strict=True)
    return [Score(name, total, count) for (name, _), total, count in triples]


def _by_metric(scores: Iterable[Score]) -> dict[str, list[Score]]:
    """Group the scores by metric, and leave out those whose divisor is zero."""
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
