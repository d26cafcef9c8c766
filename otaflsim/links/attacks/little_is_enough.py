"""The attack of Baruch, Baruch and Goldberg, "A Little Is Enough" (2019)."""

from __future__ import annotations

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.links.attacks.base import Attack, Honest
from otaflsim.links.round import Round


class LittleIsEnough(Attack):
    """Every attacker sends m + z·s, for the honest uploads' mean m and standard deviation s.

    Both are taken entry by entry, so the attack hides within the spread of the honest uploads.
    """

    deviations: float = Field(1.5, ge=-1e10, le=1e10)
    """The number z of standard deviations by which the attackers shift each entry."""

    def forge(self, upload: torch.Tensor, honest: Honest, round: Round) -> torch.Tensor:
        return honest.mean + self.deviations * honest.deviation
