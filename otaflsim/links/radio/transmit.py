"""A C kernel for the commonest transmitter, which has a carrier offset and a Rapp amplifier."""

from __future__ import annotations

import math
from ctypes import c_long, c_void_p
from functools import lru_cache
from pathlib import Path

from otaflsim.channels.superposition import OverlapSave
from otaflsim.core import native
from otaflsim.core.lazy import np, torch
from otaflsim.frontends.rapp import Rapp
from otaflsim.links.batch import Rows
from otaflsim.links.radio.hardware import Devices, Emission, root_energy
from otaflsim.waveforms import Frame

_VECTORISE = "-O3", "-ftree-vectorize", "-fno-math-errno"  # for the square roots


def radiate_with_kernel(
    devices: Devices, bins: torch.Tensor, rows: Rows, payload: Emission, layout: OverlapSave
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Compute `Devices.radiate` and ``layout.cut`` in one pass, or return None if it cannot."""
    inverse_level = _inverse_level(devices, payload)
    if inverse_level is None or inverse_level.requires_grad or bins.requires_grad:
        return None
    if not (bins.is_cpu and bins.dtype == torch.complex64):
        return None
    library = native.load(Path(__file__).with_suffix(".c"), *_VECTORISE)
    if isinstance(library, native.Unavailable):
        library.report("transmitter")
        return None

    frame, shape = payload.frame, (len(payload.draws.rounds), len(rows))
    blocks = _phases(bins, frame).expand(*shape, -1, -1, -1).contiguous()
    turns = devices.turn(rows, 1 / frame.bank.oversampling).expand(shape).contiguous()
    inverse_levels = inverse_level.float()[:, None].expand(shape).contiguous()
    segments = blocks.new_empty(*blocks.shape[:3], layout.count, layout.width)
    energy = blocks.new_zeros(*shape, 2, dtype=torch.float64)
    scratch = blocks.new_empty(frame.size + frame.duration(bins.shape[-2]) + 16)
    library.transmit(
        *map(c_long, (math.prod(shape), *blocks.shape[2:])),
        *map(c_long, (frame.prefix, frame.extra, frame.period)),
        *map(c_long, (layout.count, layout.width, layout.step, layout.before)),
        *(c_void_p(x.data_ptr()) for x in (blocks, turns, inverse_levels, segments, energy)),
        c_void_p(scratch.data_ptr()),
    )
    entered, left = energy.unbind(-1)
    kept = torch.where(entered > 0, left / entered, 1)
    return segments, root_energy(bins.flatten(2)) * kept.sqrt()


def _inverse_level(devices: Devices, payload: Emission) -> torch.Tensor | None:
    """Return 1/A [batch] of the amplifier, 0 without one, and None for any other transmitter."""
    stages = list(devices.hardware.transmitter.values())
    if devices.delay is not None or devices.hardware.impairments.clip_db is not None:
        return None
    if not stages:
        return torch.zeros(1)
    if len(stages) == 1 and type(stages[0]) is Rapp and stages[0].smoothness == 2:
        return 10 ** (-stages[0].backoff_db / 20) / payload.amplitude
    return None


def _phases(bins: torch.Tensor, frame: Frame) -> torch.Tensor:
    """Turn ``bins`` [..., blocks, K] into blocks in polyphase form [..., phases, blocks, size]."""
    factor = frame.bank.oversampling
    advances, bins = (
        torch.from_numpy(_polyphase_shifts(frame.bins, frame.size, factor)),
        bins.unsqueeze(-3),
    )
    spectrum = bins.new_empty(*bins.shape[:-3], factor, bins.shape[-2], frame.size)
    negative = frame.bins // 2
    above, guard, below = spectrum.split([frame.bins - negative, frame.guard, negative], -1)
    torch.mul(bins[..., negative:], advances[..., negative:], out=above)
    torch.mul(bins[..., :negative], advances[..., :negative], out=below)
    guard.zero_()
    return torch.fft.ifft(spectrum, norm="forward")


@lru_cache(maxsize=4)
def _polyphase_shifts(bins: int, size: int, factor: int) -> np.ndarray:
    """Compute the factors [phases, 1, K] that shift a block's bins to each polyphase component.

    They include the FFT's scale.
    """
    cycles = np.arange(factor)[:, None, None] * (np.arange(bins) - bins // 2) / (size * factor)
    return (np.exp(2j * np.pi * cycles) / math.sqrt(size * factor)).astype(np.complex64)
