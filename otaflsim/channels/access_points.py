"""A server whose antennas are distributed over several access points."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from otaflsim.channels.taps import Grid, Taps
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch

_MOST_ON_A_CIRCLE = 6
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def sites(count: int) -> np.ndarray:
    """Place two or more points x + jy so that each serves an equal part of the unit disc.

    Up to six stand at the centroids of equal sectors. More stand on a sunflower spiral.
    """
    index = np.arange(count)
    if count <= _MOST_ON_A_CIRCLE:
        return 2 / 3 * np.sinc(1 / count) * np.exp(2j * math.pi * index / count)
    return np.sqrt((index + 0.5) / count) * np.exp(1j * _GOLDEN_ANGLE * index)


def joined(draw: Callable[[Key, Grid], Taps], key: Key, grid: Grid, gains: np.ndarray) -> Taps:
    """Draw each access point's fading with ``draw``, and join them into one antenna array.

    The fading is multiplied by the amplitude ``gains`` [n, points]. The points share the grid's
    antennas equally, in order.
    """
    points = gains.shape[1]
    own = replace(grid, antennas=grid.antennas // points)
    each = [draw(key.child("access point", point), own) for point in range(points)]
    amplitudes = torch.from_numpy(gains.repeat(own.pairs, 1))

    def side_by_side(name: str) -> torch.Tensor:
        return torch.cat([getattr(taps, name) for taps in each], -2) * amplitudes[..., None]

    first, lost = each[0], torch.stack([taps.lost_energy for taps in each]).mean(0)
    powers = first.mean_power[:, None] * amplitudes.square()
    moving = None if first.gains_at is None else side_by_side("gains_at")
    return Taps(side_by_side("gains"), first.first_lag, powers.mean(1), lost, moving, powers)
