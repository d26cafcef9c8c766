"""Differential privacy from the channel's own noise."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pydantic import Field

from otaflsim.channels.base import Taps
from otaflsim.channels.superposition import frequency_response
from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.settings import Settings
from otaflsim.links.scaling import PowerScale
from otaflsim.theory.privacy import gaussian_cost, gaussian_epsilon
from otaflsim.waveforms import Frame


class Privacy(Settings):
    """Bounds each upload, and fixes the shared scale by that bound instead of by the data."""

    clip_norm: float = Field(1.0, gt=0)
    """Longer uploads are shortened to this Euclidean norm."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The δ at which ε is stated."""

    def scale(self, size: int, weights: Sequence[float] | None) -> PowerScale:
        """The scale that puts an upload of ``size`` entries and the longest norm at the budget."""
        return PowerScale(self.clip_norm / math.sqrt(size), weights)

    def cost(
        self,
        taps: Taps,
        frame: Frame,
        precoder: torch.Tensor,
        weights: Sequence[float] | None,
        noise_rms: float,
    ) -> float:
        """The Rényi cost Δ²/(2σ²), where Δ bounds what one client does to all received samples.

        ``precoder`` [N, K or 1] holds the largest magnitude that each client uses on each bin.
        """
        power = _power_gains(taps, frame, precoder)
        power = power * power.new_tensor(weights).square() if weights else power
        return gaussian_cost(math.sqrt(power.max()) * self.clip_norm, noise_rms / math.sqrt(2))

    def epsilon(self, cost: float) -> float:
        """The ε of rounds whose costs add up to ``cost``."""
        return gaussian_epsilon(cost, self.delta)


def refuse_side_values(count: int) -> None:
    """Exact values would tell the server about one client, whatever the noise."""
    if count:
        raise InputError(
            f"link.privacy: each client would also send {count} exact values, such as BatchNorm's "
            "statistics or a state dict's integers, which no noise protects; leave them out, "
            "or use a model and an algorithm that send none"
        )


def _power_gains(taps: Taps, frame: Frame, precoder: torch.Tensor) -> torch.Tensor:
    """For each client [N], a bound on the received energy over that of its symbols.

    Each block is heard as L − 1 samples of transient, and then as a periodic signal. The periodic
    part repeats some samples if the prefix is longer than the channel.
    """
    length = taps.gains.shape[-1]
    response = frame.in_use(frequency_response(taps.gains, taps.first_lag, frame.size))
    periods = math.ceil((frame.length + frame.extra - length + 1) / frame.size)
    steady = periods * (response.abs().square().sum(1) * precoder.square()).amax(1)
    if length == 1:
        return steady
    turns = torch.exp(2j * math.pi * torch.arange(length)[:, None] * frame.frequencies())
    transients = []
    for gains, weights in zip(taps.gains, precoder, strict=True):
        # Sample t holds taps 0 to t of this block, and the later taps of the block before.
        partial = (gains[..., None] * turns.conj()).cumsum(1)
        parts = torch.stack([partial, partial[:, -1:] - partial])[:, :, :-1] * turns[:-1] * weights
        norms = torch.linalg.eigvalsh(parts @ parts.mH)[..., -1].clamp_min(0).sqrt()
        transients.append(norms.sum(0).square().sum() / frame.size)
    return steady + torch.stack(transients)
