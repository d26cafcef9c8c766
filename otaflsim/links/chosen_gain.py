"""The correction of the estimate's gain when a scheduler prefers clients with strong channels.

A scheme that is scaled for an average client would then give too large an estimate. So the server
rescales its combiner, until the gain that it expects from its channel estimates equals the gain
under uniform scheduling. Both gains refer to the instant of the pilots. Channel ageing then reduces
both by the same factor.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from statistics import fmean

from otaflsim.channels.clarke import correlation
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links.plan import Plan
from otaflsim.links.radio.estimators import Estimate
from otaflsim.links.radio.fading import Fading
from otaflsim.links.transport import Slot

_DRAWS = 2048
_CLIENT_DRAWS, _MOST_SENDERS, _MOST_ROUNDS = 4096, 256, 256
_ROUNDS_BETWEEN_TRIALS = 1009  # so that the trials' fading is nearly independent


def gain_of(precoder: torch.Tensor, combiner: torch.Tensor, response: torch.Tensor) -> torch.Tensor:
    """Compute the gain [batch] of equal uploads: Σ_a combiner[a]·Σ_n H[n, a]·precoder[n]."""
    return (combiner * (response * precoder.unsqueeze(-2)).sum(-3)).sum(-2).mean(-1).real


def with_gain(plan: Plan, response: torch.Tensor, gain: float) -> Plan:
    """Scale the combiner of a batched ``plan`` to give this ``gain`` over the ``response``."""
    planned = gain_of(plan.precoder, plan.combiner, response)[:, None, None]
    return replace(plan, combiner=plan.combiner * gain / torch.where(planned > 0, planned, gain))


@dataclass(frozen=True)
class GainTrial:
    """A Monte Carlo measurement of the mean gain under uniform scheduling.

    Trials that compare equal share one cached result.
    """

    link: tuple[type, str]
    """The scheme's class and the link's settings, which identify ``gain_in`` in the cache."""
    places: Key | None
    """The key of the run's seed, if the clients' path losses depend on it."""
    population: int
    senders: int | None
    """The number of senders, or None if a client's gain does not depend on who else sends."""
    gain_in: Callable[[Slot], float] = field(compare=False)


@lru_cache(maxsize=256)
def measured_gain(trial: GainTrial) -> float:
    senders, gains = trial.senders or min(trial.population, _MOST_SENDERS), []
    with warnings.catch_warnings(action="ignore"):  # the real rounds will warn
        for index in range(min(-(-_CLIENT_DRAWS // senders), _MOST_ROUNDS)):
            key, rounds = (
                Key(0).child("uniform", index),
                range(index * _ROUNDS_BETWEEN_TRIALS, index * _ROUNDS_BETWEEN_TRIALS + 1),
            )
            ids = tuple(key.numpy().choice(trial.population, senders, replace=False).tolist())
            gains.append(trial.gain_in(Slot(trial.places or key, rounds, ids, trial.population, 1)))
    return fmean(gains)


def expected_taps(estimate: Estimate, fading: Fading) -> torch.Tensor:
    """Compute E[H | Ĥ] [batch, N, antennas, L], for Ĥ = slope·H + Gaussian error.

    An estimate may be large because of its error, so channels that were chosen for their estimates
    are weaker than they look. Under Gaussian fading, the correction is one factor for each client.
    Under other flat fading, it is an average over draws of |H|.
    """
    true, slope = fading.taps.powers, estimate.slope
    if slope is None:
        return estimate.gains
    slope, true, power = (each[..., None] for each in (slope, true, estimate.powers))
    variance = (power - slope.square() * true).clamp_min(1e-12 * power)
    channel, grid = fading.channel, fading.grid.of_any_client
    is_plain = (
        estimate.gains.shape[-1] == 1 and channel.has_common_distribution and fading.law is None
    )
    if not is_plain or channel.is_gaussian(grid):
        return estimate.gains * estimate.regression(fading.taps.powers)[..., None]
    law = np.abs(channel.sample(Key(0).child("law").numpy(), _DRAWS, replace(grid, antennas=1)))
    sizes = torch.from_numpy(law.ravel() / math.sqrt(np.mean(law**2))) * true.sqrt()
    seen = estimate.gains.abs()
    bessel = 2 * slope * sizes * seen / variance
    odds = (-(seen - slope * sizes).square() / variance).softmax(-1)
    mean = (odds * sizes * torch.special.i1e(bessel)).sum(-1, keepdim=True)
    return estimate.gains.sgn() * mean / (odds * torch.special.i0e(bessel)).sum(-1, keepdim=True)


def correction_from_old_estimates(
    old: Estimate, new: Estimate, fading: Fading, slot: Slot
) -> torch.Tensor:
    """Compute what the scheduler's ``old`` estimates add to the `expected_taps` of the ``new``.

    The chosen channels are stronger than the new pilots alone suggest. Let u be the best linear
    estimate from one sounding, with a share q of the power, and ρ the correlation between the two
    instants. Then E[H | both] = u_new + (u_old − ρq·u_new)·ρ(1 − q)/(1 − ρ²q²).
    """
    assert slot.time is not None and slot.chosen_at is not None and new.slope is not None
    rho = float(correlation(fading.channel.doppler_hz * (slot.time - slot.chosen_at)))
    factor = new.regression(fading.taps.powers)[..., None]
    kept = factor * new.slope[..., None]
    weight = rho * (1 - kept) / (1 - (rho * kept).square()).clamp_min(1e-12)
    return weight * factor * (old.gains - rho * kept * new.gains)
