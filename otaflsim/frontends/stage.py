"""The base class of the steps in the clients' transmitters during one round."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from otaflsim.core.lazy import torch


class Stage(ABC):
    """A step in the clients' transmitters, with its random values drawn for one round.

    Each `FrontEnd`, and each impairment that acts on samples, becomes one of these.
    """

    keeps_energy: ClassVar[bool] = True

    @property
    @abstractmethod
    def order(self) -> float:
        """Its position in the chain, on the scale of `FrontEnd.order`."""

    @abstractmethod
    def __call__(self, samples: torch.Tensor) -> torch.Tensor:
        """Return the output [n, T] for the complex ``samples`` [n, T]."""
