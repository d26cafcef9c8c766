"""The adapter for any Sionna channel model that a user has built."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from otaflsim.channels import backend
from otaflsim.channels.base import Grid
from otaflsim.channels.grouped import GroupDraw
from otaflsim.channels.link_level import TDL
from otaflsim.channels.multipath import Multipath, Paths, Request
from otaflsim.core.errors import InputError
from otaflsim.core.family import load_reference
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.core.settings import BadKey

_PROBE_BATCH = 64
_POWER_CALLS = 128
_PROBE_RATE_HZ = 1e5
_ENERGY_COVERED = 0.9999


class SionnaModel(Multipath):
    """Wraps your own Sionna uplink model, with one receiver and single-antenna transmitters.

    If the model has one transmitter, each client is an independent draw of it. If it has more,
    client n is transmitter n.
    """

    model: Any = None
    """The Sionna model, or a reference ``"mine.py:name"`` to a variable that holds it. The default
    is Sionna's TDL-A."""
    max_delay_seconds: float | None = Field(None, gt=0)
    """The longest path delay in seconds that the taps cover. By default they cover 99.99% of the
    energy."""

    _takes_any_array: ClassVar[bool] = False
    _takes_client_arrays: ClassVar[bool] = False

    @model_validator(mode="after")
    def _model_can_be_called(self) -> Self:
        reference = isinstance(self.model, str) and ":" in self.model
        if not (self.model is None or reference or callable(self.model)):
            wanted = 'a Sionna channel model, or "mine.py:name"'
            raise BadKey("model", f"expected {wanted}, got {self.model!r}")
        return self

    @property
    def flat(self) -> bool:
        return _survey(self).last_delay == 0

    @property
    def doppler_hz(self) -> float:
        return _survey(self).doppler_hz

    @property
    def is_normalised(self) -> bool:
        return False

    @property
    def _group_size(self) -> int:
        gains = _survey(self).long_term_gains
        return super()._group_size if gains is None else len(gains)

    @property
    def _has_fixed_positions(self) -> bool:
        return _survey(self).long_term_gains is not None

    @property
    def _has_own_gains(self) -> bool:
        return self._has_fixed_positions

    @property
    def _max_delay(self) -> float:
        return self.max_delay_seconds or _survey(self).last_delay

    def _paths(self, request: Request) -> Paths:
        survey = _survey(self)
        if request.antennas != survey.antennas:
            raise InputError(
                f"channel.model: has {survey.antennas} receive antennas, and the link uses "
                f"{request.antennas}; make them equal"
            )
        if survey.long_term_gains is None:
            return backend.one_link_each(survey.model, request)
        count, gains, delays = len(request.clients), [], []
        for repeat in range(math.ceil(count / len(survey.long_term_gains))):
            again = replace(request, fading=request.fading.child(repeat))
            paths = _by_transmitter(survey.model, 1, again)[0]
            gains.append(paths.gains / survey.long_term_gains[:, None, None, None])
            delays.append(paths.delays)
        return Paths(np.concatenate(gains)[:count], np.concatenate(delays)[:count])

    def _draw_group(self, key: Key, index: int, grid: Grid) -> GroupDraw:
        self._transmitter_gains(grid.population)
        return super()._draw_group(key, index, grid)

    def _long_term_gains(self, key: Key, grid: Grid) -> np.ndarray:
        gains = self._transmitter_gains(grid.population)
        if gains is None:
            return super()._long_term_gains(key, grid)
        if self.path_loss_exponent is not None:
            raise InputError(
                "channel.path_loss_exponent: the model has its own path loss; remove it"
            )
        return gains

    def _transmitter_gains(self, population: int) -> np.ndarray | None:
        gains = _survey(self).long_term_gains
        if gains is not None and population > len(gains):
            raise InputError(
                f"channel.model: has {len(gains)} transmitters for {population} clients; give it "
                "one transmitter, or one for each client"
            )
        return None if gains is None else gains[:population]

    def __hash__(self) -> int:
        # The model can be changed in place, so no two channels may share what was measured of it.
        return id(self)


@dataclass(frozen=True)
class _Survey:
    model: Any
    antennas: int
    last_delay: float
    doppler_hz: float
    long_term_gains: np.ndarray | None
    """Each transmitter's rms gain, or None if there is only one transmitter."""


@lru_cache(maxsize=16)
def _survey(channel: SionnaModel) -> _Survey:
    """Measure a model's antennas, delays, Doppler shift and long-term gains from trial draws."""
    request = Request(Key(0), Key(0), range(_PROBE_BATCH), 1, steps=2, rate_hz=_PROBE_RATE_HZ)
    # The seed makes a topology that the user's file draws the same in every process.
    with backend.seeded(Key(0)), backend.global_generators_kept():
        model = load_reference(channel.model) if isinstance(channel.model, str) else channel.model
        if model is None:
            model = TDL()._build(1)
        draws = _trial_draws(model, request)
    transmitters, antennas = draws[0].gains.shape[:2]
    if transmitters > 1:
        for call in range(_POWER_CALLS):
            again = replace(request, fading=Key(0).child(call))
            draws += _by_transmitter(model, _PROBE_BATCH, again)
    powers = np.mean([paths.energies.sum(axis=-1) for paths in draws], axis=0)
    if not np.all(np.isfinite(powers) & (powers > 0)):
        raise InputError(
            "channel.model: a transmitter's gain is zero or not finite; correct the model's "
            "topology or path loss"
        )

    energies = np.stack([paths.energies / powers[:, None] for paths in draws])
    delays = np.stack([paths.delays for paths in draws])
    last_delay = np.quantile(delays, _ENERGY_COVERED, weights=energies, method="inverted_cdf")
    gains = np.stack([paths.gains for paths in draws]) / np.sqrt(powers)[:, None, None, None]
    change = np.linalg.norm(gains[..., 1] - gains[..., 0]) / np.linalg.norm(gains[..., 0])
    # In Jakes's spectrum the largest shift is √2 times the RMS shift.
    doppler_hz = math.sqrt(2) * float(change) * _PROBE_RATE_HZ / (2 * math.pi)
    own_gains = np.sqrt(powers) if transmitters > 1 else None
    return _Survey(model, antennas, float(last_delay), doppler_hz, own_gains)


def _trial_draws(model: Any, request: Request) -> list[Paths]:
    try:
        first, again = (backend.call(model, _PROBE_BATCH, request)[0] for _ in range(2))
    except Exception as error:  # a user's model can raise anything
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(
            f"channel.model: calling it failed ({problem}); it must run as model(batch_size, "
            "num_time_steps, sampling_frequency)"
        ) from error
    if first.ndim != 7 or first.shape[1] != 1 or first.shape[4] != 1:
        raise InputError(
            f"channel.model: returned gains of shape {list(first.shape)}; build it for the uplink, "
            "with one receiver and one antenna at each transmitter"
        )
    if not np.array_equal(first, again, equal_nan=True):
        raise InputError(
            "channel.model: its draws do not repeat under Sionna's seed; draw from Sionna's "
            "generator, or replay stored taps with the trace channel"
        )
    if first.shape[0] != _PROBE_BATCH and (first.shape[0] != 1 or first.shape[3] == 1):
        raise InputError(
            "channel.model: its batch size is fixed; set a topology of batch size 1 with "
            "a transmitter for each client, and at least two"
        )
    return _by_transmitter(model, _PROBE_BATCH, request)


def _by_transmitter(model: Any, batch: int, request: Request) -> list[Paths]:
    """Draw the paths of all transmitters, for each member of the batch."""
    gains, delays = backend.call(model, batch, request)
    members = zip(gains[:, 0, :, :, 0], delays[:, 0], strict=True)
    return [Paths(gain.swapaxes(0, 1), delay) for gain, delay in members]
