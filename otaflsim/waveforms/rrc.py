"""Single-carrier pulses, shaped in frequency."""

from __future__ import annotations

import math

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.waveforms.base import Bank


class RootRaisedCosine(Bank):
    """Root-raised-cosine pulses on one carrier, circular over a block."""

    rolloff: float = Field(0.25, ge=0, le=1)
    """The roll-off factor, or excess bandwidth. The band is fixed, so the symbol rate falls by the
    factor 1 + rolloff."""

    def bins(self, symbols: int) -> int:
        return symbols + 2 * math.ceil(symbols * self.rolloff / 2)

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        aliases, weights = self._shape(symbols.shape[-1], symbols)
        return torch.fft.fft(symbols, norm="ortho").index_select(-1, aliases) * weights

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        aliases, weights = self._shape(symbols, bins)
        folded = bins.new_zeros(*bins.shape[:-1], symbols).index_add(-1, aliases, bins * weights)
        return torch.fft.ifft(folded, norm="ortho")

    def _shape(self, symbols: int, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return, for each bin, the DFT line that it repeats and the pulse's spectrum there."""
        bins = self.bins(symbols)
        frequency = torch.arange(bins) - bins // 2
        weights = torch.ones(bins, dtype=torch.float64)
        if self.rolloff:
            past_edge = (frequency.abs().double() / symbols - 0.5) / self.rolloff
            weights = torch.cos(math.pi / 2 * (past_edge + 0.5).clamp(0, 1))
        return (frequency % symbols).to(like.device), weights.to(like)
