"""FedOpt: adaptive federated optimisation."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat

from otaflsim.learning.algorithms.base import Received
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import State, Task
from otaflsim.learning.optimizers import Optimizer, builder_with_default

_optimizer = builder_with_default("adam", beta2=0.99, epsilon=1e-3)


class FedOpt(FedAvg):
    """FedOpt: the server's optimiser takes minus the clients' mean change as its gradient."""

    server_rate: PositiveFloat = 0.01
    """The server's step size."""
    optimizer: Annotated[Optimizer, BeforeValidator(_optimizer)] = Field(
        default_factory=lambda: _optimizer({})
    )
    """The server's optimiser. The default is Adam with β₂ = 0.99 and ε = 1e-3."""

    def update(self, server: State, received: Received) -> State:
        gradient = -self.mean_change(received)
        return self.optimizer.step(server, gradient, self.server_rate, received.step)

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        return super().ineffective_keys(task, rounds) | self.optimizer.ineffective_keys(rounds)
