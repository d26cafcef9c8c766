"""Blocks in time: from symbols to bins to prefixed, oversampled samples, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from otaflsim.core.lazy import torch


class Isometry(Protocol):
    """What a frame needs of its `Bank`."""

    @property
    def oversampling(self) -> int: ...
    def bins(self, symbols: int) -> int: ...
    def spread(self, symbols: torch.Tensor) -> torch.Tensor: ...
    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor: ...


def to_bins(samples: torch.Tensor) -> torch.Tensor:
    """The unitary DFT along the last axis, lowest frequency first."""
    return torch.fft.fftshift(torch.fft.fft(samples, norm="ortho"), dim=-1)


def to_samples(bins: torch.Tensor) -> torch.Tensor:
    """The inverse of `to_bins`."""
    return torch.fft.ifft(torch.fft.ifftshift(bins, dim=-1), norm="ortho")


@dataclass(frozen=True)
class Frame:
    """A bank with its block length settled. Every step keeps energy, the prefix aside."""

    bank: Isometry
    """The waveforms, and their oversampling."""
    symbols: int
    """M, the symbols in a block."""
    prefix: int = 0
    """The cyclic prefix, in samples at the bandwidth."""
    advance: int = 0
    """How many of those samples early the receiver opens its window, to admit precursors."""

    @property
    def bins(self) -> int:
        """K, the bins in a block."""
        return self.bank.bins(self.symbols)

    @property
    def length(self) -> int:
        """Samples at the bandwidth in a block, prefix included."""
        return self.bins + self.prefix

    def blocks(self, symbols: int) -> int:
        """How many blocks carry that many symbols."""
        return -(-symbols // self.symbols)

    def frequencies(self) -> torch.Tensor:
        """The bins' frequencies [K], as fractions of the bandwidth."""
        return (torch.arange(self.bins, dtype=torch.float64) - self.bins // 2) / self.bins

    def synthesise(self, symbols: torch.Tensor) -> torch.Tensor:
        """The waveform [..., samples] that carries complex ``symbols`` [..., count]."""
        return self.modulate(self.spread(symbols))

    def matched_filter(self, samples: torch.Tensor, count: int) -> torch.Tensor:
        """The first ``count`` symbols that a waveform [..., samples] carries."""
        return self.despread(self.demodulate(samples), count)

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        """Symbols [..., count] to bins [..., blocks, K], the last block padded with zeros."""
        if padding := -symbols.shape[-1] % self.symbols:
            symbols = torch.cat([symbols, symbols.new_zeros(*symbols.shape[:-1], padding)], -1)
        return self.bank.spread(symbols.unflatten(-1, (-1, self.symbols)))

    def despread(self, bins: torch.Tensor, count: int) -> torch.Tensor:
        """Bins [..., blocks, K] to the first ``count`` symbols."""
        return self.bank.despread(bins, self.symbols).flatten(-2)[..., :count]

    def modulate(self, bins: torch.Tensor) -> torch.Tensor:
        """Bins [..., blocks, K] to samples [..., blocks · length · oversampling]."""
        factor, negative = self.bank.oversampling, self.bins // 2
        guard = bins.new_zeros(*bins.shape[:-1], self.bins * (factor - 1))
        spectrum = torch.cat([bins[..., negative:], guard, bins[..., :negative]], -1)
        samples = torch.fft.ifft(spectrum, norm="ortho")
        if self.prefix:
            periods, part = divmod(self.prefix, self.bins)
            tail = samples[..., (self.bins - part) * factor :]
            samples = torch.cat([tail, *[samples] * (periods + 1)], -1)
        return samples.flatten(-2)

    def demodulate(self, samples: torch.Tensor) -> torch.Tensor:
        """Samples to bins [..., blocks, K], dropping the prefix and what lies out of band."""
        factor, negative = self.bank.oversampling, self.bins // 2
        blocks = samples.unflatten(-1, (-1, self.length * factor))
        window = blocks.narrow(-1, (self.prefix - self.advance) * factor, self.bins * factor)
        if self.advance:
            window = window.roll(-self.advance * factor, -1)
        spectrum = torch.fft.fft(window, norm="ortho")
        below = spectrum[..., self.bins * factor - negative :]
        return torch.cat([below, spectrum[..., : self.bins - negative]], -1)
