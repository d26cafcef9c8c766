"""FedPer: a shared body below private heads."""

from __future__ import annotations

from typing import ClassVar

from pydantic import PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning import parts
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import Task


class FedPer(FedAvg):
    """FedPer: clients train the whole model, share its body, and keep its head private."""

    shares_whole_model: ClassVar[bool] = False

    head_layers: PositiveInt = 1
    """The number of layers in the private head. They are the last layers with weights in the
    forward pass."""

    def shared(self, task: Task, round: int) -> torch.Tensor:
        return ~parts.top(task.engine, self.head_layers, "algorithm.head_layers")
