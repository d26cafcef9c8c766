"""OFDM."""

from __future__ import annotations

from otaflsim.core.lazy import torch
from otaflsim.waveforms.base import Bank


class Ofdm(Bank):
    """OFDM, which puts one symbol on each subcarrier."""

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        return symbols

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        return bins
