"""Stochastic rounding within a row's range, for the digital uplink and downlink alike."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import np, torch
from otaflsim.links.costs import SIDE_BITS
from otaflsim.links.quantisers.base import Quantiser, nonzero, round_stochastically
from otaflsim.theory.digital import rounding_variance


class Uniform(Quantiser):
    """Rounds stochastically to 2^bits even levels between the least and the greatest value.

    Those two values are sent exactly.
    """

    is_biased: ClassVar[bool] = False
    sends_scale: ClassVar[bool] = True

    def message_bits(self, size: int, bits: int) -> int:
        return size * bits + 2 * SIDE_BITS

    def quantise(self, values: torch.Tensor, bits: int, draws: Draws) -> torch.Tensor:
        low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        step = (high - low) / (2**bits - 1)
        return round_stochastically((values - low) / nonzero(step), draws).mul_(step).add_(low)

    def moments(self, values: np.ndarray, bits: int) -> tuple[np.ndarray, float]:
        return values, rounding_variance(values - values.min(), np.ptp(values) / (2**bits - 1))
