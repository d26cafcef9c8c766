"""The digital scheme of Amiri and Gündüz (arXiv 1901.00844)."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.links.compressors.base import Sparsifier
from otaflsim.links.round import Round


class DDsgd(Sparsifier):
    """Each client sends k positions and one value for all of them, as in D-DSGD.

    It takes its k greatest and its k least entries, keeps the group whose mean is larger in
    magnitude, and replaces those entries by that mean. That costs ⌈log₂ C(d, k)⌉ + 33 bits. It
    needs a digital or ideal link.
    """

    is_exact: ClassVar[bool] = True

    fraction: float = Field(0.1, gt=0, le=0.5)
    """The fraction k/d of the entries that a client keeps. Under ``link.slot_uses`` it is an upper
    limit."""

    @property
    def is_biased(self) -> bool:
        return True

    def size(self, d: int) -> int:
        return 1

    def compress(self, x: torch.Tensor, round: Round) -> torch.Tensor:
        return x.gather(1, self._group(x)).mean(1, keepdim=True)

    def delivered(self, values: torch.Tensor, x: torch.Tensor, round: Round) -> torch.Tensor:
        group = self._group(x)
        return torch.zeros_like(x).scatter(1, group, values.expand_as(group))

    def index_bits(self, d: int) -> int:
        return super().index_bits(d) + 1  # the paper counts the group's sign apart from its mean

    def _group(self, x: torch.Tensor) -> torch.Tensor:
        """Return the positions [n, k] that each row keeps."""
        k = self.kept(x.shape[1])
        high, low = (x.detach().topk(k, largest=side, sorted=False) for side in (True, False))
        is_high = high.values.mean(1, keepdim=True) >= -low.values.mean(1, keepdim=True)
        return torch.where(is_high, high.indices, low.indices)
