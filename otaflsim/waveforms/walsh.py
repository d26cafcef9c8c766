"""Walsh functions, through the fast Hadamard transform."""

from __future__ import annotations

import math

from pydantic import field_validator

from otaflsim.core.lazy import torch
from otaflsim.waveforms.base import Bank
from otaflsim.waveforms.frame import to_bins, to_samples


class Walsh(Bank):
    """Walsh-Hadamard codes of ±1 chips, band-limited to the link's bandwidth."""

    @field_validator("block")
    @classmethod
    def _power_of_two(cls, block: int | None) -> int | None:
        if block is not None and block.bit_count() != 1:
            raise ValueError(f"walsh needs a power of two, such as {2 ** block.bit_length()}")
        return block

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        return to_bins(_hadamard(symbols))

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        return _hadamard(to_samples(bins))


def _hadamard(values: torch.Tensor) -> torch.Tensor:
    """Apply the orthonormal Hadamard transform in Sylvester's order, which is its own inverse."""
    size = values.shape[-1]
    for _ in range(size.bit_length() - 1):
        first, second = values[..., : size // 2], values[..., size // 2 :]
        values = torch.stack([first + second, first - second], -1).flatten(-2)
    return values / math.sqrt(size)
