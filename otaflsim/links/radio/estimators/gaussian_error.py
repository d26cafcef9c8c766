"""Channel estimates with Gaussian errors of a fixed relative power."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from otaflsim.core.lazy import torch
from otaflsim.links.radio.estimators.base import Estimate, Estimator, Sounding


@dataclass(frozen=True)
class GaussianError(Estimator):
    """Estimates Ĥ = √(1 − ε)·H + √ε·E, where E has H's mean power, spread evenly over the taps."""

    share: float
    """The fraction ε of the estimate's power that is error."""

    def estimate_paths(
        self, gains: torch.Tensor, power: torch.Tensor, noise: torch.Tensor, error: torch.Tensor
    ) -> torch.Tensor:
        return math.sqrt(1 - self.share) * gains + (self.share * power).sqrt() * error

    def estimates(self, sounding: Sounding, instants: Sequence[int]) -> Iterator[Estimate]:
        fading, [exact] = sounding.fading, super().estimates(sounding, instants)
        spread = (self.share * exact.powers / fading.length).sqrt()[..., None]
        normals = fading.draws("csi", *sounding.purpose).complex_normal(*exact.gains.shape[2:])
        gains = math.sqrt(1 - self.share) * exact.gains + normals * spread
        slope = torch.full_like(exact.powers, math.sqrt(1 - self.share))
        yield Estimate(gains, exact.first_lag, exact.powers, self.share, slope)
