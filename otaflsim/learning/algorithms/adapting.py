"""Personalisation by a few gradient steps from the shared weights."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Algorithm
from otaflsim.learning.cohort import Batch, Cohort, Task


class Adapting(Algorithm):
    """Before it is tested, a client takes steps w ← w − α∇f(w), all on the same samples."""

    adapt_steps: NonNegativeInt = 1
    """Steps of size α before a client is tested."""
    adapt_samples: PositiveInt | None = None
    """The training samples that those steps see, drawn once for each client. Default: all of
    them, or for ``per-fedavg`` one batch."""


def adapt(
    algorithm: Adapting, cohort: Cohort, alpha: float, usual: int | Literal["full"]
) -> torch.Tensor:
    """The adapted weights [n, d]. ``usual`` is the batch that stands in for ``adapt_samples``."""
    steps, samples = (
        getattr(algorithm, "adapt_steps", None),
        getattr(algorithm, "adapt_samples", None),
    )
    batch, weights = _first(cohort, samples) if samples else cohort.batch(usual), cohort.weights
    for _ in range(1 if steps is None else steps):
        weights = weights - alpha * cohort.gradient(weights, batch, track=False)[0]
    return weights


def idle_adaptation(algorithm: Adapting, alpha: float) -> dict[str, str]:
    """The entries of ``ineffective_keys`` for the two keys."""
    if alpha == 0:
        idle = "with alpha = 0 nobody adapts; raise algorithm.alpha"
        return {
            key: idle for key in ("adapt_steps", "adapt_samples") if getattr(algorithm, key, None)
        }
    if getattr(algorithm, "adapt_steps", None) == 0:
        return {"adapt_samples": "nobody adapts; raise algorithm.adapt_steps"}
    return {}


def adapted_on(algorithm: Adapting, task: Task, usual: int | Literal["full"]) -> int:
    """The most samples that a client adapts on."""
    largest, samples = max(map(len, task.train)), getattr(algorithm, "adapt_samples", None) or usual
    return largest if samples == "full" else min(largest, int(samples))


def _first(cohort: Cohort, count: int) -> Batch:
    """The first of a fixed order, so that a larger ``count`` only adds samples."""
    keys = (cohort.task.key.child("adaptation", client) for client in cohort.clients)
    pairs = zip(cohort.train, keys, strict=True)
    return Batch.of([data.take(key.numpy().permutation(len(data))[:count]) for data, key in pairs])
