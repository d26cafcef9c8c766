"""Scheduling by distance, after Zhu, Wang and Huang (2020)."""

from __future__ import annotations

from typing import ClassVar

from pydantic import PositiveFloat

from otaflsim.links.round import Round
from otaflsim.links.schedulers.base import Choice, Scheduler, SchedulerCsi, best
from otaflsim.links.state import Tensors


class CellInterior(Scheduler):
    """Chooses the clients within a radius of the server, or K of them at random if more are."""

    reads_distances: ClassVar[bool] = True

    radius_m: PositiveFloat = 50.0
    """The radius in metres. A smaller one raises the weakest sender's SNR, but leaves more of the
    data unused."""

    def candidates(self, round: Round, csi: SchedulerCsi, state: Tensors) -> Choice:
        inside = csi.distances <= self.radius_m
        return best(inside, min(round.count, int(inside.sum())), round, csi)
