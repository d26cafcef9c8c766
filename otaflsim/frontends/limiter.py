"""An ideal envelope limiter."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.frontends.base import power
from otaflsim.frontends.stage import Stage


@dataclass(frozen=True)
class Limiter(Stage):
    """Clips the envelope as y = x·min(1, A/|x|), with A ``level_db`` above the client's own rms."""

    order: ClassVar[float] = 1
    keeps_energy: ClassVar[bool] = False

    level_db: float

    def __call__(self, samples: torch.Tensor) -> torch.Tensor:
        limit = norms(samples)[:, None] * 10 ** (self.level_db / 20) / math.sqrt(samples.shape[-1])
        # A signal too faint to divide by has nothing to clip.
        relative = samples * (1 / torch.where(limit > torch.finfo(limit.dtype).tiny, limit, 1))
        return samples * power(relative).clamp_min(1).rsqrt()
