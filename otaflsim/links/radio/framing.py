"""The block layout that a channel needs, for the over-the-air and the digital links alike."""

from __future__ import annotations

from otaflsim.channels.base import Taps
from otaflsim.core.errors import InputError, warn
from otaflsim.core.lazy import torch
from otaflsim.waveforms import Bank, Frame

_STRAY_ENERGY = 0.01  # the fraction of tap energy that a standard's prefix may miss unreported


def delay_spread(taps: Taps, slack: int) -> tuple[int, int]:
    """Return how many samples early and late a signal arrives, with offsets up to ``slack``."""
    last_lag = taps.first_lag + taps.gains.shape[-1] - 1
    return max(0, -taps.first_lag) + slack, max(0, last_lag) + slack


def frame_for(bank: Bank, taps: Taps, slack: int = 0, refusal: str | None = None) -> Frame:
    """Lay out the blocks for these taps, and for timing offsets of ``slack`` samples.

    If ``refusal`` is given, a prefix that is too short is an error, and ``refusal`` ends its
    message. Otherwise it draws at most a warning.
    """
    early, late = delay_spread(taps, slack)
    frame = bank.frame(early, late)
    if frame.prefix >= early + late:
        return frame
    is_standard = bank.standard_numerology is not None
    key = f"link.waveform: {bank.name}'s prefix of" if is_standard else "link.waveform.prefix:"
    problem = f"{key} {frame.prefix} is shorter than the channel's {early + late}"
    if refusal:
        raise InputError(problem + refusal)
    if not is_standard:
        warn(f"{problem}, so blocks interfere")
    elif (_stray_energy(taps, frame, slack) > _STRAY_ENERGY).any():
        warn(f"{problem}, and misses over 1% of its energy; a lower spacing_khz lengthens it")
    return frame


def _stray_energy(taps: Taps, frame: Frame, slack: int) -> torch.Tensor:
    """Compute each round's share of the clients' tap energy that the prefix may miss."""
    lags = taps.first_lag + torch.arange(taps.gains.shape[-1]) + frame.advance
    energy = taps.gains.abs().square().sum((-3, -2))
    return energy[..., (lags < slack) | (lags > frame.prefix - slack)].sum(-1) / energy.sum(-1)
