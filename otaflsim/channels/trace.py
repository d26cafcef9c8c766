"""Measured taps or frequency responses, replayed from a file."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from otaflsim.channels.base import Channel, Grid, Moments, Taps
from otaflsim.channels.calibration import band_power, measure
from otaflsim.channels.grouped import GroupDraw
from otaflsim.channels.subcarriers import as_taps, look_like_responses
from otaflsim.channels.trace_values import Unit, as_amplitudes, is_delays, match_tap_spacing
from otaflsim.core.errors import InputError, warn
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.core.settings import BadKey, suggest

MAX_TRACE_VALUES = 2**27
"""The largest number of values in a trace, which take 2 GiB as complex128."""

Axis = Literal["rounds", "clients", "antennas", "taps", "subcarriers"]
_ORDER = ("rounds", "clients", "antennas", "taps")
_RESPONSE_NAME = re.compile(r"freq(?!(uency)?.?(sel|flat))|cfr|subcarrier", re.IGNORECASE)
_OR_AXES = "or give the order of its axes in channel.axes"


class Trace(Channel):
    """Replays measured channels from a file, with ``taps[t, n]`` for client n in round t.

    The taps are ``1 / bandwidth_hz`` seconds apart.
    """

    path: Path = Path("trace.npz")
    """The .npz or .mat file. By default its array is [rounds, clients, taps] or
    [rounds, clients, antennas, taps]."""
    variable: str | None = None
    """The name of the array, if the file holds several. Write ``s.h`` for the field h of a MATLAB
    struct s."""
    axes: tuple[Axis, ...] | None = None
    """The array's axes in their order, such as ``["subcarriers", "clients", "rounds"]``. Axes of
    length one may be left out. The default is the order given for `path`."""
    domain: Literal["time", "frequency", "fft"] | None = None
    """Whether the array holds taps (``time``) or a frequency response on subcarriers that fill the
    band. Under ``frequency`` the subcarriers run from the lowest to the highest. Under ``fft`` they
    start at the carrier, in FFT order. By default the array is read as taps, but one that looks
    like a response is refused until this key is given."""
    unit: Unit | None = None
    """The unit of real values: ``amplitude``, ``power``, ``db`` for gains in dB, or ``loss-db`` for
    losses in dB. By default they are read as amplitudes, but values that could be in another unit
    are refused until this key is given."""
    ignore_delays: bool | None = None
    """Whether to read the array as evenly spaced taps although the file holds other delays for
    them, in a variable such as ``tau``. By default such a file is refused."""

    _has_own_path_loss: ClassVar[bool] = True
    _takes_client_arrays: ClassVar[bool] = False
    _overrides_draw: ClassVar[bool] = False

    @field_validator("axes", mode="before")
    @classmethod
    def _in_any_case(cls, axes: object) -> object:
        if isinstance(axes, list | tuple):
            return [str(axis).lower() for axis in axes]
        return axes

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.correlation:
            raise BadKey(
                "correlation",
                "a trace already fixes how the channel changes between rounds; remove the key",
            )
        if self.path.suffix.lower() not in (".npz", ".mat"):
            raise BadKey("path", f"should be a .npz or .mat file, got {str(self.path)!r}")
        if (axes := self.axes) is not None:
            if "clients" not in axes or len(set(axes)) < len(axes):
                raise BadKey("axes", "should name clients, and no axis twice; correct the list")
            if "subcarriers" in axes and not self._holds_responses:
                raise BadKey("domain", 'axes has subcarriers; set it to "frequency" or "fft"')
            if "taps" in axes and self._holds_responses:
                raise BadKey("axes", "a frequency response has no taps; name that axis subcarriers")
        return self

    @property
    def _holds_responses(self) -> bool:
        return self.domain in ("frequency", "fft")

    def sample(self, rng: np.random.Generator, count: int, grid: Grid) -> np.ndarray:
        taps = self._recording(grid).taps
        return taps[rng.integers(len(taps), size=count), rng.integers(taps.shape[1], size=count)]

    @property
    def replays_rounds(self) -> bool:
        return True

    @property
    def flat(self) -> bool:
        return _load(self).taps.shape[-1] == 1

    def draw(self, key: Key, clients: Sequence[int], grid: Grid) -> Taps:
        rounds = len(self._recording(grid).taps)
        if grid.round >= rounds and "rounds" in (self.axes or _ORDER):
            message = f"{self.path} ends with round {rounds - 1}, and is replayed from its start"
            warn(message)
        return super().draw(key, clients, grid)

    @property
    def _group_size(self) -> int:
        return _load(self).taps.shape[1]

    def _draw_group(self, key: Key, index: int, grid: Grid) -> GroupDraw:
        return GroupDraw(self._recording(grid).taps[None, grid.round], _load(self).first_lag)

    def _round_of_draw(self, key: Key, client: int, round: int) -> int:
        return round % len(_load(self).taps)

    def _raw_moments(self, grid: Grid) -> Moments:
        return Moments(float(self._recording(grid).means.mean()), 1.0)

    def _long_term_gains(self, key: Key, grid: Grid) -> np.ndarray:
        return self._recording(grid).rms[: grid.population]

    def _weighted_mean(self, key: Key, grid: Grid, weights: np.ndarray | None) -> float:
        return float(np.average(self._recording(grid).means[: grid.population], weights=weights))

    def _recording(self, grid: Grid) -> _Recording:
        recording = _normalised_recording(self, grid.occupied)
        _, clients, antennas, _ = recording.taps.shape
        _check_delays(self, grid.bandwidth_hz)
        if antennas != grid.antennas:
            problem = f"holds {antennas} antennas, and the link uses {grid.antennas}"
            raise InputError(f"channel.path: {self.path} {problem}; make them equal, {_OR_AXES}")
        if clients < grid.population:
            problem = f"holds {clients} clients, and the link has {grid.population}"
            raise InputError(f"channel.path: {self.path} {problem}; use fewer clients, {_OR_AXES}")
        return recording

    def __hash__(self) -> int:
        # The file can be rewritten, so each channel reads it for itself.
        return id(self)


@dataclass(frozen=True)
class _File:
    taps: np.ndarray
    """The taps [rounds, clients, antennas, L], at the scale at which they were stored."""
    first_lag: int = 0
    delays: dict[str, np.ndarray] = field(default_factory=dict)
    """The file's other variables that seem to give each tap a delay, by name."""


@dataclass(frozen=True)
class _Recording:
    taps: np.ndarray
    """The taps [rounds, clients, antennas, L], with each client scaled to unit mean power."""
    rms: np.ndarray
    """Each client's rms gain [clients], by which its taps were divided."""
    means: np.ndarray
    """Each client's mean |H| [clients], after that scaling."""


@lru_cache(maxsize=4)
def _check_delays(trace: Trace, bandwidth_hz: float) -> None:
    for name, delays in _load(trace).delays.items():
        if not match_tap_spacing(delays, _load(trace).taps.shape[-1], bandwidth_hz):
            raise InputError(
                f"channel.path: {trace.path} holds the delays {name!r}, which are not those of "
                f"taps 1 / {bandwidth_hz:g} s apart; set link.bandwidth_hz to the rate of those "
                "delays, or turn the paths into taps, as Sionna's cir_to_time_channel does; if "
                "they belong to another array, set channel.ignore_delays = true"
            )


@lru_cache(maxsize=4)
def _normalised_recording(trace: Trace, occupied: float) -> _Recording:
    taps = _load(trace).taps
    rms = np.sqrt([band_power(own, occupied).mean() for own in taps.swapaxes(0, 1)])
    if not rms.all():
        problem = f"has only zeros for client {np.argmin(rms)}; remove that client"
        raise InputError(f"channel.path: {trace.path} {problem}")
    taps = taps / rms[:, None, None]
    means = [measure([own], occupied).mean for own in taps.swapaxes(0, 1)]
    return _Recording(taps, rms, np.array(means))


@lru_cache(maxsize=4)
def _load(trace: Trace) -> _File:
    def refuse(problem: str) -> InputError:
        return InputError(f"channel.path: {trace.path} {problem}")

    if not trace.path.is_file():
        raise refuse("does not exist; give the path of a .npz or .mat file of taps")
    try:
        name, taps, delays = _read(trace)
    except InputError as error:
        raise InputError(f"channel.path: {trace.path}: {error}") from None
    except Exception as error:  # each reader has its own errors for a damaged file
        raise refuse(f"cannot be read ({error}); save it again, as numeric arrays") from error
    if taps.dtype.kind not in "iufc" or taps.size == 0:
        found = f"{taps.dtype} {list(taps.shape)}"
        raise refuse(f"holds {found}; store complex [rounds, clients, taps]")
    if not np.isfinite(taps).all():
        raise refuse("holds NaN or infinity; remove or correct those rounds")
    taps, domain = _arranged(taps, trace), trace.domain
    try:
        taps = as_amplitudes(taps, name, trace.unit)
    except InputError as error:
        raise refuse(str(error)) from None
    if trace._holds_responses:
        return _File(*as_taps(taps if domain == "fft" else np.fft.ifftshift(taps, axes=-1)))
    length = taps.shape[-1]
    if domain is None and length > 1 and (_RESPONSE_NAME.search(name) or look_like_responses(taps)):
        raise refuse(
            'looks like a frequency response; set channel.domain to "frequency" if it starts at '
            'the lowest subcarrier, to "fft" if it starts at the carrier, or to "time" if these '
            "are taps"
        )
    fitting = {name: own for name, own in delays.items() if length > 1 and length in own.shape}
    return _File(taps, delays=fitting)


def _arranged(stored: np.ndarray, trace: Trace) -> np.ndarray:
    """Rearrange the ``stored`` array as [rounds, clients, antennas, taps or subcarriers]."""
    found = f"{trace.path} has shape {list(stored.shape)}"
    if (axes := trace.axes) is None:
        if not 2 <= stored.ndim <= 4:
            raise InputError(f"channel.path: {found}; store [rounds, clients, taps], {_OR_AXES}")
        # MATLAB drops a last axis of length one, so a flat trace arrives as [rounds, clients].
        return stored if stored.ndim == 4 else stored.reshape(*stored.shape[:2], 1, -1)
    if stored.ndim > len(axes):
        stored = stored.squeeze()
    elif trace.path.suffix.lower() == ".mat":
        stored = stored.reshape(stored.shape + (1,) * (len(axes) - stored.ndim))
    if stored.ndim != len(axes):
        raise InputError(
            f"channel.axes: names {len(axes)} axes, but {found}; name each axis that is longer "
            "than one"
        )
    names: list[str] = ["taps" if axis == "subcarriers" else axis for axis in axes]
    names += [axis for axis in _ORDER if axis not in names]
    whole = stored.reshape(stored.shape + (1,) * (len(_ORDER) - stored.ndim))
    return np.ascontiguousarray(whole.transpose([names.index(axis) for axis in _ORDER]))


def _read(trace: Trace) -> tuple[str, np.ndarray, dict[str, np.ndarray]]:
    """Read the name and the values of the trace's array, and any delays beside it.

    The array's name matches in any letter case. Without a name, it is the file's only one.
    """
    from otaflsim.core.arrays import open_variables

    with open_variables(trace.path, _check_size) as variables:
        found, name = variables, trace.variable
        if name is not None:
            wanted = name.replace(".", "/")  # a struct's field, as MATLAB writes it
            found = [each for each in variables if each.name in (name, wanted)]
            found = found or [each for each in variables if each.name.lower() == wanted.lower()]
        if len(found) != 1:
            remedy = suggest(name or "", [each.name for each in variables])
            raise InputError(f"name the array of taps in channel.variable; {remedy}")
        is_checked = not (trace.ignore_delays or trace._holds_responses)
        others = [v for v in variables if is_checked and v is not found[0]]
        delays = {v.name: v.whole(_check_size) for v in others if v.shape and is_delays(v.name)}
        return found[0].name, found[0].whole(_check_size), delays


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_TRACE_VALUES:
        raise InputError(
            f"an array of shape {list(shape)} is over the limit of {MAX_TRACE_VALUES:,} values; "
            "keep fewer rounds"
        )
