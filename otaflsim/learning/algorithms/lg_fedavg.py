"""LG-FedAvg: local representations below global layers."""

from __future__ import annotations

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.learning import parts
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import State, Task


class LgFedAvg(FedAvg):
    """LG-FedAvg: after some rounds of plain FedAvg, only the top layers are averaged."""

    shares_whole_model: ClassVar[bool] = False
    shares_buffers: ClassVar[bool] = False

    pretraining_rounds: NonNegativeInt = 240
    """The number of initial rounds in which all weights are averaged. It must be less than
    ``rounds``."""
    global_layers: PositiveInt = 2
    """The number of layers that stay shared. They are the last layers with weights in the forward
    pass."""

    def start(self, task: Task) -> State:
        self.shared(task, self.pretraining_rounds)  # refuses a model with too few layers
        return super().start(task)

    def shared(self, task: Task, round: int) -> torch.Tensor | None:
        if round < self.pretraining_rounds:
            return None
        return parts.top(task.engine, self.global_layers, "algorithm.global_layers")

    def why_not_stale(self) -> str:
        return "it holds other layers once pretraining ends" * bool(self.pretraining_rounds)

    def check_run_settings(self, *, rounds: int, novel_classes: bool) -> None:
        if self.pretraining_rounds >= rounds:
            raise InputError(
                f"algorithm.pretraining_rounds: {self.pretraining_rounds} leaves none of the "
                f"{rounds} rounds to the method itself; lower it, or raise rounds"
            )
