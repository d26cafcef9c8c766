"""FedBN: local batch normalisation."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.learning import parts
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import Task


class FedBn(FedAvg):
    """FedBN: FedAvg in which each client keeps its own BatchNorm layers and statistics."""

    shares_whole_model: ClassVar[bool] = False
    shares_buffers: ClassVar[bool] = False

    def shared(self, task: Task, round: int) -> torch.Tensor:
        if not task.engine.buffer_layout:
            raise InputError('model: fedbn needs BatchNorm layers, as in cnn with norm = "batch"')
        return ~parts.batch_norms(task.engine)
