"""FedRep, which learns a shared representation under private heads."""

from __future__ import annotations

from pydantic import PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.fedper import FedPer
from otaflsim.learning.cohort import Cohort


class FedRep(FedPer):
    """FedRep: a client fits its private head, then takes its local steps on the body alone."""

    head_steps: PositiveInt = 20
    """The number of steps on the head, which come before the `local_steps` on the body."""

    def train(self, cohort: Cohort, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        body = self.shared(cohort.task, cohort.round)
        head_batches = self.batches(cohort, self.head_steps)
        weights, _ = self.descend(weights, cohort.gradient, head_batches, only=~body)
        return self.descend(weights, cohort.gradient, self.batches(cohort), only=body)

    def longest_descent(self) -> int:
        return max(self.local_steps, self.head_steps)
