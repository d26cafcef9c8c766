"""What FOMAML, MAML and FedSGD share: one server step, and personalisation by local steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.adapting import Adapting, adapt
from otaflsim.learning.algorithms.base import Received
from otaflsim.learning.algorithms.scheduled import Scheduled
from otaflsim.learning.cohort import Cohort, State, Task
from otaflsim.learning.optimizers import OPTIMIZERS, AnyOptimizer


class OneStep(Adapting, Scheduled):
    """Clients upload a gradient g, and the server takes w ← w − βg."""

    scheduled_key: ClassVar[str] = "beta"

    alpha: NonNegativeFloat = 0.01
    """The clients' step size α. They also use it to adapt before they are tested."""
    beta: NonNegativeFloat = 0.03
    """The server's step size β."""
    batch_size: PositiveInt | Literal["full"] = 32
    """The number of samples in the batch that is drawn afresh for each gradient. ``full`` takes all
    of a client's training samples."""
    optimizer: AnyOptimizer = Field(default_factory=lambda: OPTIMIZERS.build("sgd"))
    """The server's optimiser: ``sgd``, ``adam`` or ``adota``."""

    def samples_per_pass(self, task: Task) -> int:
        return max(map(len, task.train)) if self.batch_size == "full" else self.batch_size

    def update(self, server: State, received: Received) -> State:
        return self.optimizer.step(server, received.update, self.beta, received.step)

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        unadapted = cohort.infer(cohort.weights, inputs)
        adapted = cohort.infer(adapt(self, cohort, self.alpha, "full"), inputs)
        return {"accuracy": adapted, "accuracy_unadapted": unadapted}

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        return super().ineffective_keys(task, rounds) | self.optimizer.ineffective_keys(rounds)
