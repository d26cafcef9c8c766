"""COTAF under fading, after Sery, Shlezinger, Cohen and Eldar (2021)."""

from __future__ import annotations

import math
from typing import ClassVar

from pydantic import Field

from otaflsim.core.lazy import np, torch
from otaflsim.links.fading import is_flat_rayleigh
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.scheme import Scheme
from otaflsim.links.schemes.inversion import above, invert, truncated
from otaflsim.theory import aggregation


class Cotaf(Scheme):
    """Clients above a threshold invert down to it, and the server averages those it heard.

    The precoding factor that follows the size of the updates is the shared scale. Under error
    feedback the server divides by N.
    """

    defers_silent_bins: ClassVar[bool] = True

    threshold: float = Field(0.1, gt=0, le=10)
    """h_min², as a fraction of E|H|². Use 1 on a constant channel."""

    def plan(self, csi: Csi) -> Plan:
        response, amplitude = csi.response[:, 0], math.sqrt(self.threshold)
        active = above(response.abs().square(), self.threshold)
        heard = active.double().sum(0, keepdim=True)
        divisor = torch.full_like(heard, len(active)) if csi.error_feedback else heard.clamp_min(1)
        combiner = (heard > 0) / (divisor * amplitude)
        return Plan(invert(response, active, amplitude), combiner, truncated(active))

    def closed_form_mse(self, updates: np.ndarray) -> float | None:
        impaired = self.impairments.csi_error or self.impairments.phase
        if impaired or not is_flat_rayleigh(self.channel, self.grid(population=len(updates))):
            return None
        noise = aggregation.noise_variance(updates, self.antenna_noise.power) / self.threshold
        return aggregation.subset_mse(updates, math.exp(-self.threshold), shared_noise=noise)
