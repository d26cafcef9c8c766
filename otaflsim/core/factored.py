"""Uploads that are held as the factors of a product, which are far smaller than the uploads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from otaflsim.core.lazy import torch


class Factored(ABC):
    """Represents uploads x [batch, n, d] by their factors.

    A linear link needs only their weighted sums and their norms.
    """

    shape: tuple[int, int, int]
    norms: torch.Tensor
    """‖x_n‖ [batch, n], with the device and the type of the uploads."""

    @abstractmethod
    def sums(self, weights: torch.Tensor) -> torch.Tensor:
        """Compute Σ_n weights[i, n]·x_n for each row i of ``weights``, as [batch, m, d]."""

    @abstractmethod
    def formed(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield the uploads of a batch of one, a few clients at a time, each with their slice."""
