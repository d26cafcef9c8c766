"""Transmit beamforming for clients with several antennas.

Each client sends one stream, along a beam that has unit norm on every bin. The beams are computed
from the round's channel estimate. With its beam applied, a client has one effective gain at each of
the server's antennas. So a scheme plans as it does for clients with one antenna.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from otaflsim.channels import client_arrays
from otaflsim.channels.client_arrays import by_client_antenna, maximum_ratio, steered
from otaflsim.core.lazy import torch
from otaflsim.links.plan import BlockWeights, Csi, Plan
from otaflsim.links.radio.fading import Fading
from otaflsim.links.scheme import Scheme

_TURNS = 2  # alternations between optimising the server's beam and the clients' beams


@dataclass(frozen=True)
class SteeredPlan(Plan):
    """A plan with beams: antenna m of client n sends beams[n, m]·precoder[n]·symbol[n]."""

    beams: torch.Tensor = field(kw_only=True)
    """The clients' beams [batch, N, M, K or 1]."""


class Steering:
    """The clients' transmit beams for one channel estimate.

    ``csi.response`` holds that estimate for every pair of a client antenna and a server antenna.
    """

    def __init__(self, scheme: Scheme, csi: Csi, fading: Fading) -> None:
        several, response = fading.grid.client_antennas, csi.response
        self.beams = client_arrays.strongest_mode(response, several)
        for _ in range(_TURNS if fading.grid.antennas > 1 else 0):
            combiner = scheme.server_beam(replace(csi, response=steered(response, self.beams)))
            if combiner is None:
                break
            rows = by_client_antenna(response, several) * combiner[:, None, :, None]
            self.beams = maximum_ratio(rows.sum(-3))

        gain = client_arrays.of_population(fading.channel, fading.key, fading.grid)
        self._amplitude = math.sqrt(gain.power)
        self.csi = replace(
            csi,
            response=steered(response, self.beams) / self._amplitude,
            noise=csi.noise / gain.power,
            rms=csi.rms * self._amplitude / gain.mean,
            law=gain.law,
            grid=replace(csi.grid, client_antennas=several),
        )
        """The effective channel with the beams applied. It is scaled to E|H|² = 1 again, so the
        array gain appears as lower noise. Its ``rms`` restores the mean |H| of one antenna, so the
        step size does not change."""

    def plan(self, plan: Plan) -> SteeredPlan:
        """Convert a plan for the effective channel `csi` into one for the physical antennas."""
        combiner = plan.combiner / self._amplitude
        return SteeredPlan(plan.precoder, combiner, plan.extras, plan.state, beams=self.beams)


def weights_by_client_antenna(plans: Sequence[Plan], every: int) -> list[BlockWeights]:
    """Collect each client antenna's beam weights over the soundings.

    The list is empty if the clients have one antenna.
    """
    beams = [plan.beams for plan in plans if isinstance(plan, SteeredPlan)]
    return [BlockWeights(own, every) for own in torch.stack(beams, -2).unbind(2)] if beams else []
