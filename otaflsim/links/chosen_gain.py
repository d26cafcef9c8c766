"""The gain of the estimate when a scheduler has chosen the senders for their channels.

A scheme that is scaled for an average client would make that gain too large. So the server scales
its combiner until the gain that it expects from its estimates is that of a uniform choice.
"""

from __future__ import annotations

import math
from dataclasses import replace

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links.estimators import Estimate
from otaflsim.links.fading import Fading
from otaflsim.links.plan import Plan

_DRAWS = 2048


def gain_of(precoder: torch.Tensor, combiner: torch.Tensor, response: torch.Tensor) -> torch.Tensor:
    """Σ_a combiner[a]·Σ_n H[n, a]·precoder[n], averaged over the bins: what equal uploads get."""
    return (combiner * (response * precoder[:, None]).sum(0)).sum(0).mean().real


def with_gain(plan: Plan, response: torch.Tensor, gain: float) -> Plan:
    """``plan``, with its combiner scaled to give this ``gain`` over H [N, antennas, K or 1]."""
    planned = gain_of(plan.precoder, plan.combiner, response)
    return replace(plan, combiner=plan.combiner * gain / planned) if planned > 0 else plan


def expected_taps(estimate: Estimate, fading: Fading) -> torch.Tensor:
    """E[H | Ĥ] [N, antennas, L], for Ĥ = slope·H + Gaussian error.

    The best estimates are partly the luckiest errors, so the chosen channels are weaker than they
    look. For Gaussian fading that is a factor for each client. Other flat laws are averaged over.
    """
    true, slope = fading.taps.mean_power, estimate.slope
    if slope is None:
        return estimate.gains
    slope, true, power = (each[:, None, None] for each in (slope, true, estimate.mean_power))
    variance = (power - slope.square() * true).clamp_min(1e-12 * power)
    channel, grid = fading.channel, fading.grid.of_any_client
    is_plain = estimate.gains.shape[-1] == 1 and channel.is_one_law and fading.law is None
    if not is_plain or channel.is_gaussian(grid):
        return estimate.gains * slope * true / power.clamp_min(1e-300)
    law = np.abs(channel.sample(Key(0).child("law").numpy(), _DRAWS, replace(grid, antennas=1)))
    sizes = torch.from_numpy(law.ravel() / math.sqrt(np.mean(law**2))) * true.sqrt()
    seen = estimate.gains.abs()
    bessel = 2 * slope * sizes * seen / variance
    odds = (-(seen - slope * sizes).square() / variance).softmax(-1)
    mean = (odds * sizes * torch.special.i1e(bessel)).sum(-1, keepdim=True)
    return estimate.gains.sgn() * mean / (odds * torch.special.i0e(bessel)).sum(-1, keepdim=True)
