"""White Gaussian noise, added to waveforms a few blocks at a time to stay within the cache."""

from __future__ import annotations

from functools import lru_cache
from itertools import product

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import torch
from otaflsim.core.transfer import empty
from otaflsim.waveforms import Frame

_SAMPLES = 2**16


def blocks_in_a_piece(frame: Frame) -> int:
    return frame.period * max(
        1, _SAMPLES // (frame.duration(frame.period) * frame.bank.oversampling)
    )


def through_noise(
    frame: Frame, bins: torch.Tensor, rms: torch.Tensor, draws: Draws
) -> torch.Tensor:
    """Compute ``demodulate(modulate(bins) + rms · noise)`` for CPU ``bins`` [batch, blocks, K]."""
    blocks, factor = bins.shape[1], frame.bank.oversampling
    pieces = max(1, round(blocks / blocks_in_a_piece(frame)))
    step = frame.period * -(-blocks // (pieces * frame.period))
    received, total = empty(bins, *bins.shape), frame.duration(blocks) * factor
    together, rms = max(1, _SAMPLES // total), rms.expand(len(bins))[:, None, None]
    is_of_rounds = len(draws.rounds) > 1  # else the members are runs, which share their draws
    for member, first in product(range(0, len(bins), together), range(0, blocks, step)):
        rounds, start = slice(member, member + together), frame.duration(first) * factor
        samples = frame.modulate(bins[rounds, first : first + step])
        part = range(start, start + samples.shape[1])
        noise = _noise(
            Draws(draws.key, draws.rounds[rounds]) if is_of_rounds else draws, total, part
        )
        torch.view_as_real(samples).addcmul_(torch.view_as_real(noise.to(bins)), rms[rounds])
        received[rounds, first : first + step] = frame.demodulate(samples)
    return received


@lru_cache(maxsize=8)
def _noise(draws: Draws, total: int, part: range) -> torch.Tensor:
    """Draw the samples ``part`` of a noise waveform of ``total`` samples.

    The result is cached. Sweep points that run in lockstep share a seed, and so ask for the same
    pieces one after another.
    """
    return draws.noise(total, torch.device("cpu"), part)
