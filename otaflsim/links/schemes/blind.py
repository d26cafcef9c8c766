"""Aggregation with no channel knowledge at the clients."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import np, torch
from otaflsim.links.costs import Knowledge
from otaflsim.links.fading import is_flat_rayleigh
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.scheme import ArrayScheme
from otaflsim.theory import aggregation


class Blind(ArrayScheme):
    """Clients do not precode; many antennas, matched to the sum of the channels, align them."""

    knows: ClassVar[Knowledge] = "sum"
    scaled_for_average_gain: ClassVar[bool] = True

    def plan(self, csi: Csi) -> Plan:
        combiner = csi.response.sum(0).conj_physical() / (self.antennas * csi.mean_power.sum())
        return Plan(torch.ones(len(csi.response), 1), combiner)

    def closed_form_mse(self, updates: np.ndarray) -> float | None:
        grid = self.grid(population=len(updates))
        if self.impairments.phase or not is_flat_rayleigh(self.channel, grid):
            return None
        noise = aggregation.noise_variance(updates, self.antenna_noise.power)
        return aggregation.blind_mse(updates, self.antennas, noise, self.impairments.csi_error)
