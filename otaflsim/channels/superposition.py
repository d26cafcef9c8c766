"""The multiple-access channel: every client's signal through its own taps, summed.

Tap l delays a signal by ``(first_lag + l) · spacing`` samples. Outputs share the inputs' clock
and length: what arrives before the first sample or after the last is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from otaflsim.core.lazy import np, torch

_SHORTEST_SEGMENT = 1024
_LARGEST_MATRIX = 2**16  # up to here, one product is quicker than an FFT with its copies


def frequency_response(gains: torch.Tensor, first_lag: int, bins: int) -> torch.Tensor:
    """Compute H [..., bins] from taps [..., L], with the lowest frequency first.

    The result is [..., 1] if H is flat.
    """
    if gains.shape[-1] == 1 and first_lag == 0:
        return gains
    if gains.is_cpu and gains.shape[-1] * bins <= _LARGEST_MATRIX:
        return gains @ torch.from_numpy(_dft(gains.shape[-1], first_lag, bins)).to(gains)
    # Taps that are a whole block apart have the same phase on every bin, so they are added first.
    padded = torch.nn.functional.pad(gains, (0, -gains.shape[-1] % bins))
    circular = padded.unflatten(-1, (-1, bins)).sum(-2).roll(first_lag, -1)
    return torch.fft.fftshift(torch.fft.fft(circular), dim=-1)


@lru_cache(maxsize=16)
def _dft(taps: int, first_lag: int, bins: int) -> np.ndarray:
    turns = np.outer(first_lag + np.arange(taps), np.arange(bins) - bins // 2) % bins
    return np.exp(-2j * np.pi / bins * turns)


def combine(response: torch.Tensor, combiner: torch.Tensor) -> torch.Tensor:
    """Add H [..., n, antennas, K] over the antennas, weighted by ``combiner`` [..., antennas, K].

    Either last axis may be 1. The result is [..., n, K].
    """
    if response.shape[-1] == 1:
        return response[..., 0] @ combiner
    (first, weight), *rest = zip(response.unbind(-2), combiner.split(1, -2), strict=True)
    total = first * weight
    for own, weight in rest:
        total.addcmul_(own, weight)
    return total


def mix(spectra: torch.Tensor, response: torch.Tensor) -> torch.Tensor:
    """Pass spectra [..., n, blocks, K] through H [..., n, antennas, K or 1], and add the clients.

    The result is [..., antennas, blocks, K].
    """
    if response.shape[-1] == 1:
        return (response[..., 0].mT @ spectra.flatten(-2)).unflatten(-1, spectra.shape[-2:])
    if response.shape[-2] == 1:
        return _summed((spectra * response).movedim(-3, 0)).unsqueeze(-3)
    return torch.einsum("...nbk,...nak->...abk", spectra, response)


@dataclass(frozen=True)
class Superposed:
    """The signal at the antennas before its last linear step.

    Several of these can be added first, so that the step is taken only once.
    """

    terms: torch.Tensor
    finish: Callable[[torch.Tensor], torch.Tensor]
    """The last step, which turns `terms`, or a sum of them, into samples [antennas, T]."""

    def samples(self) -> torch.Tensor:
        return self.finish(self.terms)


def superpose(
    signals: torch.Tensor, gains: torch.Tensor, first_lag: int = 0, spacing: int = 1
) -> torch.Tensor:
    """Pass signals [n, T] through taps [n, antennas, L], and sum them to [antennas, T]."""
    layout = OverlapSave(gains.shape[-1], first_lag, spacing, signals.shape[-1])
    return layout.finish(mix(*layout.spectra(layout.cut(signals), gains)))


class OverlapSave:
    """The overlap-save convolution of signals of ``length`` samples with static taps.

    The taps never mix two polyphase components of an oversampled signal. So each component is
    convolved by itself, with FFTs that fit the cache. A single tap needs no FFT, and a component is
    then one segment.
    """

    def __init__(self, taps: int, first_lag: int, spacing: int, length: int) -> None:
        self._taps, self._spacing, self._length = taps, spacing, length
        self._is_flat, each = taps == 1 and first_lag == 0, -(-length // spacing)
        width = min(max(4 * taps, _SHORTEST_SEGMENT), each + taps - 1)
        self.width = each if self._is_flat else _power_of_two(width)
        self.step, self.before = self.width - taps + 1, taps - 1 + first_lag
        """Segment s starts at the sample s·step − before of its polyphase component."""
        self.count = -(-each // self.step)

    def cut(self, signals: torch.Tensor) -> torch.Tensor:
        """Cut ``signals`` [..., T] into segments [..., spacing, count, width]."""
        if not self._is_flat or self._length % self._spacing:
            whole = ((self.count - 1) * self.step + self.width) * self._spacing
            before = self.before * self._spacing
            signals = torch.nn.functional.pad(signals, (before, whole - before - self._length))
        return signals.unflatten(-1, (-1, self._spacing)).mT.unfold(-1, self.width, self.step)

    def spectra(
        self, segments: torch.Tensor, gains: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Transform n clients' ``segments`` and taps [..., n, antennas, L] for `mix`."""
        if self._is_flat:
            return segments[..., 0, :].mT, gains
        return torch.fft.fft(segments.flatten(-3, -2)), torch.fft.fft(gains, self.width)

    def finish(self, terms: torch.Tensor) -> torch.Tensor:
        """Turn the output of `mix` for the `spectra` into samples [..., antennas, T]."""
        if not self._is_flat:
            outputs = _outputs(terms, self._taps, 1, self.step)
            terms = outputs.unflatten(-2, (self._spacing, -1)).flatten(-2).mT
        return terms.flatten(-2)[..., : self._length]


def convolve_circularly(
    signals: torch.Tensor, gains: torch.Tensor, first_lag: int, spacing: int
) -> torch.Tensor:
    """Pass each of ``signals`` [..., T] through its own taps, giving [..., antennas, T]."""
    if gains.shape[-1] == 1 and first_lag == 0:
        return gains * signals.unsqueeze(-2)
    response = frequency_response(gains, first_lag, signals.shape[-1] // spacing)
    response = torch.fft.ifftshift(response, dim=-1).tile(spacing)
    return torch.fft.ifft(torch.fft.fft(signals).unsqueeze(-2) * response)


def through_varying(
    signals: torch.Tensor, gains: torch.Tensor, first_lag: int, spacing: int, step: int
) -> Superposed:
    """Superpose signals through taps [instants, n, antennas, L], interpolated linearly in time.

    The instants start at the first sample, lie ``step · spacing`` samples apart, and number
    one more than the steps that cover the signals.
    """
    taps, length = gains.shape[-1], signals.shape[-1]
    spectra = _segment_spectra(signals, taps, first_lag, spacing, step)
    response = torch.fft.fft(gains, spectra.shape[-1] // spacing).movedim(0, 2)
    # The response repeats across the oversampled band.
    edges = torch.stack([response[:, :, :-1], response[:, :, 1:]], 1)[..., None, :]
    terms = _summed(spectra.unflatten(-1, (spacing, -1))[:, None, None] * edges).flatten(-2)

    def finish(total: torch.Tensor) -> torch.Tensor:
        start, end = _outputs(total, taps, spacing, step)
        progress = torch.arange(step * spacing).to(start.real) / (step * spacing)
        return (start + (end - start) * progress).flatten(-2)[:, :length]

    return Superposed(terms, finish)


def _summed(rows: torch.Tensor) -> torch.Tensor:
    return rows[0] if len(rows) == 1 else rows.sum(0)


def _segment_spectra(
    signals: torch.Tensor, taps: int, first_lag: int, spacing: int, step: int
) -> torch.Tensor:
    """Compute the overlap-save spectra [n, segments, size], one for each ``step`` of output."""
    overlap, hop, length = (taps - 1) * spacing, step * spacing, signals.shape[-1]
    before = overlap + first_lag * spacing
    after = math.ceil(length / hop) * hop + overlap - length - before
    segments = torch.nn.functional.pad(signals, (before, after)).unfold(-1, hop + overlap, hop)
    return torch.fft.fft(segments, _power_of_two(step + taps - 1) * spacing)


def _outputs(spectra: torch.Tensor, taps: int, spacing: int, step: int) -> torch.Tensor:
    return torch.fft.ifft(spectra).narrow(-1, (taps - 1) * spacing, step * spacing)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
