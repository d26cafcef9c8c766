"""Orthogonal chirps, through the discrete Fresnel transform."""

from __future__ import annotations

import math

from otaflsim.core.lazy import torch
from otaflsim.waveforms.base import Bank
from otaflsim.waveforms.frame import to_bins, to_samples


class Chirp(Bank):
    """Orthogonal chirps, which are cyclic shifts of a chirp that sweeps the band once a block."""

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        return to_bins(symbols) * _spectrum(symbols.shape[-1]).to(symbols)

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        return to_samples(bins * _spectrum(symbols).to(bins).conj())


def _spectrum(size: int) -> torch.Tensor:
    frequency = torch.arange(size) - size // 2
    return torch.exp(-1j * math.pi * (frequency**2 % (2 * size)).double() / size)
