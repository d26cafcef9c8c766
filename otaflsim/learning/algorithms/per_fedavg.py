"""Per-FedAvg, in its first-order form."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import NonNegativeFloat

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.adapting import Adapting, adapt
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import Batch, Cohort, State


class PerFedAvg(Adapting, FedAvg):
    """Per-FedAvg: FedAvg whose local steps follow the first-order meta-gradient ∇f(w − α∇f(w)).

    The inner and the outer gradient use separate batches. A client adapts with steps of size α
    before it is tested.
    """

    alpha: NonNegativeFloat = 0.01
    """The step size α of the inner step, and of the adaptation before a test."""

    def train(self, cohort: Cohort, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        def meta_gradient(w: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
            adapted = w - self.alpha * cohort.gradient(w, batch)[0]
            return cohort.gradient(adapted, cohort.batch(self.batch_size), track=False)

        return self.descend(weights, meta_gradient, self.batches(cohort))

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        adapted = adapt(self, cohort, self.alpha, self.batch_size)
        return {
            "accuracy": cohort.infer(adapted, inputs),
            "accuracy_unadapted": cohort.infer(cohort.weights, inputs),
        }
