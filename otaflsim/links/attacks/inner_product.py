"""Inner-product manipulation, after Xie, Koyejo and Gupta (2020)."""

from __future__ import annotations

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.links.attacks.base import Attack, Honest
from otaflsim.links.round import Round


class InnerProduct(Attack):
    """Every attacker sends −c·m, where m is the mean of the honest uploads.

    With B attackers among N clients, the mean of all uploads becomes m·(N − B − cB)/N.
    """

    factor: float = Field(2.0, gt=0, le=1e10)
    """The factor c by which the attackers multiply the negated honest mean."""

    def forge(self, upload: torch.Tensor, honest: Honest, round: Round) -> torch.Tensor:
        return -self.factor * honest.mean
