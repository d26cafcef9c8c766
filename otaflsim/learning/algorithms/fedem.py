"""FedEM: each client's data as a private mixture of shared models."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from pydantic import PositiveInt

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of
from otaflsim.learning.algorithms.base import Scores, Upload
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import Batch, Cohort, State, Task
from otaflsim.learning.models.base import seeded


class FedEm(FedAvg):
    """FedEM: each client predicts with its own mixture of J shared component models.

    Each component is trained on the samples that it explains. The mixture weights are private.
    """

    scores_are: ClassVar[Scores] = "probabilities"
    shares_whole_model: ClassVar[bool] = False

    components: PositiveInt = 3
    """The number J of component models. An upload is J times the size of one model."""

    def start(self, task: Task) -> State:
        engine, server = task.engine, super().start(task)
        components = [server["weights"]]
        for index in range(1, self.components):
            module = engine.module_with(server["weights"], server["buffers"]).cpu()
            with seeded(task.key.child("component", index)):
                for layer in module.modules():
                    getattr(layer, "reset_parameters", lambda: None)()
            components.append(engine.weights_of(module).to(server["weights"]))
            if components[-1].equal(components[0]):
                raise InputError(
                    "model: fedem needs layers with reset_parameters, to give its components "
                    "different initial weights; add that method to your layers"
                )
        return {
            "weights": torch.cat(components),
            "buffers": server["buffers"].repeat(len(components)),
        }

    def local(self, server: State, cohort: Cohort) -> Upload:
        components = self._components(cohort)
        outputs = self._outputs(components, [data.x for data in cohort.train])
        responsibilities = []  # q ∝ π·exp(−loss), [m, J] for each client
        for mixture, own, data in zip(self._mixtures(cohort), outputs, cohort.train, strict=True):
            misfit = torch.stack([cohort.task.losses(output, data.y) for output in own], 1)
            responsibilities.append((mixture.log() - misfit).softmax(1))
        batches, changes, losses = list(self.batches(cohort)), [], []
        for index, (view, start) in enumerate(components):
            gradient = partial(_weighted_gradient, view, [q[:, index] for q in responsibilities])
            end, loss = self.descend(start, gradient, batches)
            changes.append(end - start)
            losses.append(loss)
        mixtures = torch.stack([q.mean(0) for q in responsibilities])
        return self.upload(
            cohort, torch.cat(changes, 1), torch.stack(losses).sum(0), mixture=mixtures
        )

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        outputs = [torch.stack(own, -1) for own in self._outputs(self._components(cohort), inputs)]
        if cohort.task.objective.has_classes:
            outputs = [logits.log_softmax(1).exp() for logits in outputs]
        pairs = zip(outputs, self._mixtures(cohort), strict=True)
        return {"accuracy": [own @ mixture.to(own.dtype) for own, mixture in pairs]}

    def model(self, server: State, task: Task) -> torch.nn.Module:
        pieces = (server[name].tensor_split(self.components) for name in ("weights", "buffers"))
        return task.engine.modules_with(*pieces)

    def has_usable_model(self, task: Task) -> bool:
        return True

    def upload_size(self, task: Task) -> int:
        return self.components * task.engine.size

    def _components(self, cohort: Cohort) -> list[tuple[Cohort, torch.Tensor]]:
        """Return each component's weights [n, d], with a cohort that holds its statistics."""
        weights, buffers = (
            t.tensor_split(self.components, 1) for t in (cohort.weights, cohort.buffers)
        )
        return [(cohort.using(buffers=b), w) for w, b in zip(weights, buffers, strict=True)]

    def _mixtures(self, cohort: Cohort) -> torch.Tensor:
        return cohort.recall(
            "mixture", cohort.weights.new_full((self.components,), 1 / self.components)
        )

    @staticmethod
    def _outputs(
        components: list[tuple[Cohort, torch.Tensor]], inputs: Sequence[torch.Tensor]
    ) -> list[tuple[torch.Tensor, ...]]:
        """Return, for each client, the outputs [m, ...] of each component."""
        return list(
            zip(*(view.infer(weights, inputs) for view, weights in components), strict=True)
        )


def _weighted_gradient(
    cohort: Cohort, sample_weights: list[torch.Tensor], weights: torch.Tensor, batch: Batch
) -> tuple[torch.Tensor, torch.Tensor]:
    weights = weights.detach().requires_grad_()
    losses = cohort.task.losses(cohort.forward(weights, batch), batch.samples.y)
    pairs = zip(sample_weights, batch.rows, strict=True)
    chosen = torch.cat([q[to_device_of(q, rows, torch.int64)] for q, rows in pairs])
    loss = batch.client_means(losses * chosen)
    return torch.autograd.grad(loss.sum(), weights)[0], loss.detach()
