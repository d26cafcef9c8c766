"""The geometric median of the groups, after Sifaou and Li (2021)."""

from __future__ import annotations

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.links.rules.base import Rule

# The least distance, relative to a typical point's norm so that the uploads' units do not matter.
_NEAREST = 1e-8


class GeometricMedian(Rule):
    """The server takes the geometric median of the groups' means x_i.

    That is the point z that minimises Σ‖x_i − z‖. It stays bounded as long as most of the groups
    are honest.
    """

    iterations: int = Field(100, ge=1, le=100_000)
    """The number of iterations of Weiszfeld's algorithm, which starts from the mean. Each sets z ←
    Σw_i·x_i/Σw_i, with w_i = 1/‖x_i − z‖."""

    def combine(self, means: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        points = means.double()
        # G points span G dimensions, so the steps need not pass over all d entries.
        reduced = points if points.requires_grad else torch.linalg.qr(points.T, mode="r").R.T.cpu()
        nearest = _NEAREST * reduced.norm(dim=1).median() + 1e-300
        weights = reduced.new_full([len(reduced)], 1 / len(reduced))
        for _ in range(self.iterations):
            weights = 1 / (reduced - weights @ reduced).norm(dim=1).maximum(nearest)
            weights = weights / weights.sum()
        return (weights.to(points) @ points).to(means)
