"""QSGD, after Alistarh et al. (NeurIPS 2017, arXiv 1610.02132)."""

from __future__ import annotations

import math
from typing import ClassVar, Literal

from pydantic import Field

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import np, torch
from otaflsim.core.norms import norms
from otaflsim.links.costs import SIDE_BITS
from otaflsim.links.quantisers.base import Quantiser, nonzero, round_stochastically
from otaflsim.theory.digital import rounding_variance


class Qsgd(Quantiser):
    """Rounds stochastically to levels around zero, with a scale for each bucket of values.

    A value x becomes a whole number from −s to s whose mean is s·x/scale, with s = 2^(bits−1) − 1.
    So it needs 2 bits or more. The numbers are not entropy coded.
    """

    widths: ClassVar[range] = range(2, 33)
    is_biased: ClassVar[bool] = False
    sends_scale: ClassVar[bool] = True

    bucket: int | None = Field(512, ge=1)
    """The number of consecutive values that share a scale. With ``false``, all values share one."""
    norm: Literal["max", "l2"] = "max"
    """The norm that gives a bucket's scale. ``max`` is its largest magnitude, as in the paper's
    experiments. ``l2`` is its Euclidean norm, as in the paper's theory."""

    def message_bits(self, size: int, bits: int) -> int:
        return size * bits + math.ceil(size / (self.bucket or size)) * SIDE_BITS

    def quantise(self, values: torch.Tensor, bits: int, draws: Draws) -> torch.Tensor:
        steps = self._steps(values, bits)
        return round_stochastically(values / nonzero(steps), draws).mul_(steps)

    def moments(self, values: np.ndarray, bits: int) -> tuple[np.ndarray, float]:
        return values, rounding_variance(values, self._steps(torch.tensor(values), bits).numpy())

    def _steps(self, values: torch.Tensor, bits: int) -> torch.Tensor:
        """Return the distance between the levels, for each of ``values`` [..., size]."""
        size = values.shape[-1]
        length = min(self.bucket or size, size)
        buckets = torch.nn.functional.pad(values, (0, -size % length)).unflatten(-1, (-1, length))
        scales = buckets.abs().amax(-1) if self.norm == "max" else norms(buckets)
        return (scales / (2 ** (bits - 1) - 1)).repeat_interleave(length, -1)[..., :size]
