"""FedBABU: the body alone is trained, and clients fine-tune when they are tested."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Upload
from otaflsim.learning.algorithms.fedper import FedPer
from otaflsim.learning.cohort import Cohort, State, Task


class FedBabu(FedPer):
    """FedBABU: FedAvg trains the body under a frozen random head.

    Each client fine-tunes the whole model before it is tested.
    """

    shares_whole_model: ClassVar[bool] = True

    fine_tune_steps: PositiveInt = 10
    """The number of fine-tuning steps that a client takes before it is tested."""

    def local(self, server: State, cohort: Cohort) -> Upload:
        body = self.shared(cohort.task, cohort.round)
        start = self._with_fixed_head(server, cohort)
        end, loss = self.descend(start, cohort.gradient, self.batches(cohort), only=body)
        return self.upload(cohort, (end - start)[:, body], loss)

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        start = self._with_fixed_head(server, cohort)
        unadapted = cohort.infer(start, inputs)
        tuned, _ = self.descend(start, cohort.gradient, self.batches(cohort, self.fine_tune_steps))
        return {"accuracy": cohort.infer(tuned, inputs), "accuracy_unadapted": unadapted}

    def has_usable_model(self, task: Task) -> bool:
        return True  # the body is trained for the fixed head

    def longest_descent(self) -> int:
        return max(self.local_steps, self.fine_tune_steps)

    def _with_fixed_head(self, server: State, cohort: Cohort) -> torch.Tensor:
        """Return the received body with the server's exact head.

        The head never changes, so it is not sent again over a noisy downlink.
        """
        body = self.shared(cohort.task, cohort.round)
        return torch.where(body, cohort.weights, server["weights"])
