"""Algorithm 1 of Li, Chen and Yang, "First-order Personalized Federated Meta-Learning via
Over-the-Air Computations" (2025)."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Upload
from otaflsim.learning.algorithms.meta_steps import MetaSteps
from otaflsim.learning.batches import batch_length
from otaflsim.learning.cohort import Cohort, Task


class Fomaml(MetaSteps):
    """First-order MAML: clients upload the meta-gradient ∇f(w − α∇f(w))."""

    runaway_advice: ClassVar[str] = (
        "FOMAML does this on an ideal link too; "
        "try a smaller algorithm.alpha before blaming the channel"
    )

    def samples_processed(self, task: Task, client: int) -> float:
        passes = self.inner_steps + 1
        return self.local_steps * passes * batch_length(len(task.train[client]), self.batch_size)

    def _meta_gradient_at(self, weights: torch.Tensor, cohort: Cohort, steps: int) -> Upload:
        adapted, norm = cohort.descend(weights, cohort.batch(self.batch_size), self.alpha)
        for _ in range(steps - 1):
            adapted, _ = cohort.descend(adapted, cohort.batch(self.batch_size), self.alpha)
        outer, loss = cohort.gradient(adapted, cohort.batch(self.batch_size), track=False)
        return Upload(outer, logs={"loss": loss, "grad_norm": norm})
