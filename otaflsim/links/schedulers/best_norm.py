"""Scheduling by channel and update: BC-BN2 of Amiri, Gündüz, Kulkarni and Poor (2021)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from pydantic import PositiveInt

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.links.round import Round
from otaflsim.links.schedulers.base import Choice, Scheduler, SchedulerCsi, best
from otaflsim.links.state import Tensors


class BestNorm(Scheduler):
    """The clients with the best channels compute, and the K with the largest upload norms send."""

    reads_channels: ClassVar[bool] = True
    reads_reports: ClassVar[bool] = True
    fills_count: ClassVar[bool] = True

    shortlist: PositiveInt | None = None
    """The number of clients that compute an update. The default is 2K, for K clients per round.
    With K the scheduler equals ``best-channel``, and with all N clients it picks by the norm
    alone."""

    def candidates(self, round: Round, csi: SchedulerCsi, state: Tensors) -> Choice:
        length = self._length(round.count)
        return csi.ids if length >= len(csi.ids) else best(csi.gain, length, round, csi)

    def select(
        self, round: Round, csi: SchedulerCsi, reports: Mapping[str, torch.Tensor], state: Tensors
    ) -> Choice:
        return best(reports["norm"], round.count, round, csi)

    def check_count(self, count: int) -> None:
        if self._length(count) < count:
            raise InputError(
                f"link.scheduling.shortlist: {self.shortlist} is fewer than the {count} clients of "
                "a round; raise it, or lower clients_per_round"
            )

    def sounds_everyone(self, count: int, population: int) -> bool:
        return self._length(count) < population

    def _length(self, count: int) -> int:
        return self.shortlist or 2 * count
