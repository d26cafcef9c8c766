"""DFT-spread OFDM."""

from __future__ import annotations

from otaflsim.core.lazy import torch
from otaflsim.waveforms.base import Bank
from otaflsim.waveforms.frame import to_bins, to_samples


class DftSpread(Bank):
    """A DFT ahead of OFDM, which makes one carrier: lower peaks for votes, not for gradients."""

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        return to_bins(symbols)

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        return to_samples(bins)
