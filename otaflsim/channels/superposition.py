"""The multiple-access channel: every client's signal through its own taps, summed.

Tap l delays a signal by ``(first_lag + l) · spacing`` samples. Outputs share the inputs' clock
and length: what arrives before the first sample or after the last is dropped.
"""

from __future__ import annotations

import math

from otaflsim.core.lazy import torch

_SHORTEST_SEGMENT = 1024


def frequency_response(gains: torch.Tensor, first_lag: int, bins: int) -> torch.Tensor:
    """Taps [..., L] to H [..., bins], lowest frequency first; [..., 1] where H is flat."""
    if gains.shape[-1] == 1 and first_lag == 0:
        return gains
    # Taps a whole block apart turn every bin alike.
    padded = torch.nn.functional.pad(gains, (0, -gains.shape[-1] % bins))
    circular = padded.unflatten(-1, (-1, bins)).sum(-2).roll(first_lag, -1)
    return torch.fft.fftshift(torch.fft.fft(circular), dim=-1)


def mix(spectra: torch.Tensor, response: torch.Tensor) -> torch.Tensor:
    """Spectra [n, blocks, K] through H [n, antennas, K or 1], summed to [antennas, blocks, K]."""
    if response.shape[-1] == 1:
        return torch.tensordot(response[..., 0], spectra, dims=([0], [0]))
    if response.shape[1] == 1:
        return (spectra * response).sum(0, keepdim=True)
    return torch.einsum("nbk,nak->abk", spectra, response)


def superpose(
    signals: torch.Tensor, gains: torch.Tensor, first_lag: int = 0, spacing: int = 1
) -> torch.Tensor:
    """Signals [n, T] through taps [n, antennas, L], summed to [antennas, T]."""
    taps = gains.shape[-1]
    if taps == 1 and first_lag == 0:
        return gains[..., 0].T @ signals
    size = _power_of_two(max(4 * taps, _SHORTEST_SEGMENT))
    step = size - taps + 1
    spectra = _segment_spectra(signals, taps, first_lag, spacing, step)
    mixed = mix(spectra, torch.fft.fft(gains, size).tile(spacing))
    return _outputs(mixed, taps, spacing, step).flatten(-2)[:, : signals.shape[-1]]


def convolve_circularly(
    signals: torch.Tensor, gains: torch.Tensor, first_lag: int, spacing: int
) -> torch.Tensor:
    """Each of ``signals`` [n, T] through its own taps, not summed: [n, antennas, T]."""
    if gains.shape[-1] == 1 and first_lag == 0:
        return gains * signals[:, None]
    response = frequency_response(gains, first_lag, signals.shape[-1] // spacing)
    spectra = torch.fft.fft(signals)[:, None] * torch.fft.ifftshift(response, dim=-1).tile(spacing)
    return torch.fft.ifft(spectra)


def superpose_varying(
    signals: torch.Tensor, gains: torch.Tensor, first_lag: int, spacing: int, step: int
) -> torch.Tensor:
    """As `superpose`, for taps [instants, n, antennas, L] that move linearly between instants.

    The instants start at the first sample, lie ``step · spacing`` samples apart, and number
    one more than the steps that cover the signals.
    """
    taps = gains.shape[-1]
    spectra = _segment_spectra(signals, taps, first_lag, spacing, step)
    response = torch.fft.fft(gains, spectra.shape[-1] // spacing).tile(spacing).movedim(0, 2)
    start, end = (
        _outputs((spectra[:, None] * edge).sum(0), taps, spacing, step)
        for edge in (response[:, :, :-1], response[:, :, 1:])
    )
    progress = torch.arange(step * spacing).to(signals.real) / (step * spacing)
    return (start + (end - start) * progress).flatten(-2)[:, : signals.shape[-1]]


def _segment_spectra(
    signals: torch.Tensor, taps: int, first_lag: int, spacing: int, step: int
) -> torch.Tensor:
    """Overlap-save: the spectrum [n, segments, size] of the input behind each step of output."""
    overlap, hop, length = (taps - 1) * spacing, step * spacing, signals.shape[-1]
    before = overlap + first_lag * spacing
    after = math.ceil(length / hop) * hop + overlap - length - before
    segments = torch.nn.functional.pad(signals, (before, after)).unfold(-1, hop + overlap, hop)
    return torch.fft.fft(segments, _power_of_two(step + taps - 1) * spacing)


def _outputs(spectra: torch.Tensor, taps: int, spacing: int, step: int) -> torch.Tensor:
    return torch.fft.ifft(spectra).narrow(-1, (taps - 1) * spacing, step * spacing)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
