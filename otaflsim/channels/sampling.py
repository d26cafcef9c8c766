"""Checked calls of a channel's ``sample``, which a user may have written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from otaflsim.channels.taps import Grid
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np

Sample: TypeAlias = "Callable[[np.random.Generator, int, Grid], np.ndarray]"


def checked(sample: Sample, label: str, key: Key, count: int, grid: Grid) -> np.ndarray:
    """Call ``sample``, and check that it returns finite taps [count, pairs, L].

    If the grid has instants, the taps have a further first axis over them.
    """
    taps = np.asarray(sample(key.numpy(), count, grid), dtype=complex)
    wanted = (*([len(grid.instants)] if grid.instants else []), count, grid.pairs)
    if taps.shape[:-1] != wanted or taps.size == 0:
        shape = ", ".join(map(str, wanted))
        problem = f"returned shape {list(taps.shape)}; return [{shape}, taps]"
        raise InputError(f"channel: sample() of {label} {problem}")
    if not np.isfinite(taps).all():
        raise InputError(
            f"channel: sample() of {label} returned NaN or infinity; it must return finite "
            "complex taps [count, antennas, L]"
        )
    return taps


def antenna_by_antenna(sample: Sample, label: str, key: Key, count: int, grid: Grid) -> np.ndarray:
    """Draw checked taps, with an independent draw for each of a client's antennas."""
    several = grid.client_antennas
    if several == 1:
        return checked(sample, label, key, count, grid)
    taps = checked(sample, label, key, count * several, replace(grid, client_antennas=1))
    *instants, _, antennas, length = taps.shape
    taps = taps.reshape(*instants, count, several, antennas, length).swapaxes(-2, -3)
    return taps.reshape(*instants, count, grid.pairs, length)
