"""Federated gradient descent, the reference without meta-learning."""

from __future__ import annotations

from otaflsim.learning.algorithms.base import Upload
from otaflsim.learning.algorithms.one_step import OneStep
from otaflsim.learning.batches import batch_length
from otaflsim.learning.cohort import Cohort, State, Task


class FedSgd(OneStep):
    """Federated SGD: clients upload the gradient ∇f(w) of their loss.

    The step size α is used only to personalise the model before a test.
    """

    def samples_processed(self, task: Task, client: int) -> float:
        return batch_length(len(task.train[client]), self.batch_size)

    def local(self, server: State, cohort: Cohort) -> Upload:
        gradient, loss = cohort.gradient(cohort.weights, cohort.batch(self.batch_size))
        return Upload(gradient, logs={"loss": loss, "grad_norm": gradient.norm(dim=1)})
