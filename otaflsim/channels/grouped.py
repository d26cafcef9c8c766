"""Channel draws that are made for a group of consecutive client ids at once, and cached."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

from otaflsim.channels.taps import Grid
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np


@dataclass(frozen=True)
class GroupDraw:
    """The unscaled draw of some clients."""

    gains: np.ndarray
    """The taps [instants, clients, antennas, L]. There is one instant if the grid names none."""
    first_lag: int = 0
    lost_energy: np.ndarray | None = None


class _Grouping(Protocol):
    @property
    def _group_size(self) -> int: ...
    def _draw_group(self, key: Key, index: int, grid: Grid) -> GroupDraw: ...
    def __hash__(self) -> int: ...


def gathered(
    channel: _Grouping, key: Key, ids: Sequence[int], rounds: Sequence[int], grid: Grid
) -> GroupDraw:
    """Gather the taps of each of ``ids`` from its group's draw in its entry of ``rounds``."""
    size, recall = channel._group_size, _recall_moving if grid.instants else _recall
    places = [(round, client // size) for client, round in zip(ids, rounds, strict=True)]
    groups = {
        (round, index): recall(channel, key, index, replace(grid, round=round))
        for round, index in dict.fromkeys(places)
    }
    rows = [(groups[place], client % size) for place, client in zip(places, ids, strict=True)]
    gains = np.stack([group.gains[:, row] for group, row in rows], axis=1)
    lost = [0.0 if group.lost_energy is None else group.lost_energy[row] for group, row in rows]
    return GroupDraw(gains, rows[0][0].first_lag, np.array(lost))


def _uncached_draw(channel: _Grouping, key: Key, index: int, grid: Grid) -> GroupDraw:
    return channel._draw_group(key, index, grid)


# Clients arrive a few at a time, and a held draw is wanted again in later rounds.
_recall = lru_cache(maxsize=128)(_uncached_draw)
_recall_moving = lru_cache(maxsize=4)(_uncached_draw)
