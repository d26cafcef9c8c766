"""The closed-form MSE over a time-varying channel, derived from that over a static channel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from otaflsim.channels.clarke import correlation
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.radio.fading import is_flat_rayleigh

_Link = TypeVar("_Link", bound=AirKeys)
# One age describes a slot if it spans at most this many Doppler cycles, and if the error changes
# over it by at most this fraction.
_MOST_CYCLES, _MOST_CHANGE = 0.02, 0.02


def of(link: _Link, clients: int, uses: int, mse: Callable[[_Link], float | None]) -> float | None:
    """Predict the MSE of ``uses`` symbols that are sent with outdated channel estimates.

    ``mse`` is applied to a static link whose estimates are equally accurate. Under Rayleigh fading,
    an estimate of age τ has the correlation ρ = J0(2π·f_D·τ) with the channel. For ρ ≥ 0 that
    equals a ``csi_error`` of 1 − ρ². The result is None unless one age describes the whole slot.
    """
    channel, frame = link.channel, link.bank.fitted(link.bank.frame(), uses)
    if not (channel.clocked_speed and is_flat_rayleigh(channel, link.grid(population=clients))):
        return None
    first = (link.csi_age_seconds or 0) * channel.doppler_hz
    pilots = clients * link.client_antennas
    span = (pilots + frame.duration(frame.blocks(uses))) / link.bandwidth_hz * channel.doppler_hz

    def at(cycles: float) -> float:
        rho, impairments = float(correlation(cycles)), link.impairments
        error = {"csi_error": 1 - (1 - impairments.csi_error) * rho**2}
        keys = {"channel": channel.standing(), "impairments": impairments.model_copy(update=error)}
        found = mse(link.model_copy(update=keys)) if rho >= 0 else None
        return math.nan if found is None else found

    is_steady = math.isclose(at(first), at(first + span), rel_tol=_MOST_CHANGE)
    return at(first + span / 2) if is_steady and span <= _MOST_CYCLES else None
