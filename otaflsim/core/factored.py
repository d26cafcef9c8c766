"""Uploads that are held as the factors of a product, which are far smaller than the uploads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from otaflsim.core.lazy import torch


class Factored(ABC):
    """Stands for uploads x [batch, n, d]. A linear link needs only their sums and their norms."""

    shape: tuple[int, int, int]
    norms: torch.Tensor
    """‖x_n‖ [batch, n], with the device and the type of the uploads."""

    @abstractmethod
    def sums(self, weights: torch.Tensor) -> torch.Tensor:
        """Compute Σ_n weights[i, n]·x_n for each row i of ``weights``, as [batch, m, d]."""

    @abstractmethod
    def formed(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Form the uploads of a batch of one, a few at a time, each part with its place."""
