"""A scheduler of your own: the clients with the largest age × |H|², so that none is starved.

Under [link], set scheduling = { name = "custom_scheduler.py:AgeAware", exponent = 2 }.
"""

from typing import ClassVar

from pydantic import Field
from torch import Tensor, float64, ones, tensor

from otaflsim.links import Round, Scheduler, SchedulerCsi


class AgeAware(Scheduler):
    reads_channels: ClassVar[bool] = True

    exponent: float = Field(1.0, ge=0, le=20)
    """The power of the age, the rounds since a client last sent. At 0 this is best-channel."""

    def start(self, population: int) -> dict[str, Tensor]:
        return {"age": ones(population, dtype=float64)}

    def candidates(self, round: Round, csi: SchedulerCsi, state: dict[str, Tensor]) -> Tensor:
        priority = state["age"][csi.ids] ** self.exponent * csi.gain
        return csi.ids[priority.argsort(descending=True, stable=True)[: round.count]]

    def update(self, round: Round, spent: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"age": (state["age"] + 1).index_fill(0, tensor(round.clients).long(), 1)}
