"""Personalises the shared weights by a few gradient steps on each client."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Algorithm
from otaflsim.learning.batches import first_rows
from otaflsim.learning.cohort import Batch, Cohort


class Adapting(Algorithm):
    """Before it is tested, a client takes steps w ← w − α∇f(w), all on the same samples."""

    adapt_steps: NonNegativeInt = 1
    """The number of gradient steps of size α that a client takes before it is tested."""
    adapt_samples: PositiveInt | None = None
    """The number of training samples that those steps use. They are drawn once for each client. If
    each client is a task, they are its first samples. Default: all its samples, or one batch for
    ``per-fedavg``."""


def adapt(
    algorithm: Adapting, cohort: Cohort, alpha: float, usual: int | Literal["full"]
) -> torch.Tensor:
    """Return the adapted weights [n, d].

    ``usual`` is the batch size if ``adapt_samples`` is unset.
    """
    samples = algorithm.adapt_samples
    batch, weights = _first(cohort, samples) if samples else cohort.batch(usual), cohort.weights
    for _ in range(algorithm.adapt_steps):
        # In place, as a large model's temporaries cost more than their arithmetic.
        weights = cohort.gradient(weights, batch, track=False)[0].mul_(-alpha).add_(weights)
    return weights


def _first(cohort: Cohort, count: int) -> Batch:
    key, pairs = cohort.task.key, zip(cohort.clients, cohort.train, strict=True)
    return Batch.of([own.take(first_rows(key, client, own, count)) for client, own in pairs])
