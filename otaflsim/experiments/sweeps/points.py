"""The points of a ``[sweep]`` table: every axis crossed with every case."""

import itertools
import math
from dataclasses import dataclass

from otaflsim.core.errors import InputError, warn
from otaflsim.core.settings import Table
from otaflsim.experiments import overrides, tables
from otaflsim.experiments.config import Config
from otaflsim.experiments.link_study import LinkStudy
from otaflsim.experiments.store.migrate import sweeps as migrate
from otaflsim.experiments.store.migrate.keys import DEFAULTS_OF
from otaflsim.experiments.sweeps.axes import axes_of, cases_of, refuse_clash, swept_keys
from otaflsim.experiments.sweeps.given import Given
from otaflsim.experiments.sweeps.work import LinkOnly, Training, Work

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Point:
    label: str
    """The case's label; empty without cases."""
    changes: Table
    """What the case and the axes set, by dotted key."""
    work: Work
    description: str = ""
    """The label and the values of the axes, for messages."""

    @property
    def config(self) -> Config | LinkStudy:
        return self.work.config

    def __str__(self) -> str:
        return self.description


def expand(flat: Table, given: Given = Work.given) -> list[Point]:
    """The validated points of a flat config. With an ``[updates]`` table they do not train."""
    base = {key: value for key, value in flat.items() if key.partition(".")[0] != "sweep"}
    axes, cases = axes_of(flat), cases_of(flat)
    count = len(cases) * math.prod(map(len, axes))
    if count > MAX_POINTS:
        raise InputError(f"sweep: has {count:,} points, over the limit of {MAX_POINTS:,}; split it")
    is_link_only = any(key.partition(".")[0] == "updates" for key in base.keys() | swept_keys(flat))
    kind = LinkOnly if is_link_only else Training
    points: dict[str, Point] = {}
    for (label, case), values in itertools.product(cases, itertools.product(*axes)):
        changes = dict(case)
        for value in values:
            refuse_clash(value, changes, "set by an axis and by a case or another axis; keep one")
            changes |= value
        shown = [f"{key}={value}" for key, value in changes.items() if key not in case]
        description = ", ".join(filter(None, [label, *shown]))
        try:
            work = kind.parse(tables.nest(migrate.point(base, changes)), given)
        except InputError as error:
            raise at_point(error, description) from None
        point = Point(label, changes, work, description)
        if points.setdefault(f"{label} {work.config!r} {_numbers(changes)}", point) is not point:
            raise InputError(f"sweep: has the point {point} twice; remove the repeated value")
    if DEFAULTS_OF not in base:  # a stored sweep has run as it stands
        _refuse_dropped_keys(base, list(points.values()))
        _refuse_unpaired_reference(list(points.values()))
    _warn_of_fixed_noise(list(points.values()))
    return list(points.values())


def at_point(error: InputError, point: object) -> InputError:
    """``error``, saying which point it concerns."""
    return InputError(f"{error} (at the point {point})") if str(point) else error


def _numbers(changes: Table) -> list[float]:
    """The swept numbers, which tell apart ideal links that differ only in unused radio keys."""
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
    """An ideal link ranks the channels as a radio does only if it has as many antennas."""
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
