"""The receiver's analog-to-digital converter."""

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
    """An ADC, which quantises I and Q uniformly after the signals and the noise have added up.

    It runs at the oversampled rate. Its step follows each burst's rms, and minimises the MSE for a
    Gaussian input. Gradients pass through the step alone, since rounding has no gradient.
    """

    sides: ClassVar[tuple[Side, ...]] = ("receiver",)
    order: ClassVar[float] = 0
    reads_amplitude: ClassVar[bool] = False

    bits: int = Field(4, ge=1, le=16)
    """The resolution in bits, for each of I and Q."""

    def __call__(self, samples: torch.Tensor, burst: Burst, keys: Sequence[Key]) -> torch.Tensor:
        parts, half = torch.view_as_real(samples), 2 ** (self.bits - 1)
        deviation = norms(samples)[:, None, None] / math.sqrt(2 * samples.shape[-1])
        step = least_mse_step(self.bits) * deviation
        level = (parts / torch.where(step > 0, step, 1)).floor().clamp(-half, half - 1)
        return torch.view_as_complex((level + 0.5) * step)


@cache
def least_mse_step(bits: int) -> float:
    """Return the quantiser step of least MSE, in standard deviations of a Gaussian input.

    At this step, the error is orthogonal to the output.
    """
    from scipy import optimize, stats

    edges = np.arange(2 ** (bits - 1))

    def correlation(step: float) -> float:
        lower, levels = step * edges, step * (edges + 0.5)
        chance, mean = (-np.diff(f(lower), append=0) for f in (stats.norm.sf, stats.norm.pdf))
        return float(levels @ (mean - levels * chance))

    return float(optimize.brentq(correlation, 2 / 2**bits, 16 / 2**bits))
