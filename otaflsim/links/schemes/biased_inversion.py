"""Inversion to a level of each client's own, after Abrar and Michelusi (2024)."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import ClassVar, Literal

from otaflsim.channels.base import Channel, Grid
from otaflsim.channels.calibration import magnitudes
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.scheme import Scheme
from otaflsim.links.schemes.inversion import (
    Inversion,
    above,
    estimated_power,
    trial_taps,
    truncated,
)

_STEPS = 4096
_RAYLEIGH_THRESHOLD = 0.5  # the t² at which t·exp(−t²) is largest


class BiasedInversion(Scheme):
    """Each client inverts its channel to its own level, so far clients do not limit near ones.

    Client n sends γ_n·x_n/H_n where |H_n| ≥ γ_n, which has the probability q_n and meets the budget
    on every bin. The server divides by α = Σγ_n·q_n, which follows from the long-term gains alone.
    On average the client then has the weight γ_n·q_n/α.
    """

    takes_batches: ClassVar[bool] = True

    design: Literal["min-noise", "zero-bias"] = "min-noise"
    """How the levels are chosen. ``min-noise`` makes each γ_n·q_n as large as possible, which
    weights a client by the square root of its mean gain. ``zero-bias`` makes them all equal to the
    weakest client's, which leaves no bias."""

    def plan(self, csi: Csi) -> Plan:
        response, size = csi.response[..., 0, :], csi.mean_power.sqrt().numpy()
        source = (csi.channel, csi.grid) if csi.law is None else csi.law
        thresholds, yields = _rising_yield(source, csi.error, csi.grid.client_antennas)
        weights = yields[-1] * (size if self.design == "min-noise" else 0 * size + size.min())
        levels = torch.from_numpy(size * np.interp(weights / size, yields, thresholds))[:, None]
        active = above(response.abs().square(), levels.square())
        combiner = torch.full((1, 1), 1 / weights.sum(), dtype=torch.float64)
        return Plan(torch.where(active, levels / response, 0), combiner, truncated(active))

    def is_scaled_for_average_gain(self, link: AirKeys) -> bool:
        return _equivalent_inversion().is_scaled_for_average_gain(link)

    def closed_form_mse(self, link: AirKeys, updates: np.ndarray) -> float | None:
        return _equivalent_inversion().closed_form_mse(link, updates)

    def check_link(self, link: AirKeys) -> None:
        _equivalent_inversion().check_link(link)


def _equivalent_inversion() -> Inversion:
    """Return the scheme that both designs reduce to, under Rayleigh fading without path loss."""
    return Inversion(threshold=_RAYLEIGH_THRESHOLD, budget="peak")


@lru_cache(maxsize=64)
def _rising_yield(
    source: tuple[Channel, Grid] | torch.Tensor, error: float, antennas: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Tabulate t, and t·P(|Ĥ| ≥ t) up to its maximum, for estimates Ĥ of mean power 1.

    ``source`` is the channel, or draws of |H|. A share ``error`` of the estimates' power is error.
    """
    rng = Key(0).child("truncation").numpy()
    if isinstance(source, tuple):
        channel, grid = source
        if channel.moments(Key(0), grid).is_rayleigh:
            thresholds = np.linspace(0, math.sqrt(_RAYLEIGH_THRESHOLD), _STEPS)
            return thresholds, thresholds * np.exp(-(thresholds**2))
        sizes = magnitudes(trial_taps(channel, rng, grid), grid.occupied).ravel()
    else:
        sizes = source.abs().double().numpy()
    sizes = np.sort(estimated_power(torch.from_numpy(sizes), error, rng, antennas).sqrt().numpy())
    thresholds, yields = np.r_[0, sizes], np.r_[0, sizes * np.linspace(1, 0, len(sizes), False)]
    is_record = yields > np.r_[-1, np.maximum.accumulate(yields)[:-1]]
    return thresholds[is_record], yields[is_record]
