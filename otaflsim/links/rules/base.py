"""The base class of robust aggregation rules, which defend against Byzantine clients."""

from __future__ import annotations

from abc import abstractmethod

from otaflsim.core.family import Component
from otaflsim.core.lazy import torch


class Rule(Component):
    """The base class of rules by which the server combines the groups' means into one estimate."""

    @abstractmethod
    def combine(self, means: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        """Combine the groups' ``means`` [G, d] into one estimate [d].

        ``sizes`` [G] holds the number of clients in each group.
        """
