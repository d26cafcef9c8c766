"""Measured taps, replayed from a file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from otaflsim.channels.base import Channel, Grid, GroupDraw, Moments, Taps
from otaflsim.channels.calibration import band_power, measure
from otaflsim.core.errors import InputError, warn
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.core.settings import BadKey, suggest

MAX_TRACE_VALUES = 2**27
"""2 GiB as complex128."""


class Trace(Channel):
    """Round t and client n use ``taps[t, n]``, whose taps are ``1 / bandwidth_hz`` apart."""

    path: Path = Path("trace.npz")
    """A .npz or .mat file of [rounds, clients, taps] or [rounds, clients, antennas, taps]."""
    variable: str | None = None
    """The array's name, if the file holds several; ``s.h`` for a field of a MATLAB struct."""

    _has_own_path_loss: ClassVar[bool] = True
    _draws_by_itself: ClassVar[bool] = False

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.correlation:
            raise BadKey("correlation", "a trace has its own course in time; remove the key")
        if self.path.suffix.lower() not in (".npz", ".mat"):
            raise BadKey("path", f"should be a .npz or .mat file, got {str(self.path)!r}")
        return self

    def sample(self, rng: np.random.Generator, count: int, grid: Grid) -> np.ndarray:
        taps = self._recording(grid).taps
        return taps[rng.integers(len(taps), size=count), rng.integers(taps.shape[1], size=count)]

    @property
    def flat(self) -> bool:
        return _load(self).shape[-1] == 1

    def draw(self, key: Key, clients: Sequence[int], grid: Grid) -> Taps:
        rounds = len(self._recording(grid).taps)
        if grid.round >= rounds:
            message = f"{self.path} ends with round {rounds - 1}, and is replayed from its start"
            warn(message)
        return super().draw(key, clients, grid)

    @property
    def _group_size(self) -> int:
        return _load(self).shape[1]

    def _draw_group(self, key: Key, index: int, grid: Grid) -> GroupDraw:
        return GroupDraw(self._recording(grid).taps[None, grid.round])

    def _drawn_in(self, key: Key, client: int, round: int) -> int:
        return round % len(_load(self))

    def _raw_moments(self, grid: Grid) -> Moments:
        return Moments(float(self._recording(grid).means.mean()), 1.0)

    def _long_term_gains(self, key: Key, grid: Grid) -> np.ndarray:
        return self._recording(grid).rms[: grid.population]

    def _weighted_mean(self, key: Key, grid: Grid, weights: np.ndarray | None) -> float:
        return float(np.average(self._recording(grid).means[: grid.population], weights=weights))

    def _recording(self, grid: Grid) -> _Recording:
        recording = _levelled(self, grid.occupied)
        _, clients, antennas, _ = recording.taps.shape
        if antennas != grid.antennas:
            problem = f"holds {antennas} antennas, and the link uses {grid.antennas}"
            raise InputError(f"channel.path: {self.path} {problem}; make them equal")
        if clients < grid.population:
            problem = f"holds {clients} clients, and the link has {grid.population}"
            raise InputError(f"channel.path: {self.path} {problem}; use fewer clients")
        return recording

    def __hash__(self) -> int:
        # The file can be rewritten, so each channel reads it for itself.
        return id(self)


@dataclass(frozen=True)
class _Recording:
    taps: np.ndarray
    """[rounds, clients, antennas, L], each client scaled to unit mean power."""
    rms: np.ndarray
    """[clients]: the scale that was taken out."""
    means: np.ndarray
    """[clients]: the mean |H| of ``taps``."""


@lru_cache(maxsize=4)
def _levelled(trace: Trace, occupied: float) -> _Recording:
    taps = _load(trace)
    rms = np.sqrt([band_power(own, occupied).mean() for own in taps.swapaxes(0, 1)])
    if not rms.all():
        problem = f"has only zeros for client {np.argmin(rms)}; remove that client"
        raise InputError(f"channel.path: {trace.path} {problem}")
    taps = taps / rms[:, None, None]
    means = [measure([own], occupied).mean for own in taps.swapaxes(0, 1)]
    return _Recording(taps, rms, np.array(means))


@lru_cache(maxsize=4)
def _load(trace: Trace) -> np.ndarray:
    """The file's taps [rounds, clients, antennas, L]."""

    def refuse(problem: str) -> InputError:
        return InputError(f"channel.path: {trace.path} {problem}")

    if not trace.path.is_file():
        raise refuse("does not exist; give the path of a .npz or .mat file of taps")
    try:
        taps = _read(trace.path, trace.variable)
    except InputError as error:
        raise InputError(f"channel.path: {trace.path}: {error}") from None
    except Exception as error:  # each reader has its own errors for a damaged file
        raise refuse(f"cannot be read ({error}); save it again, as numeric arrays") from error
    if taps.dtype.kind not in "iufc" or not 2 <= taps.ndim <= 4 or taps.size == 0:
        found = f"{taps.dtype} {list(taps.shape)}"
        raise refuse(f"holds {found}; store complex [rounds, clients, taps]")
    if not np.isfinite(taps).all():
        raise refuse("holds NaN or infinity; remove or mend those rounds")
    # MATLAB drops a last axis of length one, so a flat trace arrives as [rounds, clients].
    shape = taps.shape if taps.ndim == 4 else (*taps.shape[:2], 1, -1)
    return taps.astype(complex).reshape(shape)


def _read(path: Path, name: str | None) -> np.ndarray:
    """The array of that name, in any letter case; without a name, the file's only one."""
    from otaflsim.core.arrays import open_variables

    with open_variables(path, _check_size) as variables:
        found = variables
        if name is not None:
            wanted = name.replace(".", "/")  # a struct's field, as MATLAB writes it
            found = [each for each in variables if each.name in (name, wanted)]
            found = found or [each for each in variables if each.name.lower() == wanted.lower()]
        if len(found) != 1:
            remedy = suggest(name or "", [each.name for each in variables])
            raise InputError(f"name the array of taps in channel.variable; {remedy}")
        return found[0].whole(_check_size)


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_TRACE_VALUES:
        raise InputError(
            f"an array of shape {list(shape)} is over the limit of {MAX_TRACE_VALUES:,} values; "
            "keep fewer rounds"
        )
