"""Reads the grids of a ``[tune]`` table, and extends them beyond their edges."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.store.identity import is_incidental

MOST_STEPS = 3
"""How many values may be added beyond each edge of a grid."""
_HALVINGS = 4
_EXAMPLE = 'as in [tune] "algorithm.beta" = [0.01, 0.03, 0.1]'


@dataclass(frozen=True)
class Grid:
    """The values that the user gave for one tuned key."""

    key: str
    values: tuple[Any, ...]

    @property
    def has_edges(self) -> bool:
        """Whether the values are numbers, and enough of them to show a step."""
        return len(self.values) > 1 and all(type(value) in (int, float) for value in self.values)

    def setting(self, value: object) -> Table:
        """Return the changes that give the key ``value``, which may be a whole table."""
        return tables.flatten({self.key: value})

    def beyond(self, edge: float, side: int, step: int, *, is_whole: bool) -> Iterator[float]:
        """Yield the value of the ``step``-th extension, and then values ever nearer to ``edge``.

        ``side`` is 1 above the grid and -1 below it, and ``edge`` is the last value tried there.
        The nearer values are fallbacks for a key whose range excludes the first, as a momentum must
        stay below 1.
        """
        # A positive grid stays positive, because zero often switches a feature off. A step size of
        # zero would stop the learning.
        floor = 0 if min(self.values) > 0 and not self._is_in_decibels else -math.inf
        target = self._continued(side, step)
        target = target if target > floor else edge / 2
        for _ in range(_HALVINGS):
            within = min(abs(target - edge), abs(target)) / 10
            value = round(target) if is_whole else _shortest(target, within)
            if side * (value - edge) > 0 and value > floor:
                yield value
            target = (target + edge) / 2

    @property
    def _is_in_decibels(self) -> bool:
        return self.key.endswith(("_db", "_dbm"))

    def _continued(self, side: int, step: int) -> float:
        """Return the value that lies ``step`` steps beyond the grid on this ``side``.

        The steps are arithmetic for an evenly spaced grid, for decibels, and if one of the two
        outermost values is not positive. Otherwise they are geometric.
        """
        values = sorted(self.values)[::side]
        inner, edge = values[-2:]
        gaps = [after - before for before, after in pairwise(values)]
        is_even = len(gaps) > 1 and all(math.isclose(gap, gaps[0]) for gap in gaps)
        if is_even or self._is_in_decibels or min(inner, edge) <= 0:
            ratio = round(edge / (edge - inner) + step, 9)  # so that a zero is exact
            return float(ratio * (edge - inner)) if ratio else 0.0
        positive = [value for value in values if value > 0]
        return float(edge * (edge / positive[0]) ** (step / (len(positive) - 1)))


def _shortest(value: float, within: float) -> float:
    """Return the number with the fewest digits that is at most ``within`` from ``value``."""
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next(short for short in rounded if abs(short - value) <= within)


def is_tune(key: str) -> bool:
    return key.partition(".")[0] == "tune"


def without_tune(flat: Table) -> Table:
    return {key: value for key, value in flat.items() if not is_tune(key)}


def grids_of(flat: Table, case: Table) -> tuple[Grid, ...]:
    """Return the grids of one case.

    They are its own grids, and those of the sweep that it does not replace, fix or switch off.
    """
    shared = {} if case.get("tune") is False else _entries(flat)
    inherited = {k: v for k, v in shared.items() if not fixes(case, k)}
    entries = inherited | _entries(case)
    return tuple(Grid(key, tuple(values)) for key, values in entries.items() if values is not False)


def refuse_unused_grids(flat: Table, cases: list[Table]) -> None:
    used = [grid for case in cases for grid in grids_of(flat, case)]
    for key, values in _entries(flat).items():
        if values is not False and Grid(key, tuple(values)) not in used:
            raise InputError(
                f"tune.{key}: every case sets this key or has its own grid for it, so this grid "
                "is unused; remove it"
            )


def fixes(changes: Table, key: str) -> bool:
    """Return whether ``changes`` give ``key`` a value, or switch off the table that holds it."""
    off = tuple(f"{name}." for name, value in changes.items() if value is False or value is None)
    return key in changes or tables.other_spelling(key) in changes or key.startswith(off)


def _entries(flat: Table) -> Table:
    """Return the ``[tune]`` table of ``flat``, keyed by the config keys that it tunes."""
    if flat.get("tune", False) is not False:
        raise InputError(f"tune: should be a table of keys and their values, {_EXAMPLE}")
    entries = {k.removeprefix("tune."): v for k, v in flat.items() if k.startswith("tune.")}
    for key, values in entries.items():
        if values is False:
            continue
        if not (isinstance(values, list | tuple) and values):
            raise InputError(f"tune.{key}: a grid is a list of one value or more, {_EXAMPLE}")
        for changed in {name for value in values for name in tables.flatten({key: value})}:
            if reason := _why_not_tuned(changed):
                raise InputError(f"tune.{changed}: cannot be tuned, as {reason}")
    return entries


def _why_not_tuned(key: str) -> str:
    table = key.partition(".")[0]
    if table in ("rounds", "stop_at"):
        return "methods are compared at one length; to choose the best round, set patience"
    if key == "seed":
        return "the best seed is only luck; average over seeds with [sweep] seed = [0, 1, 2]"
    if (table in ("data", "novel") and key != "data.scaling") or key == "objective.name":
        return "its candidates' validation scores would not be comparable; make it an axis"
    return "it does not change what a run computes; remove it" if is_incidental(key) else ""
