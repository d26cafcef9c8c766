"""The timing offset of a client whose clock is early or late."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.frontends.stage import Stage


@dataclass(frozen=True)
class Delay(Stage):
    """Delays each client's signal by a whole number of samples: y[t] = x[t − τ]."""

    order: ClassVar[float] = 2

    samples: list[int]
    """Each client's delay τ in samples, which may be negative."""

    def __call__(self, samples: torch.Tensor) -> torch.Tensor:
        pairs = zip(samples, self.samples, strict=True)
        return torch.stack([torch.nn.functional.pad(signal, (by, -by)) for signal, by in pairs])
