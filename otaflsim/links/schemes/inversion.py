"""Truncated channel inversion."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from otaflsim.channels.base import Channel, Grid
from otaflsim.channels.superposition import frequency_response
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.scheme import Scheme
from otaflsim.theory import aggregation

_BINS = 256


class Inversion(Scheme):
    """Clients invert their gain, and stay silent on bins that have faded too far.

    The server divides by N times the long-term share of bins in use, which leaves no bias.
    Under error feedback the silent entries come later, and it divides by N alone.
    """

    defers_silent_bins: ClassVar[bool] = True

    threshold: float = Field(0.1, gt=0, le=10)
    """A client is silent where |H|² is below this fraction of its own mean."""
    budget: Literal["average", "peak"] | None = None
    """Whether the power budget holds on average over fading, or on every bin. By default it holds
    on average, except under ``power``, whose ``tx_dbm`` is a maximum."""

    @property
    def scaled_for_average_gain(self) -> bool:  # type: ignore[override]
        """Senders undo their own path loss, so a choice by distance alone leaves no bias, unless
        near clients also fade by another law, as those in line of sight do."""
        return self.chosen_scheduler.reads_channels or not self.channel.is_one_law

    def plan(self, csi: Csi) -> Plan:
        response = csi.response[:, 0]
        active = above(response.abs().square() / csi.mean_power[:, None], self.threshold)
        share, received = self._statistics(csi.error, csi.law)
        share = 1 if csi.error_feedback else share
        # Under path loss the farthest client sets the level that all must arrive at.
        amplitude = math.sqrt(received * float(csi.mean_power.min()))
        combiner = torch.full((1, 1), 1 / (len(response) * share * amplitude), dtype=torch.float64)
        return Plan(invert(response, active, amplitude), combiner, truncated(active))

    def _statistics(self, error: float, law: torch.Tensor | None = None) -> tuple[float, float]:
        """The long-term share of bins in use, and the power at which a client arrives."""
        if law is None:
            channel = self.budget_in_force.propagation
            share, cost = _truncation(channel, self.grid(), self.threshold, error)
        else:
            share, cost = _of_draws(law, self.threshold, error, Key(0).child("truncation").numpy())
        return share, self.threshold if self.budget == "peak" or self.power else 1 / cost

    def closed_form_mse(self, updates: np.ndarray) -> float | None:
        if not self.channel.moments(Key(0), self.grid(population=len(updates))).is_rayleigh:
            return None
        share, received = self._statistics(self.impairments.csi_error)
        gain = aggregation.inverted_gain(self.threshold, self.impairments.csi_error)
        gain = gain.with_phase_error(self.impairments.phase).scaled(1 / share)
        noise = aggregation.noise_variance(updates, self.antenna_noise.power)
        return aggregation.fading_mse(updates, gain, noise / received / (share * len(updates)) ** 2)

    @model_validator(mode="after")
    def _refuse_what_inversion_cannot_meet(self) -> Self:
        if self.ris and self.budget_in_force.propagation.path_loss:
            problem = "under path loss it gives each client another share of bins in use"
            raise BadKey("ris", f"{problem}, which would bias this scheme; use cotaf")
        if self.budget == "average" and self.power:
            problem = "clients in a fade would send above power.tx_dbm, which is a maximum"
            raise BadKey("budget", f"{problem}; remove it, or set link.snr_db in place of power")
        return self


def above(power: torch.Tensor, threshold: float | torch.Tensor) -> torch.Tensor:
    """Where ``power`` reaches ``threshold``, rounding aside."""
    return power >= threshold * (1 - 1e-12)


def invert(response: torch.Tensor, active: torch.Tensor, amplitude: float) -> torch.Tensor:
    """The precoder under which the active bins arrive at ``amplitude``, and the rest are silent."""
    return torch.where(active, amplitude / response, 0)


def truncated(active: torch.Tensor) -> dict[str, float]:
    """The share of bins that were silent, as a diagnostic."""
    return {"truncated": 1 - float(active.double().mean())}


@lru_cache(maxsize=64)
def _truncation(
    channel: Channel, grid: Grid, threshold: float, csi_error: float
) -> tuple[float, float]:
    """P(g ≥ t) and E[1/g; g ≥ t], for the estimated power gain g of a bin."""
    if channel.moments(Key(0), grid).is_rayleigh:
        return aggregation.rayleigh_truncation(threshold)
    rng = Key(0).child("truncation").numpy()
    batches = [channel.sample(rng, 2**15 if channel.flat else 2**8, grid) for _ in range(8)]
    taps = torch.from_numpy(np.concatenate(batches).astype(complex))
    edge = int(_BINS * (1 - grid.occupied) / 2) * (taps.shape[-1] > 1)
    response = frequency_response(taps, 0, _BINS)[..., edge : _BINS - edge].flatten()
    return _of_draws(response, threshold, csi_error, rng)


def _of_draws(
    response: torch.Tensor, threshold: float, csi_error: float, rng: np.random.Generator
) -> tuple[float, float]:
    error = torch.from_numpy(rng.normal(size=2 * len(response)).view(complex)) / math.sqrt(2)
    response = response / response.abs().square().mean().sqrt()
    power = (math.sqrt(1 - csi_error) * response + math.sqrt(csi_error) * error).abs().square()
    kept = power[above(power, threshold)]
    if len(kept) == 0:
        raise InputError(f"link.threshold: this channel never reaches {threshold}; lower it")
    return len(kept) / len(power), float((1 / kept).sum()) / len(power)
