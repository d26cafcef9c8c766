"""The seam between the digital link and its channel code."""

from __future__ import annotations

from abc import ABC, abstractmethod

from otaflsim.core.lazy import torch


class Packets(ABC):
    """The packets of one round, one from each of N clients."""

    arrives: list[bool]
    """Whether each is delivered whole. It is otherwise lost."""

    @abstractmethod
    def uses(self, bits: int) -> torch.Tensor:
        """The channel uses [N] that each client spends on a packet of so many bits."""

    @property
    def extras(self) -> dict[str, float]:
        return {}
