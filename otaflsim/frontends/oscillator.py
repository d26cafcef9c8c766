"""An oscillator that is off frequency."""

from __future__ import annotations

import math
from dataclasses import dataclass

from otaflsim.core.lazy import torch
from otaflsim.frontends.base import FrontEnd


@dataclass(frozen=True)
class CarrierOffset(FrontEnd):
    """y[t] = x[t]·exp(j2πft), in phase at the start of the round."""

    cycles_per_sample: torch.Tensor
    """Each client's f, [N]."""

    def __call__(self, samples: torch.Tensor, rows: list[int]) -> torch.Tensor:
        # The carrier is a product of two short ones, so that long signals keep their precision.
        side = math.isqrt(samples.shape[-1]) + 1
        turns = 2j * math.pi * self.cycles_per_sample[rows, None] * torch.arange(side)
        coarse, fine = torch.exp(turns * side).to(samples), torch.exp(turns).to(samples)
        return samples * (coarse[:, :, None] * fine[:, None]).flatten(-2)[:, : samples.shape[-1]]
