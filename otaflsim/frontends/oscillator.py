"""The carrier frequency offset of a client's oscillator."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.frontends.stage import Stage


@dataclass(frozen=True)
class CarrierOffset(Stage):
    """Applies the offset y[t] = x[t]·exp(j2πft), whose phase is 0 at the start of the round."""

    order: ClassVar[float] = 20

    cycles_per_sample: torch.Tensor
    """Each client's offset f [n], in cycles per sample."""
    start: int = 0
    """The index t of the first sample."""

    def __call__(self, samples: torch.Tensor) -> torch.Tensor:
        # The carrier is a product of two short ones, so that long signals keep their precision.
        side = math.isqrt(samples.shape[-1]) + 1
        rate, steps = 2j * math.pi * self.cycles_per_sample[:, None], torch.arange(side)
        coarse = torch.exp(rate * (steps * side + self.start)).to(samples)
        fine = torch.exp(rate * steps).to(samples)
        return samples * (coarse[:, :, None] * fine[:, None]).flatten(-2)[:, : samples.shape[-1]]
