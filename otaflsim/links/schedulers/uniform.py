"""Scheduling at random."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.links.round import Round
from otaflsim.links.schedulers.base import Choice, Scheduler, SchedulerCsi
from otaflsim.links.state import Tensors


class Uniform(Scheduler):
    """Chooses K clients uniformly at random. A given seed picks the same ones on every link."""

    fills_count: ClassVar[bool] = True
    treats_all_alike: ClassVar[bool] = True

    def candidates(self, round: Round, csi: SchedulerCsi, state: Tensors) -> Choice:
        order = round.key.numpy().permutation(len(csi.ids))
        return csi.ids[torch.from_numpy(order[: round.count])]
