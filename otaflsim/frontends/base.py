"""The seam for a stage between a transmitter's waveform and the channel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from otaflsim.core.lazy import torch


class FrontEnd(ABC):
    """One round of one stage, for all N clients. A link with any simulates each waveform."""

    linear: ClassVar[bool] = True
    """A stage that is not linear changes the energy that is radiated."""

    @abstractmethod
    def __call__(self, samples: torch.Tensor, rows: list[int]) -> torch.Tensor:
        """The output [n, T] for the complex ``samples`` [n, T] of the clients at ``rows``."""
