"""The positions and the shadowing of moving clients, as functions of the distance travelled."""

from __future__ import annotations

import math

from otaflsim.channels.memory import gauss_markov
from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np

DECORRELATION_M = 50.0
# The distance between two values of the shadowing. They differ by 1% of its standard deviation.
_STEP_M = 2**-8


def bounced(
    start: np.ndarray, headings: np.ndarray, metres: float, inner: float, outer: float
) -> np.ndarray:
    """Move positions x + jy in straight lines, reflecting off two circles about the origin.

    ``headings`` are in radians from the outward direction. A reflection preserves the distance b at
    which a path passes the origin. So every leg between the nearest and the farthest point has the
    same shape.
    """
    radius, spin = np.abs(start), np.where(np.sin(headings) < 0, -1, 1)
    if inner == outer:
        return start * np.exp(1j * spin * metres / outer)
    b, x = radius * np.abs(np.sin(headings)), radius * np.cos(headings)
    near, far = (np.sqrt(np.maximum(edge**2 - b**2, 0)) for edge in (inner, outer))

    def swept(along: np.ndarray) -> np.ndarray:
        """Return the angle from the path's nearest point to the point ``along`` from it."""
        return np.sign(along) * (np.arctan2(near + np.abs(along), b) - np.arctan2(near, b))

    leg, before = far - near, np.sign(x) * (np.abs(x) - near)
    laps, rest = np.divmod(before + metres + leg, 2 * leg)
    angle = 2 * laps * swept(leg) + swept(rest - leg) - swept(before)
    return np.hypot(b, near + np.abs(rest - leg)) * np.exp(1j * (np.angle(start) + spin * angle))


def shadowing(key: Key, start: np.ndarray, metres: float) -> np.ndarray:
    """Return the N(0, 1) shadowing values ``start`` [clients, points] after ``metres``.

    Values that are δ metres apart have the correlation exp(−δ/50 m).
    """
    step, correlation = round(metres / _STEP_M), math.exp(-_STEP_M / DECORRELATION_M)

    def process(index: int) -> np.ndarray:
        draws = Draws(key, range(index, index + 1), range(len(start)))
        return math.sqrt(2) * gauss_markov(draws, correlation, start.shape[1:])[0].real

    return process(step) + correlation**step * (start - process(0))
