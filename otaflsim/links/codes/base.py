"""The interface between the digital link and its channel code."""

from __future__ import annotations

from abc import ABC, abstractmethod

from otaflsim.core.lazy import np, torch


class Packets(ABC):
    """The packets of some clients, one from each."""

    arrives: torch.Tensor
    """A mask [n] of the packets that are delivered. A packet arrives whole or is lost."""

    @abstractmethod
    def uses(self, bits: int) -> torch.Tensor:
        """Return the channel uses [n] that each client spends on a packet of ``bits`` bits."""

    @property
    def tallies(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each diagnostic, a sum [n] over each packet, and the count [n] of its terms."""
        return {}
