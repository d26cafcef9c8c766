"""The DCT-II basis, through an FFT of twice the length."""

from __future__ import annotations

import math

from otaflsim.core.lazy import torch
from otaflsim.waveforms.base import Bank
from otaflsim.waveforms.frame import to_bins, to_samples


class Cosine(Bank):
    """The cosines of the DCT-II basis, whose frequencies are half a cycle per block apart."""

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        size = symbols.shape[-1]
        weights = _weights(size).to(symbols)
        # A cosine is the sum of two exponentials that turn in opposite directions.
        rising = torch.fft.ifft(symbols * weights, 2 * size, norm="forward")
        falling = torch.fft.fft(symbols * weights.conj(), 2 * size)
        return to_bins(rising[..., :size] + falling[..., :size])

    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor:
        samples = to_samples(bins)
        mirrored = torch.fft.fft(torch.cat([samples, samples.flip(-1)], -1))
        return mirrored[..., :symbols] * _weights(symbols).to(bins).conj()


def _weights(size: int) -> torch.Tensor:
    """Return half of each cosine's amplitude, with the phase of its half-sample shift."""
    order = torch.arange(size, dtype=torch.float64)
    weights = torch.exp(0.5j * math.pi * order / size) / math.sqrt(2 * size)
    weights[0] /= math.sqrt(2)
    return weights
