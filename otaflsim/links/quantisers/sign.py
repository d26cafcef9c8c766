"""The scaled-sign quantiser."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import np, torch
from otaflsim.links.costs import SIDE_BITS
from otaflsim.links.quantisers.base import Quantiser


class Sign(Quantiser):
    """Sends each value's sign in one bit, and the mean magnitude as their common scale.

    It is biased, so error feedback is on by default. Zero counts as positive.
    """

    widths: ClassVar[range] = range(1, 2)
    sends_scale: ClassVar[bool] = True

    def message_bits(self, size: int, bits: int) -> int:
        return size + SIDE_BITS

    def quantise(self, values: torch.Tensor, bits: int, draws: Draws) -> torch.Tensor:
        scale = values.abs().mean(-1, keepdim=True)
        return torch.where(values < 0, -scale, scale)

    def moments(self, values: np.ndarray, bits: int) -> tuple[np.ndarray, float]:
        return np.where(values < 0, -1, 1) * np.abs(values).mean(), 0.0
