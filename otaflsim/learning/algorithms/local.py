"""Local training, the baseline without any communication."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Received, Upload
from otaflsim.learning.algorithms.local_sgd import LocalSgd
from otaflsim.learning.cohort import Cohort, State


class Local(LocalSgd):
    """Each client trains and tests alone, from the same initial weights."""

    shares_whole_model: ClassVar[bool] = False
    shares_buffers: ClassVar[bool] = False
    sends_over_link: ClassVar[bool] = False

    def local(self, server: State, cohort: Cohort) -> Upload:
        start = cohort.recall("weights", server["weights"])
        end, loss = self.descend(start, cohort.gradient, self.batches(cohort))
        return Upload(end[:, :0], logs={"loss": loss}, private={"weights": end})

    def update(self, server: State, received: Received) -> State:
        return server

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        return {"accuracy": cohort.infer(cohort.recall("weights", server["weights"]), inputs)}
