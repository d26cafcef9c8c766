"""The base class of channel models, and the registry of the built-in ones."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from otaflsim.channels import access_points, sampling
from otaflsim.channels.calibration import measure
from otaflsim.channels.cell import Cell
from otaflsim.channels.grouped import GroupDraw, gathered
from otaflsim.channels.memory import last_renewal
from otaflsim.channels.taps import Grid, Moments, Taps
from otaflsim.core.declarations import still_holds
from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError
from otaflsim.core.family import Component, Family, is_built_in
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey

__all__ = ["CHANNELS", "MAX_POPULATION", "Channel", "Grid", "Moments", "Taps"]

MAX_POPULATION = 10**8
"""The largest population for any feature that needs a value for every id, such as path loss."""
_CALIBRATION_BATCH = 256
_DEFAULT_EXPONENT = 3.0
_NEAREST = 0.1  # the least distance from the server, as a fraction of the cell's radius


class Channel(Component):
    """The base class of fading models.

    A subclass defines `sample`. It inherits the seeding of its draws, and the keys below.
    """

    mu_h: float = Field(1.0, gt=0)
    """The mean channel magnitude μ_h = E|H|, to which the fading is scaled."""
    correlation: float = Field(0.0, ge=0, le=1)
    """The correlation of the fading between one round and the next. At 1 the channel never
    changes."""
    path_loss: bool = False
    """Whether the clients keep their different long-term gains. If it is false, those differences
    are compensated."""
    path_loss_exponent: float | None = Field(None, ge=0, le=10)
    """The path-loss exponent: received power falls as the distance to this power. It needs
    ``path_loss``. The default is 3."""

    _calibration_draws: ClassVar[int] = 2**16
    _has_own_path_loss: ClassVar[bool] = False
    _takes_any_array: ClassVar[bool] = True
    _takes_client_arrays: ClassVar[bool] = True
    _overrides_draw: ClassVar[bool] = False
    _cell: Cell | None = PrivateAttr(None)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not still_holds(cls, "_overrides_draw", ["draw", "moments"]):
            cls._overrides_draw = True

    @abstractmethod
    def sample(self, rng: np.random.Generator, count: int, grid: Grid) -> np.ndarray:
        """Draw independent taps for ``count`` clients, complex [count, antennas, L].

        The taps may have any scale. A channel that overrides `doppler_hz` is also called with
        ``grid.instants`` set. It must then return one draw as it evolves over those instants, as
        [instants, count, antennas, L]. Under ``link.client_antennas``, each antenna of a client is
        one of the ``count`` draws.
        """

    @property
    def flat(self) -> bool:
        """Whether there is a single tap, so that H is the same on every bin."""
        return self._checked_sample(Key(0), 1, Grid()).shape[-1] == 1

    @property
    def doppler_hz(self) -> float:
        """The largest Doppler shift in Hz, from which a link decides how often to sample."""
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
        """Return the distribution of |H| before path loss, or None if it is not known.

        It is a frozen ``scipy.stats`` object.
        """
        return None

    def moments(self, key: Key, grid: Grid) -> Moments:
        """Return μ_h, σ_h and E|H|² of the whole population, which hold in every round."""
        raw = self._raw(grid)
        scales = self._scales(key, grid)
        power = raw.power * float(scales @ scales) / len(scales)
        return Moments(self.mu_h, power, raw.error)

    def draw(self, key: Key, clients: Sequence[int], grid: Grid) -> Taps:
        """Draw the taps of ``clients`` in ``grid.round``.

        A client's taps do not depend on which other clients are drawn with it. ``key`` is
        ``Key(seed)`` itself, and does not include the round.
        """
        if self._points(grid) > 1:
            return self._at_points(key, clients, grid, lambda at, k, g: at.draw(k, clients, g))
        moving = self.varies and grid.instants is not None
        if not moving and (batch := self._draw_together(key, clients, grid, 1)) is not None:
            return replace(batch, gains=batch.gains[0], lost_energy=batch.lost_energy[0])
        ids, scales = self._ids_and_scales(key, clients, grid)
        instants = (0.0, *(grid.instants or ())) if moving else None
        grid = replace(grid, instants=instants, time=grid.time if self.follows_clock else None)
        drawn = self._draw_clients(key, ids, grid)
        gains, lost = torch.from_numpy(drawn.gains * scales[:, None, None]), drawn.lost_energy
        return Taps(
            gains=gains[0],
            first_lag=drawn.first_lag,
            mean_power=torch.from_numpy(self._raw(grid).power * scales**2),
            lost_energy=torch.from_numpy(np.zeros(len(ids)) if lost is None else lost),
            gains_at=gains[1:] if moving else None,
        )

    # The methods below are called by a link, its link budget and its channel estimator.

    def draw_rounds(self, key: Key, clients: Sequence[int], grid: Grid, count: int) -> Taps:
        """Draw ``count`` rounds from ``grid.round`` on, each as `draw` gives it.

        ``gains`` and ``lost_energy`` have a leading axis over the rounds.
        """
        if self._points(grid) > 1:
            return self._at_points(
                key, clients, grid, lambda at, k, g: at.draw_rounds(k, clients, g, count)
            )
        if not self._overrides_draw and (batch := self._draw_together(key, clients, grid, count)):
            return batch
        each = [self.draw(key, clients, replace(grid, round=grid.round + t)) for t in range(count)]
        if len({taps.gains.shape for taps in each}) > 1:
            problem = "has another number of taps in some rounds"
            raise InputError(f"channel: {self._label} {problem}; pad them with zeros to one length")
        gains, lost = (torch.stack([getattr(t, n) for t in each]) for n in ("gains", "lost_energy"))
        return replace(each[0], gains=gains, lost_energy=lost)

    def with_path_loss(self, cell: Cell | None) -> Channel:
        """Return this channel with the long-term gains of ``cell``, or else with its own."""
        return _with_path_loss(self, cell)

    def check_link_budget(self, cell: Cell | None, *, is_absolute: bool) -> None:
        """Raise `BadKey`, naming a key of the link, if a link budget conflicts with a setting."""
        if self._overrides_draw:
            problem = (
                f"{self._label} has its own draw or moments, so a link budget cannot be applied "
                "to it"
            )
            raise BadKey("channel", f"{problem}; define only sample in its class")
        if self.mu_h != 1:
            problem = "the link budget sets the gains, and analog divides by their mean"
            raise BadKey("channel.mu_h", f"{problem}; remove it")
        if self.path_loss and (cell or not self._has_own_gains):
            raise BadKey(
                "channel.path_loss",
                "has no distances in metres, which a link budget needs; remove it, as link.cell "
                "places the clients",
            )
        if (
            cell
            and cell.points > 1
            and not (self.has_common_distribution and self._takes_any_array)
        ):
            problem = f"{self._label} describes one array at one site"
            raise BadKey("cell.access_points", f"{problem}; use a channel such as rayleigh or tdl")
        if cell and self._has_own_gains:
            self._check_own_cell(cell, is_absolute)

    def unscaled_power(self, key: Key, grid: Grid) -> float:
        """Return the population's absolute mean E|H|², before it is scaled to ``mu_h``."""
        return self._nominal_power(grid) * self.mean_path_gain(key, grid)

    def mean_path_gain(self, key: Key, grid: Grid) -> float:
        """Return the population's mean path gain, which is a factor of `unscaled_power`."""
        everyone = self._long_term_grid(grid)
        return float(np.mean(_client_gains(self, key, everyone) ** 2)) if self.path_loss else 1.0

    @property
    def clocked_speed(self) -> float:
        """The clients' speed in m/s if the fading can follow a clock, and otherwise 0."""
        return 0.0

    @property
    def follows_clock(self) -> bool:
        """Whether the clock, if there is one, sets the fading in place of ``correlation``."""
        return bool(self.clocked_speed)

    def standing(self) -> Self:
        """Return this channel with its ``speed_mps`` set to 0, if it has that key."""
        has_speed = "speed_mps" in type(self).model_fields
        return self.model_copy(update={"speed_mps": 0.0}) if has_speed else self

    def metres_moved(self, grid: Grid) -> float:
        """Return the distance in metres that each client has moved in its cell by ``grid.time``."""
        roams = self._cell and not self._cell.distances_m
        return self.clocked_speed * (grid.time or 0.0) if roams else 0.0

    @property
    def has_common_distribution(self) -> bool:
        """Whether all clients' fading comes from `sample`, and differs only by our path loss."""
        return not (self._has_own_gains or self._overrides_draw)

    def is_gaussian(self, grid: Grid) -> bool:
        """Return whether a client's gain is known to be complex Gaussian (Rayleigh fading)."""
        return self._raw(grid).is_rayleigh

    @property
    def is_stationary(self) -> bool:
        """Whether the clients' mean gains are known to be the same in every round."""
        return not self._overrides_draw

    @property
    def replays_rounds(self) -> bool:
        """Whether the model evolves in its own way, so that rounds may depend on one another."""
        return self._overrides_draw

    @property
    def is_normalised(self) -> bool:
        """Whether its draws have no physical scale, so that absolute powers need a cell."""
        return is_built_in(self) and not self._has_own_gains

    def draw_bytes(self, clients: int, grid: Grid) -> int:
        """Return the bytes of memory that drawing the taps of this many ``clients`` takes."""
        if grid.pairs == 1 or not self.has_common_distribution or self.flat:
            return 0  # little, or already held in a file
        taps = self._checked_sample(Key(0), 1, grid.of_any_client)
        return 2 * max(clients, self._group_size) * grid.client_antennas * taps.nbytes

    @property
    def has_distances(self) -> bool:
        return self._cell is not None

    def client_distances(self, key: Key, grid: Grid) -> np.ndarray:
        """Return each client's distance in metres from the nearest access point.

        Call it only if the channel `has_distances`.
        """
        assert self._cell is not None
        self._cell.check_population(grid.population)
        place = key.child("geometry"), grid.population, self.metres_moved(grid)
        return self._cell.path_lengths(*place).min(1)

    def tap_covariance(self, grid: Grid) -> np.ndarray:
        """Return the covariance E[h·hᴴ] [L, L] of one antenna's taps, for E|H|² = 1."""
        if self.flat:
            return np.ones((1, 1))
        return _covariance(self, grid.of_any_client) / self._raw(grid).power

    # The built-in channels override the methods below.

    @property
    def _has_own_gains(self) -> bool:
        """Whether the model itself gives each client a long-term gain."""
        return self._has_own_path_loss

    def _check_own_cell(self, cell: Cell, is_absolute: bool) -> None:
        raise BadKey("cell", f"{self._label} has its clients' gains already; remove the cell")

    def _nominal_power(self, grid: Grid) -> float:
        """Return the E|H|² that the draws of `sample` represent."""
        return self._raw(grid).power

    @property
    def _group_size(self) -> int:
        return 64

    def _sample_rounds(self, draws: Draws, grid: Grid) -> np.ndarray | None:
        """Draw static taps [rounds, clients, antennas, L] in one call, or return None."""
        return None

    def _draw_clients(self, key: Key, ids: list[int], grid: Grid) -> GroupDraw:
        """Draw the unscaled taps of ``ids``.

        Under a clock, one draw lasts the whole run, and its paths rotate in phase as time passes.
        """
        is_clocked = grid.time is not None
        rounds = [
            0 if is_clocked else self._round_of_draw(key, client, grid.round) for client in ids
        ]
        return gathered(self, key, ids, rounds, grid)

    def _draw_group(self, key: Key, index: int, grid: Grid) -> GroupDraw:
        gains = self._checked_sample(key.child("fading", grid.round, index), self._group_size, grid)
        return GroupDraw(gains if grid.instants else gains[None])

    def _round_of_draw(self, key: Key, client: int, round: int) -> int:
        """Return the round whose draw ``client`` uses in ``round``.

        Correlation is made by holding a draw for several rounds, which keeps the distribution of
        any model intact.
        """
        return last_renewal(key.child("renewal", client), round, self.correlation)

    def _raw_moments(self, grid: Grid) -> Moments:
        """Measure the moments of the unscaled draws of `sample`."""
        return measure(self._calibration_batches(grid), grid.occupied)

    def _raw_covariance(self, grid: Grid) -> np.ndarray:
        """Measure E[h·hᴴ] of the unscaled draws of `sample`."""
        rows = (taps.reshape(-1, taps.shape[-1]) for taps in self._calibration_batches(grid))
        total = sum(taps.T @ taps.conj() / len(taps) for taps in rows)
        return np.asarray(total) / (self._calibration_draws // _CALIBRATION_BATCH)

    def _calibration_batches(self, grid: Grid) -> Iterator[np.ndarray]:
        for batch in range(self._calibration_draws // _CALIBRATION_BATCH):
            yield self._checked_sample(Key(0).child("calibration", batch), _CALIBRATION_BATCH, grid)

    def _long_term_gains(self, key: Key, grid: Grid) -> np.ndarray:
        """Return each client's rms gain [population].

        Without a cell, the clients are placed in a ring of outer radius 1.
        """
        geometry = key.child("geometry")
        if self._cell:
            return np.sqrt(self._pair_gains(key, grid).mean(1))
        squared_distance = geometry.numpy().uniform(_NEAREST**2, 1, grid.population)
        exponent = _DEFAULT_EXPONENT if self.path_loss_exponent is None else self.path_loss_exponent
        return squared_distance ** (-exponent / 4)

    def _weighted_mean(self, key: Key, grid: Grid, weights: np.ndarray | None) -> float:
        """Return the mean |H| of unscaled draws, averaged over clients with any ``weights``."""
        return self._raw(grid).mean

    @model_validator(mode="after")
    def _exponent_applies(self) -> Self:
        if self.path_loss_exponent is not None and not self.path_loss:
            raise BadKey(
                "path_loss_exponent",
                "has no effect unless path_loss = true; set that, or use link.cell.exponent if "
                "the link has a cell",
            )
        if self.path_loss_exponent is not None and self._has_own_path_loss:
            raise BadKey("path_loss_exponent", "this channel has its own path loss; remove the key")
        return self

    def _draw_together(
        self, key: Key, clients: Sequence[int], grid: Grid, count: int
    ) -> Taps | None:
        if not self._samples_rounds or (self.follows_clock and grid.time is not None):
            return None
        ids, scales = self._ids_and_scales(key, clients, grid)
        draws = Draws(key.child("fading"), range(grid.round, grid.round + count), ids)
        if (raw := self._sample_rounds(draws, grid)) is None:
            return None
        gains = torch.from_numpy(raw * scales[:, None, None])
        mean_power = torch.from_numpy(self._raw(grid).power * scales**2)
        return Taps(gains, 0, mean_power, mean_power.new_zeros(count, len(ids)))

    @property
    def _samples_rounds(self) -> bool:
        return still_holds(type(self), "_sample_rounds", ["sample", "doppler_hz"])

    def _points(self, grid: Grid) -> int:
        """Return the number of access points, or 1 if they cannot share the antennas equally.

        In that case each antenna gets the mean of the points' gains.
        """
        points = self._cell.points if self._cell and self.path_loss else 1
        return 1 if grid.antennas % points else points

    def _pair_gains(self, key: Key, grid: Grid) -> np.ndarray:
        """Return the cell's absolute E|H|² [population, points]."""
        assert self._cell is not None
        place = key.child("geometry"), grid.population, self.metres_moved(grid)
        return self._cell.power_gains(*place)

    def _at_points(
        self,
        key: Key,
        clients: Sequence[int],
        grid: Grid,
        draw: Callable[[Channel, Key, Grid], Taps],
    ) -> Taps:
        ids, scales = self._ids_and_scales(key, clients, grid)
        pairs, level = (
            self._pair_gains(key, grid)[ids],
            self.model_copy(update={"path_loss": False}),
        )
        gains = np.sqrt(pairs / pairs.mean(1, keepdims=True)) * scales[:, None]
        return access_points.joined(partial(draw, level), key, grid, gains * self._raw(grid).mean)

    def _ids_and_scales(
        self, key: Key, clients: Sequence[int], grid: Grid
    ) -> tuple[list[int], np.ndarray]:
        ids = [int(client) for client in clients]
        if not ids or min(ids) < 0 or max(ids) >= grid.population:
            raise InputError(f"clients: give one or more ids from 0 to {grid.population - 1}")
        return ids, self._scales(key, grid)[ids if self.path_loss else [0] * len(ids)]

    def _raw(self, grid: Grid) -> Moments:
        raw = _calibrate(self, grid.of_any_client)
        if raw.mean == 0:
            raise InputError(
                f"channel: every tap of {self._label} is zero; it must return taps that are not "
                "all zero"
            )
        return raw

    def _scales(self, key: Key, grid: Grid) -> np.ndarray:
        """Return the factors that bring the mean |H| to ``mu_h``.

        They are [population], or [1] without path loss.
        """
        return _client_scales(self, key, self._long_term_grid(grid))

    def _long_term_grid(self, grid: Grid) -> Grid:
        """Reduce ``grid`` to the fields that the long-term gains depend on."""
        time = grid.time if self.metres_moved(grid) else None
        return Grid(grid.bandwidth_hz, grid.antennas, grid.population, 0, None, grid.occupied, time)

    def _checked_sample(self, key: Key, count: int, grid: Grid) -> np.ndarray:
        return sampling.antenna_by_antenna(self.sample, self._label, key, count, grid)

    @property
    def _label(self) -> str:
        return self.name or type(self).__name__

    def __hash__(self) -> int:
        # Channels key the caches below, and a user's fields may be lists.
        return hash((type(self), repr(vars(self))))


@lru_cache(maxsize=256)
def _calibrate(channel: Channel, grid: Grid) -> Moments:
    return channel._raw_moments(grid)


@lru_cache(maxsize=16)
def _client_scales(channel: Channel, key: Key, grid: Grid) -> np.ndarray:
    if not channel.path_loss:
        return np.full(1, channel.mu_h / channel._weighted_mean(key, grid, None))
    gains = _client_gains(channel, key, grid)
    each = np.sqrt(channel._pair_gains(key, grid)) if channel._points(grid) > 1 else gains
    return channel.mu_h * gains / (each.mean() * channel._weighted_mean(key, grid, gains))


@lru_cache(maxsize=16)
def _client_gains(channel: Channel, key: Key, grid: Grid) -> np.ndarray:
    if grid.population > MAX_POPULATION:
        raise InputError(
            f"{'link.cell' if channel._cell else 'channel.path_loss'}: needs a position for every "
            f"id below {grid.population:,}; number the clients from 0"
        )
    if channel._cell:
        channel._cell.check_population(grid.population)
    return channel._long_term_gains(key, grid)


@lru_cache(maxsize=16)
def _covariance(channel: Channel, grid: Grid) -> np.ndarray:
    return channel._raw_covariance(grid)


@lru_cache(maxsize=64)
def _with_path_loss(channel: Channel, cell: Cell | None) -> Channel:
    if cell is None and (channel.path_loss or not channel._has_own_gains):
        return channel
    placed = channel.model_copy(update={"path_loss": True})
    placed._cell = cell
    return placed


class _Channels(Family[Channel]):
    def build(self, value: object) -> Channel:
        """Build a channel from a name or a table, or from a Sionna channel model itself."""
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
        "multipath": "otaflsim.channels.rayleigh_taps:RayleighTaps",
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
