"""Algorithm 1 of Li, Chen and Yang, "First-order Personalized Federated Meta-Learning via
Over-the-Air Computations" (2025)."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.learning.algorithms.base import Upload
from otaflsim.learning.algorithms.one_step import OneStep
from otaflsim.learning.cohort import Cohort, State


class Fomaml(OneStep):
    """First-order MAML: upload ∇f(w − α∇f(w))."""

    runaway_advice: ClassVar[str] = (
        "FOMAML does this on an ideal link too; "
        "try a smaller algorithm.alpha before blaming the channel"
    )

    def local(self, server: State, cohort: Cohort) -> Upload:
        inner, _ = cohort.gradient(cohort.weights, cohort.batch(self.batch_size))
        adapted = cohort.weights.add(inner, alpha=-self.alpha)
        outer, loss = cohort.gradient(adapted, cohort.batch(self.batch_size), track=False)
        return Upload(outer, logs={"loss": loss, "grad_norm": inner.norm(dim=1)})
