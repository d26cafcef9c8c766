"""A defence of the estimate against impulsive interference."""

from __future__ import annotations

from dataclasses import dataclass

from otaflsim.core.lazy import torch


@dataclass(frozen=True)
class MedianClip:
    """Limits each entry of an estimate [d] to within ``radius`` of the entries' median."""

    radius: float

    def __call__(self, estimate: torch.Tensor) -> torch.Tensor:
        median = estimate.median()
        return estimate.clamp(median - self.radius, median + self.radius)
