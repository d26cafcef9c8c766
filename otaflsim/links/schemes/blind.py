"""Aggregation with no channel knowledge at the clients."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import np, torch
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.costs import Knowledge
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.radio.fading import is_flat_rayleigh
from otaflsim.links.scheme import ArrayScheme
from otaflsim.theory import aggregation


class Blind(ArrayScheme):
    """Clients do not precode, and the server matches many antennas to the sum of the channels."""

    knows: ClassVar[Knowledge] = "sum"
    takes_batches: ClassVar[bool] = True

    def plan(self, csi: Csi) -> Plan:
        combiner = csi.response.sum(-3).conj_physical() / (self.antennas * csi.mean_power.sum())
        return Plan(torch.ones(csi.response.shape[-3], 1), combiner)

    def is_scaled_for_average_gain(self, link: AirKeys) -> bool:
        return True

    def closed_form_mse(self, link: AirKeys, updates: np.ndarray) -> float | None:
        grid = link.grid(population=len(updates))
        if link.impairments.phase or not is_flat_rayleigh(link.channel, grid):
            return None
        noise = aggregation.noise_variance(updates, link.antenna_noise.power)
        return aggregation.blind_mse(updates, self.antennas, noise, link.impairments.csi_error)
