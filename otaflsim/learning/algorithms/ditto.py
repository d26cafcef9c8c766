"""Ditto, in which each client has a personal model that is regularised towards the global one."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import NonNegativeFloat

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Upload
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import Batch, Cohort, State, Task


class Ditto(FedAvg):
    """Ditto: each client trains a personal model v beside FedAvg's global model w.

    The personal model minimises f(v) + λ‖v − w‖²/2, and the client is tested with it.
    """

    penalty: NonNegativeFloat = 1.0
    """The weight λ of the penalty that holds the personal model near the global one."""

    def start(self, task: Task) -> State:
        server = super().start(task)
        return {**server, "first_weights": server["weights"], "first_buffers": server["buffers"]}

    def local(self, server: State, cohort: Cohort) -> Upload:
        batches = list(self.batches(cohort))
        own, start = self._personal(server, cohort)

        def held_gradient(v: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
            slope, loss = own.gradient(v, batch)
            return slope + self.penalty * (v - cohort.weights), loss

        personal, loss = self.descend(start, held_gradient, batches)
        end, _ = self.descend(cohort.weights, cohort.gradient, batches)
        return self.upload(cohort, end - cohort.weights, loss, v=personal, v_buffers=own.buffers)

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        own, personal = self._personal(server, cohort)
        unadapted = cohort.infer(cohort.weights, inputs)
        return {"accuracy": own.infer(personal, inputs), "accuracy_unadapted": unadapted}

    def _personal(self, server: State, cohort: Cohort) -> tuple[Cohort, torch.Tensor]:
        own = cohort.using(buffers=cohort.recall("v_buffers", server["first_buffers"]))
        return own, cohort.recall("v", server["first_weights"])
