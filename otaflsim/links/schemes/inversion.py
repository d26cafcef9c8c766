"""Truncated channel inversion."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, ClassVar, Literal

from pydantic import Field

from otaflsim.channels.base import Channel, Grid
from otaflsim.channels.superposition import frequency_response
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.plan import Csi, Plan, share_of
from otaflsim.links.scheme import Scheme
from otaflsim.theory import aggregation

_BINS, _TRIAL_BATCHES = 256, 8


class Inversion(Scheme):
    """Truncated channel inversion: clients invert their channels, and stay silent in deep fades.

    A client is silent on each bin whose gain is below the threshold. The server divides by N times
    the long-term fraction of bins in use, which leaves no bias. Under error feedback the silent
    entries are sent later, and the server divides by N alone.
    """

    takes_batches: ClassVar[bool] = True
    defers_silent_bins: ClassVar[bool] = True

    threshold: float = Field(0.1, gt=0, le=10)
    """A client is silent on the bins where |H|² is below this fraction of its own mean."""
    budget: Literal["average", "peak"] | None = None
    """Whether the power budget holds on ``average`` over the fading, or as a ``peak`` limit on
    every bin. By default it holds on average, except under ``power``, whose ``tx_dbm`` is a
    maximum."""

    def is_scaled_for_average_gain(self, link: AirKeys) -> bool:
        """Return whether the scheduler's choice can bias the estimate.

        Senders undo their own path loss, so a choice by distance alone leaves no bias. The
        exception is a channel whose near clients fade differently, as those in line of sight do.
        """
        return link.chosen_scheduler.reads_channels or not link.channel.has_common_distribution

    def plan(self, csi: Csi) -> Plan:
        response = csi.response[..., 0, :]
        active = above(response.abs().square() / csi.mean_power[:, None], self.threshold)
        share, cost = truncation(csi, self.threshold)
        received = self._arriving_power(cost, csi.power_is_maximum)
        share = 1 if csi.error_feedback else share
        # Under path loss the farthest client sets the level that all must arrive at.
        amplitude = math.sqrt(received * float(csi.mean_power.min()))
        gain = 1 / (response.shape[-2] * share * amplitude)
        combiner = torch.full((1, 1), gain, dtype=torch.float64)
        return Plan(invert(response, active, amplitude), combiner, truncated(active))

    def _arriving_power(self, cost: float, is_maximum: bool) -> float:
        """Return the power at which a client arrives. ``cost`` is E[1/g; g ≥ t]."""
        return self.threshold if self.budget == "peak" or is_maximum else 1 / cost

    @property
    def predicts_beams(self) -> bool:
        return True

    def closed_form_mse(self, link: AirKeys, updates: np.ndarray) -> float | None:
        if not link.channel.moments(Key(0), link.grid(population=len(updates))).is_rayleigh:
            return None
        share, cost = aggregation.rayleigh_truncation(self.threshold, link.client_antennas)
        received = self._arriving_power(cost, bool(link.power))
        gain = aggregation.inverted_gain(
            self.threshold, link.impairments.csi_error, link.client_antennas
        )
        gain = gain.with_phase_error(link.impairments.phase).scaled(1 / share)
        noise = aggregation.noise_variance(updates, link.antenna_noise.power)
        noise = noise / link.client_antennas / received / (share * len(updates)) ** 2
        return aggregation.fading_mse(updates, gain, noise, is_real=link.packing == "real")

    def check_link(self, link: AirKeys) -> None:
        if link.ris and link.link_budget.propagation.path_loss:
            problem = (
                "under path loss the surface gives each client a different share of bins in use"
            )
            raise BadKey("ris", f"{problem}, which would bias this scheme; use cotaf")
        if self.budget == "average" and link.power:
            problem = "clients in a fade would send above power.tx_dbm, which is a maximum"
            raise BadKey("budget", f"{problem}; remove it, or set link.snr_db in place of power")


def above(power: torch.Tensor, threshold: float | torch.Tensor) -> torch.Tensor:
    """Return a mask of where ``power`` reaches ``threshold``, allowing for rounding errors."""
    return power >= threshold * (1 - 1e-12)


def invert(response: torch.Tensor, active: torch.Tensor, amplitude: float) -> torch.Tensor:
    """Return the precoder that makes ``active`` bins arrive at ``amplitude``, and 0 elsewhere."""
    return torch.where(active, amplitude / response, 0)


def truncated(active: torch.Tensor) -> dict[str, Any]:
    """Return the diagnostic ``truncated``, which is the fraction of bins that were silent."""
    return {"truncated": share_of(~active)}


def truncation(csi: Csi, threshold: float) -> tuple[float, float]:
    """Return P(g ≥ t) and E[1/g; g ≥ t], for a bin's estimated power gain g and threshold t."""
    if csi.law is None:
        return _truncation(csi.channel, csi.grid, threshold, csi.error)
    antennas = csi.grid.client_antennas
    if antennas > 1 and csi.channel.is_gaussian(csi.grid):
        return aggregation.rayleigh_truncation(threshold, antennas)
    return _truncation_of_law(csi.law, threshold, csi.error, antennas)


@lru_cache(maxsize=64)
def _truncation(
    channel: Channel, grid: Grid, threshold: float, csi_error: float
) -> tuple[float, float]:
    if channel.moments(Key(0), grid).is_rayleigh:
        return aggregation.rayleigh_truncation(threshold)
    rng = Key(0).child("truncation").numpy()
    taps = torch.from_numpy(trial_taps(channel, rng, grid))
    edge = int(_BINS * (1 - grid.occupied) / 2) * (taps.shape[-1] > 1)
    response = frequency_response(taps, 0, _BINS)[..., edge : _BINS - edge].flatten()
    return _truncation_of_draws(response, threshold, csi_error, rng)


@lru_cache(maxsize=64)
def _truncation_of_law(
    law: torch.Tensor, threshold: float, error: float, antennas: int = 1
) -> tuple[float, float]:
    return _truncation_of_draws(law, threshold, error, Key(0).child("truncation").numpy(), antennas)


def trial_taps(channel: Channel, rng: np.random.Generator, grid: Grid) -> np.ndarray:
    """Draw enough taps [draws, antennas, L] to measure how often the channel is in a fade."""
    count = 2**15 if channel.flat else 2**8
    batches = [channel.sample(rng, count, grid) for _ in range(_TRIAL_BATCHES)]
    return np.concatenate(batches).astype(complex)


def _truncation_of_draws(
    response: torch.Tensor,
    threshold: float,
    csi_error: float,
    rng: np.random.Generator,
    antennas: int = 1,
) -> tuple[float, float]:
    power = estimated_power(response, csi_error, rng, antennas)
    kept = power[above(power, threshold)]
    if len(kept) == 0:
        raise InputError(f"link.threshold: this channel never reaches {threshold}; lower it")
    return len(kept) / len(power), float((1 / kept).sum()) / len(power)


def estimated_power(
    response: torch.Tensor, csi_error: float, rng: np.random.Generator, antennas: int
) -> torch.Tensor:
    """Draw |Ĥ|² [n] of mean 1 for the true gains [n]. A share ``csi_error`` of it is error."""
    error = torch.from_numpy(rng.normal(size=2 * len(response)).view(complex)) / math.sqrt(2)
    response = response / response.abs().square().mean().sqrt()
    each = csi_error / antennas
    power = (math.sqrt(1 - csi_error) * response + math.sqrt(each) * error).abs().square()
    # Of the errors at a client's antennas, one lies along its channel and the others across it.
    return power + each * torch.from_numpy(rng.gamma(antennas - 1, size=len(power)))
