"""Expands a ``[sweep]`` table into points: every combination of its axes, cases and grids."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from otaflsim.core.errors import InputError, warn
from otaflsim.core.settings import Table
from otaflsim.experiments import overrides, tables
from otaflsim.experiments.config import Config
from otaflsim.experiments.link_study import LinkStudy
from otaflsim.experiments.store.migrate import sweeps as migrate
from otaflsim.experiments.store.migrate.keys import DEFAULTS_OF
from otaflsim.experiments.sweeps.axes import axes_of, cases_of, refuse_clash, swept_keys
from otaflsim.experiments.sweeps.given import PythonArguments
from otaflsim.experiments.sweeps.grids import (
    Grid,
    fixes,
    grids_of,
    refuse_unused_grids,
    without_tune,
)
from otaflsim.experiments.sweeps.validating import Validating
from otaflsim.experiments.sweeps.work import LinkOnly, Training, Work

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Point:
    label: str
    """The label of the point's case. It is empty if the sweep has no cases."""
    changes: Table
    """The values that the case, the axes and the grids set, by dotted key."""
    work: Work
    description: str = ""
    """The label and the values of the axes and grids, for messages."""
    crossing: "Crossing | None" = None
    choice: tuple[object, ...] = ()
    """The value that the point takes from each grid of its crossing."""

    @property
    def config(self) -> Config | LinkStudy:
        return self.work.config

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True, eq=False)
class Crossing:
    """One case at one value of every axis.

    It has a single point, or one candidate point for each combination of the values of ``grids``.
    """

    label: str
    case: Table
    on_axes: Table
    grids: tuple[Grid, ...]
    parse: Callable[[Table], Work]
    """Applies changes to the base config, and returns the resulting work."""

    def points(self, values: Sequence[Sequence[object]]) -> Iterator[Point]:
        """Yield a point for each combination of ``values``, which has a list for each grid."""
        return map(self.point, itertools.product(*values))

    def point(self, choice: tuple[object, ...]) -> Point:
        changes, tuned = self.case | self.on_axes, Table()
        for grid, value in zip(self.grids, choice, strict=True):
            problem = "is tuned, and is also set by an axis, a case or another grid; keep one"
            if fixes(changes | tuned, grid.key):
                raise InputError(f"{grid.key}: {problem}")
            refuse_clash(grid.setting(value), changes | tuned, problem)
            tuned |= grid.setting(value)
        description = self._described(self.on_axes | tuned)
        try:
            work = self.parse(changes | tuned)
        except InputError as error:
            raise at_point(self._with_remedy(error), description) from None
        return Point(self.label, changes | tuned, work, description, self, choice)

    def _with_remedy(self, error: InputError) -> InputError:
        """Add a remedy to the error if the sweep's grid tunes a key that this case lacks."""
        key, _, problem = str(error).partition(": ")
        if self.label and "key" in problem and key in (grid.key for grid in self.grids):
            return InputError(f'{error}; or give this case tune = {{ "{key}" = false }}')
        return error

    def __str__(self) -> str:
        return self._described(self.on_axes)

    def _described(self, changes: Table) -> str:
        return ", ".join(filter(None, [self.label, *(f"{k}={v}" for k, v in changes.items())]))


def expand(flat: Table, given: PythonArguments = Work.given) -> list[Point]:
    """Return the validated points of a flat config. With ``[updates]``, they do not train."""
    base = {k: v for k, v in without_tune(flat).items() if k.partition(".")[0] != "sweep"}
    points: dict[str, Point] = {}
    for crossing in _crossings(flat, base, given):
        for point in crossing.points([grid.values for grid in crossing.grids]):
            name = f"{point.label} {point.config!r} {_numbers(point.changes)}"
            if points.setdefault(name, point) is not point:
                raise InputError(f"sweep: has the point {point} twice; remove the repeated value")
    if DEFAULTS_OF not in base:  # a stored sweep has run as it stands
        _refuse_dropped_keys(base, list(points.values()))
        _refuse_unpaired_reference(list(points.values()))
    _warn_of_fixed_noise(list(points.values()))
    return list(points.values())


def _crossings(flat: Table, base: Table, given: PythonArguments) -> Iterator[Crossing]:
    axes, cases = axes_of(flat), cases_of(flat)
    grids = {label: grids_of(flat, case) for label, case in cases}
    refuse_unused_grids(flat, [case for _, case in cases])
    count = sum(math.prod(len(grid.values) for grid in own) for own in grids.values())
    if (count := count * math.prod(map(len, axes))) > MAX_POINTS:
        raise InputError(f"sweep: has {count:,} points, over the limit of {MAX_POINTS:,}; split it")
    is_link_only = any(key.partition(".")[0] == "updates" for key in base.keys() | swept_keys(flat))
    parse: Callable[[Table], Work] = partial(
        (LinkOnly if is_link_only else Training).parse, given=given
    )
    if any(grids.values()):
        if is_link_only:
            raise InputError("tune: a sweep with [updates] has no validation data; use an axis")
        parse = Validating(given).parse

    def with_changes(changes: Table) -> Work:
        return parse(tables.nest(migrate.point(base, changes)))

    for (label, case), values in itertools.product(cases, itertools.product(*axes)):
        fixed, on_axes = without_tune(case), Table()
        for value in values:
            problem = "this key is set by an axis and by a case or another axis; keep one"
            refuse_clash(value, fixed | on_axes, problem)
            on_axes |= value
        yield Crossing(label, fixed, on_axes, grids[label], with_changes)


def at_point(error: InputError, point: object) -> InputError:
    """Return ``error`` with the point that it concerns added to its message."""
    return InputError(f"{error} (at the point {point})") if str(point) else error


def _numbers(changes: Table) -> list[float]:
    """Return the swept numbers, which tell apart ideal links that differ only in unused keys."""
    radio = (value for key, value in changes.items() if not key.startswith(tables.BARE_NAMES))
    return [float(value) for value in radio if isinstance(value, int | float)]


def _refuse_dropped_keys(base: Table, points: list[Point]) -> None:
    unused = {key for key in base if base[key] != {}}
    for point in points:
        kept = overrides.override(base, point.changes)
        unused -= kept.keys()
        try:
            overrides.refuse_lost_noise(base, kept)
        except InputError as error:
            raise at_point(error, point) from None
    if unused:
        raise InputError(f"{', '.join(sorted(unused))}: no point of this sweep takes it; remove it")


def _refuse_unpaired_reference(points: list[Point]) -> None:
    """Refuse an ideal reference link whose scheduler would pick other clients than the radios'.

    An ideal link ranks the channels as a radio does only if it has as many antennas.
    """
    links = [p.config.link for p in points if p.config.link.chosen_scheduler.reads_channels]
    ideal = {link.grid().antennas for link in links if link.scheme == "ideal"}
    radios = {link.grid().antennas for link in links if link.scheme != "ideal"}
    if ideal and radios and not ideal & radios:
        raise InputError(
            f"link.antennas: ideal has {min(ideal)} and the radios {min(radios)}, so its scheduler "
            f"would pick other clients than theirs; set link.antennas = {min(radios)} for both"
        )


def _warn_of_fixed_noise(points: list[Point]) -> None:
    varied: dict[float, set[object]] = {}
    for point in points:
        flat = tables.flatten(point.config.to_table())
        if flat.get("link.sigma_g") and flat["link.scheme"] != "ideal":
            keys = ("data.clients", "clients_per_round", "updates.clients", "algorithm.name")
            varied.setdefault(flat["link.sigma_g"], set()).add(tuple(map(flat.get, keys)))
    if any(len(settings) > 1 for settings in varied.values()):
        warn(
            "this sweep varies the number of clients or the algorithm at a fixed link.sigma_g, "
            "which hides the gain from more clients and ignores the size of the updates; "
            "set link.snr_db for a comparison at equal power"
        )
