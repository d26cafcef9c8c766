"""Differential privacy from the channel's own noise."""

from __future__ import annotations

import math

from pydantic import Field

from otaflsim.core.errors import warn
from otaflsim.core.lazy import torch
from otaflsim.core.settings import Settings
from otaflsim.links.costs import PRIVACY_COST
from otaflsim.links.scaling import PowerScale
from otaflsim.theory.privacy import gaussian_cost, gaussian_epsilon


class Privacy(Settings):
    """Bounds each upload, and fixes the shared scale by that bound instead of by the data."""

    clip_norm: float = Field(1.0, gt=0)
    """Longer uploads are shortened to this Euclidean norm."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The δ at which ε is stated."""

    def scale(self, size: int) -> PowerScale:
        """The scale that puts an upload of ``size`` entries and the longest norm at the budget."""
        return PowerScale(self.clip_norm / math.sqrt(size))

    def account(
        self, response: torch.Tensor, precoder: torch.Tensor, noise_rms: float, side_values: int
    ) -> dict[str, float]:
        """The Rényi cost Δ²/(2σ²) of the client and bin that all antennas together receive best."""
        if side_values:
            warn("link.privacy: side values are sent exactly, and ε does not cover them")
        gain = (response.abs().square().sum(1).sqrt() * precoder.detach().abs()).max()
        return {PRIVACY_COST: gaussian_cost(float(gain) * self.clip_norm, noise_rms / math.sqrt(2))}

    def epsilon(self, cost: float) -> float:
        """The ε of rounds whose costs add up to ``cost``."""
        return gaussian_epsilon(cost, self.delta)
