"""The receiver's converter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import ClassVar

from pydantic import Field

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.norms import norms
from otaflsim.frontends.base import Burst, FrontEnd, Side


class Adc(FrontEnd):
    """Uniform quantisers on I and Q at the oversampled rate, after the sum and the noise.

    The step follows each burst's rms, and is the one of least MSE for a Gaussian input. Gradients
    pass through that step alone, since rounding has none.
    """

    sides: ClassVar[tuple[Side, ...]] = ("receiver",)
    order: ClassVar[float] = 0
    reads_amplitude: ClassVar[bool] = False

    bits: int = Field(4, ge=1, le=16)
    """For each of I and Q."""

    def __call__(self, samples: torch.Tensor, burst: Burst, keys: Sequence[Key]) -> torch.Tensor:
        parts, half = torch.view_as_real(samples), 2 ** (self.bits - 1)
        deviation = norms(samples)[:, None, None] / math.sqrt(2 * samples.shape[-1])
        step = least_mse_step(self.bits) * deviation
        level = (parts / torch.where(step > 0, step, 1)).floor().clamp(-half, half - 1)
        return torch.view_as_complex((level + 0.5) * step)


@cache
def least_mse_step(bits: int) -> float:
    """In standard deviations of a Gaussian input. At it, the error is orthogonal to the output."""
    from scipy import optimize, stats

    edges = np.arange(2 ** (bits - 1))

    def correlation(step: float) -> float:
        lower, levels = step * edges, step * (edges + 0.5)
        chance, mean = (-np.diff(f(lower), append=0) for f in (stats.norm.sf, stats.norm.pdf))
        return float(levels @ (mean - levels * chance))

    return float(optimize.brentq(correlation, 2 / 2**bits, 16 / 2**bits))
