"""DFT-spread OFDM."""

from __future__ import annotations

from otaflsim.core.lazy import torch
from otaflsim.waveforms.base import Bank
from otaflsim.waveforms.frame import to_bins, to_samples


class DftSpread(Bank):
    """DFT-spread OFDM, in which a DFT before the OFDM modulator gives a single-carrier signal.

    It lowers the peak power of sign votes, but not that of analog gradients.
    """

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        return to_bins(symbols)

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        return to_samples(bins)
