"""Differential privacy from the channel's own noise."""

from __future__ import annotations

import math
from dataclasses import replace

from pydantic import Field

from otaflsim.channels.superposition import frequency_response
from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.settings import Settings
from otaflsim.links.batch import unbatch
from otaflsim.links.costs import PRIVACY_COST
from otaflsim.links.stages.scaling import Bounded
from otaflsim.links.state import Memory
from otaflsim.links.transport import AirReport, BatchReception, Slot, Transport
from otaflsim.theory.privacy import gaussian_cost, gaussian_epsilon
from otaflsim.waveforms import Frame


class Privacy(Settings):
    """Differential privacy from the channel's noise.

    Each upload is clipped to a norm. That norm, and not the data, sets the shared scale.
    """

    clip_norm: float = Field(1.0, gt=0)
    """The clipping norm. An upload with a larger Euclidean norm is scaled down to it."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The δ of (ε, δ)-differential privacy, at which ε is stated."""

    def epsilon(self, cost: float) -> float:
        """Return the ε of rounds whose Rényi costs add up to ``cost``."""
        return gaussian_epsilon(cost, self.delta)


class Private(Bounded):
    """The stage that clips the uploads, and charges the Rényi privacy cost Δ²/(2σ²).

    The sensitivity Δ bounds one client's effect on all received samples. Each attacker that
    overhears that client may change its own signal by twice its bound, which adds to Δ.
    """

    def __init__(self, privacy: Privacy, inner: Transport, slot: Slot, memory: Memory) -> None:
        super().__init__(privacy.clip_norm / math.sqrt(slot.size), inner, slot, memory)
        self._clip_norm = privacy.clip_norm

    def close(self, side_values: int) -> BatchReception:
        _refuse_side_values(side_values)
        received, slot = self.inner.close(side_values), self.slot
        assert received.air
        reach = self._clip_norm * _power_gains(received.air).sqrt()
        reach = reach if slot.factors is None else reach * slot.factors.detach()
        overhears = torch.tensor([client < slot.eavesdroppers for client in slot.senders])
        sensitivity = (reach * ~overhears).amax(1) + 2 * (reach * overhears).sum(1)
        cost = gaussian_cost(sensitivity, received.air.noise_rms / math.sqrt(2))
        return replace(received, extras=received.extras | {PRIVACY_COST: cost})


def _refuse_side_values(count: int) -> None:
    """Raise `InputError` for exact side values, which no noise would protect."""
    if count:
        raise InputError(
            f"link.privacy: each client would also send {count} exact values, such as BatchNorm's "
            "statistics or a state dict's integers, which no noise protects; leave them out, "
            "or use a model and an algorithm that send none"
        )


def _power_gains(air: AirReport) -> torch.Tensor:
    """Bound each client's received energy over that of its symbols, [batch, N].

    Each block arrives as L − 1 samples of transient, and then as a periodic signal. The periodic
    part repeats some samples if the prefix is longer than the channel.
    """
    taps, frame, precoder = air.taps, air.frame, air.precoder.abs().amax(-2)
    length = taps.gains.shape[-1]
    response = frame.in_use(frequency_response(taps.gains, taps.first_lag, frame.size))
    periods = math.ceil((frame.length + frame.extra - length + 1) / frame.size)
    steady = periods * (response.abs().square().sum(-2) * precoder.square()).amax(-1)
    if length == 1:
        return steady
    rounds = zip(taps.gains, unbatch(precoder, len(steady)), strict=True)
    transients = [_transient(*own, frame) for both in rounds for own in zip(*both, strict=True)]
    return steady + torch.stack(transients).view_as(steady)


def _transient(gains: torch.Tensor, precoder: torch.Tensor, frame: Frame) -> torch.Tensor:
    """Bound the transient's energy for one client's taps [antennas, L] and precoder [K or 1]."""
    turns = torch.exp(2j * math.pi * torch.arange(gains.shape[-1])[:, None] * frame.frequencies())
    # Sample t holds taps 0 to t of this block, and the later taps of the block before.
    partial = (gains[..., None] * turns.conj()).cumsum(1)
    parts = torch.stack([partial, partial[:, -1:] - partial])[:, :, :-1] * turns[:-1] * precoder
    norms = torch.linalg.eigvalsh(parts @ parts.mH)[..., -1].clamp_min(0).sqrt()
    return norms.sum(0).square().sum() / frame.size
