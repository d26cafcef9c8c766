"""The base classes of attacks by Byzantine clients."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field, PositiveInt

from otaflsim.core.declarations import still_holds
from otaflsim.core.family import Component
from otaflsim.core.lazy import torch
from otaflsim.links.round import Round


@dataclass(frozen=True)
class Honest:
    """The statistics of the round's honest uploads, which the attackers know.

    If no honest client sends, these are the statistics of the attackers' own uploads.
    """

    mean: torch.Tensor
    """The mean [d] of the honest uploads."""
    deviation: torch.Tensor
    """The sample standard deviation [d] of each entry. It is 0 if there is only one client."""
    largest_rms: torch.Tensor
    """The largest rms per entry of any honest upload."""
    count: int
    """The number of honest clients that send."""


class Attack(Component):
    """The base class of attacks, in which Byzantine clients replace their uploads.

    An attacker then compresses, precodes and sends like any other client.
    """

    reads_honest: ClassVar[bool] = True
    """Whether `forge` reads ``honest``. Under ``privacy``, what the attackers send is then counted
    as leaking the honest uploads."""

    clients: PositiveInt = 1
    """The number of attackers. They are the clients whose id is below this number."""
    boost_db: float = Field(0.0, ge=-100, le=200)
    """The power gain in dB that attackers apply to what they send. A fixed ``scaling`` limits the
    result to the power budget."""

    @abstractmethod
    def forge(self, upload: torch.Tensor, honest: Honest, round: Round) -> torch.Tensor:
        """Return what the attackers ``round.clients`` send in place of ``upload`` [n, d].

        The result is [n, d], or one vector [d] that all of them send.
        """

    @property
    def overhears(self) -> bool:
        return self.reads_honest or not still_holds(type(self), "reads_honest", ["forge"])


class DataAttack(Attack):
    """The base class of attacks in which clients train on poisoned data, and send the result."""

    reads_honest: ClassVar[bool] = False

    @abstractmethod
    def poison(
        self, x: torch.Tensor, y: torch.Tensor, classes: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one attacker's poisoned inputs and targets, in the shapes of ``x`` and ``y``.

        ``classes`` is the number of classes, or 0 if the targets are real values.
        """

    def forge(self, upload: torch.Tensor, honest: Honest, round: Round) -> torch.Tensor:
        return upload
