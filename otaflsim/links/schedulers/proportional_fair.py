"""Scheduling by each channel against its own mean."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.links.round import Round
from otaflsim.links.schedulers.base import Choice, Scheduler, SchedulerCsi, best
from otaflsim.links.state import Tensors


class ProportionalFair(Scheduler):
    """Chooses the K clients whose gain is largest relative to its own mean, |H|²/E|H|².

    Clients that fade alike each get a share K/N of the rounds, whatever their path loss.
    """

    reads_channels: ClassVar[bool] = True
    fills_count: ClassVar[bool] = True

    def candidates(self, round: Round, csi: SchedulerCsi, state: Tensors) -> Choice:
        return best(csi.gain / csi.mean_power, round.count, round, csi)
