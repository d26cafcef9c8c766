"""COTAF under fading, after Sery, Shlezinger, Cohen and Eldar (2021)."""

from __future__ import annotations

import math
from typing import ClassVar

from pydantic import Field

from otaflsim.core.lazy import np
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.radio.fading import is_flat_rayleigh
from otaflsim.links.scheme import Scheme
from otaflsim.links.schemes.inversion import above, invert, truncated
from otaflsim.theory import aggregation


class Cotaf(Scheme):
    """Clients above a gain threshold invert their channels, and the server averages those who sent.

    Every sender arrives at the threshold's amplitude. COTAF's precoding factor, which follows the
    size of the updates, is the link's shared scale. Under error feedback the server divides by all
    N clients.
    """

    takes_batches: ClassVar[bool] = True
    defers_silent_bins: ClassVar[bool] = True

    threshold: float = Field(0.1, gt=0, le=10)
    """The threshold h_min² on |H|², as a fraction of E|H|². Use 1 on a constant channel."""

    def plan(self, csi: Csi) -> Plan:
        response, amplitude = csi.response[..., 0, :], math.sqrt(self.threshold)
        active = above(response.abs().square(), self.threshold)
        senders = active.double().sum(-2, keepdim=True)
        divisor = active.shape[-2] if csi.error_feedback else senders.clamp_min(1)
        combiner = (senders > 0).double() / (divisor * amplitude)
        return Plan(invert(response, active, amplitude), combiner, truncated(active))

    @property
    def predicts_beams(self) -> bool:
        return True

    def closed_form_mse(self, link: AirKeys, updates: np.ndarray) -> float | None:
        impaired = link.impairments.csi_error or link.impairments.phase
        if impaired or not is_flat_rayleigh(link.channel, link.grid(population=len(updates))):
            return None
        noise = aggregation.noise_variance(updates, link.antenna_noise.power) / self.threshold
        share, _ = aggregation.rayleigh_truncation(self.threshold, link.client_antennas)
        return aggregation.subset_mse(updates, share, shared_noise=noise / link.client_antennas)
