"""The seam between a link and its propagation model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from otaflsim.channels.calibration import measure
from otaflsim.channels.memory import last_renewal
from otaflsim.channels.taps import Grid, Moments, Taps
from otaflsim.core.errors import InputError
from otaflsim.core.family import Component, Family
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey

__all__ = ["CHANNELS", "MAX_POPULATION", "Channel", "Grid", "Moments", "Taps"]

MAX_POPULATION = 10**8
"""For whatever needs a value for every id, such as path loss."""
_CALIBRATION_BATCH = 256
_DEFAULT_EXPONENT = 3.0
_NEAREST = 0.1  # of the cell's radius


@dataclass(frozen=True)
class GroupDraw:
    """The unscaled draw of a run of consecutive client ids, which are always drawn together."""

    gains: np.ndarray
    """[instants, clients, antennas, L]; one instant if the grid has none."""
    first_lag: int = 0
    lost_energy: np.ndarray | None = None


class Channel(Component):
    """A fading model. A subclass defines `sample`, and inherits seeding and the keys below."""

    mu_h: float = Field(1.0, gt=0)
    """The mean of |H|."""
    correlation: float = Field(0.0, ge=0, le=1)
    """The correlation of fading between one round and the next; 1 freezes it."""
    path_loss: bool = False
    """Keep the differences in long-term gain between clients, instead of compensating them."""
    path_loss_exponent: float | None = Field(None, ge=0, le=10)
    """With ``path_loss``, power falls as distance to this power (default 3)."""

    _calibration_draws: ClassVar[int] = 2**16
    _has_own_path_loss: ClassVar[bool] = False

    @abstractmethod
    def sample(self, rng: np.random.Generator, count: int, grid: Grid) -> np.ndarray:
        """Independent taps for ``count`` clients, complex [count, antennas, L], at any scale.

        A channel that overrides `doppler_hz` is also called with ``grid.instants`` set. It then
        returns the same draw at each of them, as [instants, count, antennas, L].
        """

    @property
    def flat(self) -> bool:
        """Whether there is a single tap, so that H is the same on every bin."""
        return self._checked_sample(Key(0), 1, Grid()).shape[-1] == 1

    @property
    def doppler_hz(self) -> float:
        """The largest Doppler shift, which tells a link how densely to ask for instants."""
        return 0.0

    @property
    def varies(self) -> bool:
        """Whether the taps change within a round."""
        return self.doppler_hz > 0

    @property
    def is_scaled(self) -> bool:
        """Whether ``mu_h`` is set, and does nothing but multiply the taps."""
        return self.mu_h != 1

    def distribution(self) -> Any:
        """The law of |H| before path loss, as a frozen ``scipy.stats`` object, or None."""
        return None

    def moments(self, key: Key, grid: Grid) -> Moments:
        """μ_h, σ_h and E|H|² of the whole population, the same in every round."""
        raw = self._raw(grid)
        power = raw.power * float(np.mean(self._scales(key, grid) ** 2))
        return Moments(self.mu_h, power, raw.error)

    def draw(self, key: Key, clients: Sequence[int], grid: Grid) -> Taps:
        """The taps of ``clients`` in ``grid.round``, whichever others are drawn with them.

        ``key`` is the seed's own key, ``Key(seed)``, with no round in it.
        """
        ids = [int(client) for client in clients]
        if not ids or min(ids) < 0 or max(ids) >= grid.population:
            raise InputError(f"clients: give one or more ids from 0 to {grid.population - 1}")
        scales = self._scales(key, grid)[ids if self.path_loss else [0] * len(ids)]
        moving = self.varies and grid.instants is not None
        grid = replace(grid, instants=(0.0, *(grid.instants or ())) if moving else None)
        size = self._group_size
        places = [(self._drawn_in(key, client, grid.round), client // size) for client in ids]
        recall = _recall_moving if moving else _recall
        groups = {
            (round, index): recall(self, key, index, replace(grid, round=round))
            for round, index in dict.fromkeys(places)
        }
        rows = [(groups[place], client % size) for place, client in zip(places, ids, strict=True)]
        raw = np.stack([group.gains[:, row] for group, row in rows], axis=1)
        gains = torch.from_numpy(raw * scales[:, None, None])
        lost = [0.0 if c.lost_energy is None else c.lost_energy[row] for c, row in rows]
        return Taps(
            gains=gains[0],
            first_lag=rows[0][0].first_lag,
            mean_power=torch.from_numpy(self._raw(grid).power * scales**2),
            lost_energy=torch.from_numpy(np.array(lost)),
            gains_at=gains[1:] if moving else None,
        )

    # The built-in channels override the methods below.

    @property
    def _group_size(self) -> int:
        return 64

    def _draw_group(self, key: Key, index: int, grid: Grid) -> GroupDraw:
        gains = self._checked_sample(key.child("fading", grid.round, index), self._group_size, grid)
        return GroupDraw(gains if grid.instants else gains[None])

    def _drawn_in(self, key: Key, client: int, round: int) -> int:
        """The round whose draw a client uses. Holding a draw keeps any model's law intact."""
        return last_renewal(key.child("renewal", client), round, self.correlation)

    def _raw_moments(self, grid: Grid) -> Moments:
        """The moments of `sample`."""
        batches = range(self._calibration_draws // _CALIBRATION_BATCH)
        keys = (Key(0).child("calibration", batch) for batch in batches)
        return measure(self._checked_sample(key, _CALIBRATION_BATCH, grid) for key in keys)

    def _long_term_gains(self, key: Key, population: int) -> np.ndarray:
        """Each client's amplitude gain, at any scale. Here clients are uniform over a ring."""
        squared_distance = key.child("geometry").numpy().uniform(_NEAREST**2, 1, population)
        exponent = _DEFAULT_EXPONENT if self.path_loss_exponent is None else self.path_loss_exponent
        return squared_distance ** (-exponent / 4)

    def _weighted_mean(self, key: Key, grid: Grid, weights: np.ndarray | None) -> float:
        """The mean |H| of unscaled draws, when each client counts by its weight, or all alike."""
        return self._raw(grid).mean

    @model_validator(mode="after")
    def _exponent_applies(self) -> Self:
        if self.path_loss_exponent is not None and not self.path_loss:
            raise BadKey("path_loss_exponent", "has no effect unless path_loss = true; set that")
        if self.path_loss_exponent is not None and self._has_own_path_loss:
            raise BadKey("path_loss_exponent", "this channel has its own path loss; remove the key")
        return self

    def _raw(self, grid: Grid) -> Moments:
        raw = _calibrate(self, Grid(grid.bandwidth_hz, grid.antennas))
        if raw.mean == 0:
            raise InputError(f"channel: every tap of {self._label} is zero; it needs some gain")
        return raw

    def _scales(self, key: Key, grid: Grid) -> np.ndarray:
        """What brings the mean |H| to ``mu_h``: [population], or [1] without path loss."""
        return _client_scales(self, key, Grid(grid.bandwidth_hz, grid.antennas, grid.population))

    def _checked_sample(self, key: Key, count: int, grid: Grid) -> np.ndarray:
        taps = np.asarray(self.sample(key.numpy(), count, grid), dtype=complex)
        wanted = (*([len(grid.instants)] if grid.instants else []), count, grid.antennas)
        if taps.shape[:-1] != wanted or taps.size == 0:
            shape = ", ".join(map(str, wanted))
            problem = f"returned shape {list(taps.shape)}; return [{shape}, taps]"
            raise InputError(f"channel: sample() of {self._label} {problem}")
        if not np.isfinite(taps).all():
            raise InputError(
                f"channel: sample() of {self._label} returned NaN or infinity; mend it"
            )
        return taps

    @property
    def _label(self) -> str:
        return self.name or type(self).__name__

    def __hash__(self) -> int:
        # Channels key the caches below, and a user's fields may be lists.
        return hash((type(self), repr(self)))


@lru_cache(maxsize=256)
def _calibrate(channel: Channel, grid: Grid) -> Moments:
    return channel._raw_moments(grid)


@lru_cache(maxsize=16)
def _client_scales(channel: Channel, key: Key, grid: Grid) -> np.ndarray:
    if not channel.path_loss:
        return np.full(1, channel.mu_h / channel._weighted_mean(key, grid, None))
    if grid.population > MAX_POPULATION:
        raise InputError(
            f"channel.path_loss: needs a place for every id below {grid.population:,}; "
            "number the clients from 0"
        )
    gains = channel._long_term_gains(key, grid.population)
    return channel.mu_h * gains / (gains.mean() * channel._weighted_mean(key, grid, gains))


def _uncached_draw(channel: Channel, key: Key, index: int, grid: Grid) -> GroupDraw:
    return channel._draw_group(key, index, grid)


# Clients arrive a few at a time, and a held draw is wanted again in later rounds.
_recall = lru_cache(maxsize=128)(_uncached_draw)
_recall_moving = lru_cache(maxsize=4)(_uncached_draw)


class _Channels(Family[Channel]):
    def build(self, value: object) -> Channel:
        """Also accepts a Sionna channel model itself."""
        if any(cls.__module__.startswith("sionna.") for cls in type(value).__mro__):
            value = {"name": "sionna", "model": value}
        return super().build(value)

    def _remedy(self, name: str) -> str:
        if name.lower() == "awgn":
            return "use 'constant', which has no fading; the link adds the noise"
        return super()._remedy(name)


CHANNELS: Family[Channel] = _Channels(
    "channel",
    Channel,
    {
        "rayleigh": "otaflsim.channels.flat:Rayleigh",
        "constant": "otaflsim.channels.flat:Constant",
        "nakagami": "otaflsim.channels.flat:Nakagami",
        "rician": "otaflsim.channels.flat:Rician",
        "tdl": "otaflsim.channels.link_level:TDL",
        "cdl": "otaflsim.channels.link_level:CDL",
        "umi": "otaflsim.channels.cellular:UMi",
        "uma": "otaflsim.channels.cellular:UMa",
        "rma": "otaflsim.channels.cellular:RMa",
        "sionna-rayleigh": "otaflsim.channels.link_level:SionnaRayleigh",
        "sionna": "otaflsim.channels.adapter:SionnaModel",
        "raytraced": "otaflsim.channels.raytraced:RayTraced",
        "trace": "otaflsim.channels.trace:Trace",
    },
)
