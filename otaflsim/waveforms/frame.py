"""The layout of blocks in time, and the steps between symbols, bins and oversampled samples."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from otaflsim.core.lazy import torch


class Isometry(Protocol):
    """The part of the `Bank` interface that a frame uses."""

    @property
    def oversampling(self) -> int: ...
    def bins(self, symbols: int) -> int: ...
    def spread(self, symbols: torch.Tensor) -> torch.Tensor: ...
    def despread(self, bins: torch.Tensor, symbols: int) -> torch.Tensor: ...


def to_bins(samples: torch.Tensor) -> torch.Tensor:
    """Apply the unitary DFT along the last axis, and put the lowest frequency first."""
    return torch.fft.fftshift(torch.fft.fft(samples, norm="ortho"), dim=-1)


def to_samples(bins: torch.Tensor) -> torch.Tensor:
    """Convert bins to samples along the last axis, which inverts `to_bins`."""
    return torch.fft.ifft(torch.fft.ifftshift(bins, dim=-1), norm="ortho")


@dataclass(frozen=True)
class Frame:
    """A bank of waveforms with a fixed block length, cyclic prefix and guard band.

    Every step preserves energy, apart from the prefix. Lengths are in samples at a rate equal to
    the bandwidth, before oversampling.
    """

    bank: Isometry
    """The bank of waveforms, which also gives the oversampling."""
    symbols: int
    """The number of symbols in a block, M."""
    prefix: int = 0
    """The length of the cyclic prefix, in samples."""
    advance: int = 0
    """The number of samples by which the receiver opens its window early, to admit precursors."""
    guard: int = 0
    """The number of bins that are left empty, half at each edge of the band."""
    extra: int = 0
    """The number of samples by which the prefix is longer on the first of every `period` blocks."""
    period: int = 1
    """The number of blocks from one longer prefix to the next."""

    @cached_property
    def bins(self) -> int:
        """The number of bins that a block uses, K."""
        return self.bank.bins(self.symbols)

    @cached_property
    def size(self) -> int:
        """The number of bins in the whole band, which equals a block's samples without prefix."""
        return self.bins + self.guard

    @property
    def length(self) -> int:
        """The number of samples in a block, with its prefix but without `extra`."""
        return self.size + self.prefix

    def blocks(self, symbols: int) -> int:
        """Return the number of blocks that carry this many ``symbols``."""
        return -(-symbols // self.symbols)

    def duration(self, blocks: int) -> int:
        """Return the number of samples, before oversampling, in the first ``blocks`` blocks."""
        return blocks * self.length + -(-blocks // self.period) * self.extra

    def blocks_in(self, samples: int) -> int:
        """Return the number of blocks in an oversampled waveform of this many ``samples``."""
        periods, rest = divmod(samples // self.bank.oversampling, self.duration(self.period))
        return periods * self.period + max(rest - self.extra, 0) // self.length

    def in_use(self, bins: torch.Tensor) -> torch.Tensor:
        """Remove the guard bins from ``bins`` [..., size]. An input [..., 1] is left as it is."""
        if bins.shape[-1] == 1:
            return bins
        return bins.narrow(-1, self.size // 2 - self.bins // 2, self.bins)

    def frequencies(self) -> torch.Tensor:
        """Return the bins' frequencies [K], as fractions of the bandwidth."""
        return (torch.arange(self.bins, dtype=torch.float64) - self.bins // 2) / self.size

    def synthesise(self, symbols: torch.Tensor) -> torch.Tensor:
        """Return the waveform [..., samples] that carries complex ``symbols`` [..., count]."""
        return self.modulate(self.spread(symbols))

    def matched_filter(self, samples: torch.Tensor, count: int) -> torch.Tensor:
        """Recover the first ``count`` symbols from a waveform [..., samples]."""
        return self.despread(self.demodulate(samples), count)

    def spread(self, symbols: torch.Tensor) -> torch.Tensor:
        """Map symbols [..., count] to bins [..., blocks, K], padding the last block with zeros."""
        if padding := -symbols.shape[-1] % self.symbols:
            symbols = torch.cat([symbols, symbols.new_zeros(*symbols.shape[:-1], padding)], -1)
        return self.bank.spread(symbols.unflatten(-1, (-1, self.symbols)))

    def despread(self, bins: torch.Tensor, count: int) -> torch.Tensor:
        """Recover the first ``count`` symbols from bins [..., blocks, K]."""
        return self.bank.despread(bins, self.symbols).flatten(-2)[..., :count]

    def modulate(self, bins: torch.Tensor) -> torch.Tensor:
        """Convert bins [..., blocks, K] to samples [..., duration · oversampling]."""
        factor, negative = self.bank.oversampling, self.bins // 2
        empty = bins.new_zeros(*bins.shape[:-1], self.size * factor - self.bins)
        spectrum = torch.cat([bins[..., negative:], empty, bins[..., :negative]], -1)
        blocks = torch.fft.ifft(spectrum, norm="ortho")
        if self.prefix:
            periods, part = divmod(self.prefix, self.size)
            tail = blocks[..., (self.size - part) * factor :]
            blocks = torch.cat([tail, *[blocks] * (periods + 1)], -1)
        if not self.extra:
            return blocks.flatten(-2)
        before = slice((self.size - self.extra) * factor, self.size * factor)
        runs = ((run[..., 0, before], run.flatten(-2)) for run in blocks.split(self.period, -2))
        return torch.cat([part for run in runs for part in run], -1)

    def demodulate(self, samples: torch.Tensor) -> torch.Tensor:
        """Convert samples to bins [..., blocks, K], dropping the prefix and all out of band."""
        factor, negative = self.bank.oversampling, self.bins // 2
        if self.extra:
            runs = samples.split(self.duration(self.period) * factor, -1)
            samples = torch.cat([run[..., self.extra * factor :] for run in runs], -1)
        blocks = samples.unflatten(-1, (-1, self.length * factor))
        window = blocks.narrow(-1, (self.prefix - self.advance) * factor, self.size * factor)
        if self.advance:
            window = window.roll(-self.advance * factor, -1)
        spectrum = torch.fft.fft(window, norm="ortho")
        below = spectrum[..., self.size * factor - negative :]
        return torch.cat([below, spectrum[..., : self.bins - negative]], -1)
