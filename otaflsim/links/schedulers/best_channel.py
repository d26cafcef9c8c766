"""Scheduling by the channel alone: BC of Amiri, Gündüz, Kulkarni and Poor (2021)."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.links.round import Round
from otaflsim.links.schedulers.base import Choice, Scheduler, SchedulerCsi, best
from otaflsim.links.state import Tensors


class BestChannel(Scheduler):
    """Chooses the K clients with the largest channel gain |H|²."""

    reads_channels: ClassVar[bool] = True
    fills_count: ClassVar[bool] = True

    def candidates(self, round: Round, csi: SchedulerCsi, state: Tensors) -> Choice:
        return best(csi.gain, round.count, round, csi)
