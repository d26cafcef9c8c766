"""Scheduling in turn."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.links.round import Round
from otaflsim.links.schedulers.base import Choice, Scheduler, SchedulerCsi
from otaflsim.links.state import Tensors


class RoundRobin(Scheduler):
    """Chooses the clients in turn: round t takes the clients tK to tK + K − 1, modulo N."""

    fills_count: ClassVar[bool] = True
    treats_all_alike: ClassVar[bool] = True

    def candidates(self, round: Round, csi: SchedulerCsi, state: Tensors) -> Choice:
        return csi.ids[(round.index * round.count + torch.arange(round.count)) % len(csi.ids)]
