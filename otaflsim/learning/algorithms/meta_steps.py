"""What FOMAML and MAML share: a client's steps along its meta-gradient."""

from __future__ import annotations

from abc import abstractmethod

from pydantic import PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Upload
from otaflsim.learning.algorithms.one_step import OneStep
from otaflsim.learning.cohort import Cohort, State


class MetaSteps(OneStep):
    """A client takes steps w ← w − βg along its meta-gradient g, and uploads the sum of those g."""

    inner_steps: PositiveInt = 1
    """The number of inner steps of size α in one meta-gradient, each on a fresh batch."""
    local_steps: PositiveInt = 1
    """The number of meta-gradient steps of size β that a client takes in a round."""

    @abstractmethod
    def _meta_gradient_at(self, weights: torch.Tensor, cohort: Cohort, steps: int) -> Upload:
        """Return the meta-gradient [n, d] at ``weights`` [n, d], through ``steps`` inner steps."""

    def local(self, server: State, cohort: Cohort) -> Upload:
        inner, count = self.inner_steps, self.local_steps
        first = self._meta_gradient_at(cohort.weights, cohort, inner)
        total, logs = first.update, first.logs
        for _ in range(count - 1):
            step = self._meta_gradient_at(cohort.weights - self.beta * total, cohort, inner)
            total, logs = total + step.update, {k: v + step.logs[k] for k, v in logs.items()}
        return Upload(total, logs={name: value / count for name, value in logs.items()})
