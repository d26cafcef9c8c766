"""pFedMe: personalisation by Moreau envelopes."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Received
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import Batch, Cohort, State
from otaflsim.learning.optimizers import Decay


class PFedMe(FedAvg):
    """pFedMe: each client fits a personal model v, and moves the shared weights w towards it.

    The personal model is v ≈ argmin f(v) + λ‖v − w‖²/2. The client is tested with v.
    """

    learning_rate: PositiveFloat = 0.005
    """The step size η of the local update w ← w − ηλ(w − v)."""
    momentum: Decay = 0.0
    """The momentum of the local update of w."""
    penalty: PositiveFloat = 15.0
    """The weight λ of the penalty that holds v near w."""
    personal_steps: PositiveInt = 5
    """The number of gradient steps on the personal model v for each batch."""
    personal_rate: PositiveFloat = 0.01
    """The step size of the gradient steps on v."""
    server_rate: PositiveFloat = 1.0
    """The factor β by which the server multiplies the clients' mean change."""

    def train(self, cohort: Cohort, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        end, loss, _ = self._visit(cohort, weights)
        return end, loss

    def mean_change(self, received: Received) -> torch.Tensor:
        return self.server_rate * super().mean_change(received)

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        unadapted = cohort.infer(cohort.weights, inputs)
        _, _, personal = self._visit(cohort, cohort.weights)
        return {"accuracy": cohort.infer(personal, inputs), "accuracy_unadapted": unadapted}

    def _visit(
        self, cohort: Cohort, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Train for one round.

        Return the local w [n, d], the losses [n] and the personal v [n, d].
        """
        personal = weights

        def envelope_gradient(w: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
            nonlocal personal
            for _ in range(self.personal_steps):
                slope, loss = cohort.gradient(personal, batch)
                personal = personal - self.personal_rate * (slope + self.penalty * (personal - w))
            return self.penalty * (w - personal), loss

        end, loss = self.descend(weights, envelope_gradient, self.batches(cohort))
        return end, loss, personal
