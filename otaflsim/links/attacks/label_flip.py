"""Attackers that learn the wrong classes."""

from __future__ import annotations

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.links.attacks.base import DataAttack


class LabelFlip(DataAttack):
    """Each attacker trains with every label y replaced by C − 1 − y, for C classes."""

    def poison(
        self, x: torch.Tensor, y: torch.Tensor, classes: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not classes:
            raise InputError(
                "link.attack: label-flip needs classes, and these targets are real values; "
                "choose another attack, such as sign-flip"
            )
        return x, classes - 1 - y
