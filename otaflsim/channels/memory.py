"""Correlation across rounds without state: any round is computed directly from its key."""

from __future__ import annotations

import math

from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np

_NEGLIGIBLE = 1e-12
_STRIDE = 256


def gauss_markov(draws: Draws, correlation: float, shape: tuple[int, ...]) -> np.ndarray:
    """Draw CN(0, 1) values that follow z[t] = ρ·z[t−1] + √(1 − ρ²)·w[t] over the rounds.

    Rounds so far apart that their correlation is negligible are drawn independently. The rounds
    between them are filled in by bisection, each midpoint conditioned on its two ends.
    """

    def fresh(level: int, nodes: range) -> np.ndarray:
        return Draws(draws.key.child(level), nodes, draws.clients).complex_normal(*shape).numpy()

    def covering(span: int) -> range:
        """Return the indices of the multiples of ``span`` that enclose the rounds."""
        return range(draws.rounds[0] // span, -(-draws.rounds[-1] // span) + 1)

    if correlation == 1:
        return fresh(0, range(1)).repeat(len(draws.rounds), 0)
    span = 1
    while correlation**span > _NEGLIGIBLE:
        span *= 2
    values = fresh(0, covering(span))
    while span > 1:
        ends, span = covering(span), span // 2
        if len(ends) == 1:
            break
        r, wanted = correlation**span, covering(span)
        middles = r * (values[:-1] + values[1:]) + math.sqrt(1 - r**4) * fresh(span, ends[:-1])
        values = np.insert(values, range(1, len(ends)), middles / (1 + r**2), axis=0)
        values = values[wanted.start - 2 * ends.start :][: len(wanted)]
    return values


def last_renewal(key: Key, round: int, correlation: float) -> int:
    """Return the latest round, up to ``round``, that has a fresh channel draw.

    Each round has one with probability 1 − ρ.
    """
    if correlation == 0:
        return round
    for stretch in range(round // _STRIDE, -1, -1):
        first = stretch * _STRIDE
        coins = key.child(stretch).numpy().random(min(_STRIDE, round - first + 1))
        renewals = np.flatnonzero(coins >= correlation)
        if len(renewals):
            return first + int(renewals[-1])
    return 0
