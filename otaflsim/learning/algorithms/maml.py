"""The exact meta-gradient, eq. 5 of the OTA-FOMAML paper."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Upload
from otaflsim.learning.algorithms.meta_steps import MetaSteps
from otaflsim.learning.batches import batch_length
from otaflsim.learning.cohort import Cohort, Task


class Maml(MetaSteps):
    """Second-order MAML: clients upload the exact meta-gradient (I − α∇²f(w))∇f(w − α∇f(w)).

    It is computed with a Hessian-vector product.
    """

    needs_second_derivatives: ClassVar[bool] = True

    def samples_processed(self, task: Task, client: int) -> float:
        passes = 3 * self.inner_steps + 1  # each inner step has a Hessian-vector product too
        return self.local_steps * passes * batch_length(len(task.train[client]), self.batch_size)

    def _meta_gradient_at(self, weights: torch.Tensor, cohort: Cohort, steps: int) -> Upload:
        adapted, path = weights, []
        for _ in range(steps):
            point = adapted.detach().requires_grad_()
            inner_loss = cohort.loss(point, cohort.batch(self.batch_size))
            (inner,) = torch.autograd.grad(inner_loss.sum(), point, create_graph=True)
            adapted = adapted.add(inner.detach(), alpha=-self.alpha)
            path.append((point, inner))
        outer, loss = cohort.gradient(adapted, cohort.batch(self.batch_size), track=False)
        for point, inner in reversed(path):  # a factor I − α∇²f for each inner step
            (curvature,) = torch.autograd.grad(inner, point, outer)
            outer = outer.add(curvature, alpha=-self.alpha)
        return Upload(outer, logs={"loss": loss, "grad_norm": path[0][1].detach().norm(dim=1)})
