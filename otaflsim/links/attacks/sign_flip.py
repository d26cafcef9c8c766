"""Attackers that send their updates with the sign reversed."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.links.attacks.base import Attack, Honest
from otaflsim.links.round import Round


class SignFlip(Attack):
    """Each attacker sends the negative of its own upload."""

    reads_honest: ClassVar[bool] = False

    def forge(self, upload: torch.Tensor, honest: Honest, round: Round) -> torch.Tensor:
        return -upload
