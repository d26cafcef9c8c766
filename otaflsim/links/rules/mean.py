"""The plain mean of the groups, which is no defence."""

from __future__ import annotations

from otaflsim.core.lazy import torch
from otaflsim.links.rules.base import Rule


class Mean(Rule):
    """The server takes the mean of all clients, with no defence.

    It is the control in a comparison, as it has the same airtime and noise as a robust rule.
    """

    def combine(self, means: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        return sizes @ means / sizes.sum()
