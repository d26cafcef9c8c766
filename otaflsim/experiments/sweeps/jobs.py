"""Plans and executes the jobs of a sweep. A job is a point with its folder."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Protocol

from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.core.settings import Settings, Table
from otaflsim.data import Federation
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.lockstep import Turns, in_lockstep
from otaflsim.experiments.record import has_entries
from otaflsim.experiments.store.folder import METRICS, Folder
from otaflsim.experiments.store.names import Store
from otaflsim.experiments.sweeps.kinship import Kinship, kinship
from otaflsim.experiments.sweeps.points import Point, at_point
from otaflsim.experiments.sweeps.work import ExecutionContext


@dataclass(frozen=True)
class Job:
    """The work of one point. Points that are the same experiment share a folder."""

    point: Point
    identity: Table
    folder: Folder
    kinship: Kinship | None = None

    @property
    def rounds(self) -> int:
        return self.point.config.rounds

    def status(self) -> str:
        """Return ``done``, ``diverged``, ``failed`` or ``pending``, for the length now wanted."""
        manifest = self.folder.manifest()
        is_current = (
            has_entries(manifest, self.point.work.length) and manifest["status"] != "running"
        )
        is_lost = manifest.get("status") != "failed" and not (self.folder.path / METRICS).exists()
        return manifest["status"] if is_current and not is_lost else "pending"

    def rounds_done(self) -> int:
        return self.folder.manifest().get("round", 0)

    def record(self, status: str, message: str = "", **entries: object) -> None:
        """Write the job's status to its manifest, in the cases where no training run does."""
        done = self.rounds if status == "done" else self.rounds_done()
        progress = {"round": done} | self.point.work.length
        self.folder.write_manifest(
            self.identity, status=status, message=message, **progress, **entries
        )


class Monitor(Protocol):
    """Receives an executor's reports of progress."""

    def advanced(self, job: Job, rounds: int) -> None: ...
    def finished(self, job: Job, warned: Iterable[str]) -> None: ...


def data_of(point: Point) -> str:
    """Return a string that is equal for points that train on the same data partition."""
    return f"{point.config.seed:20} {point.work.data}"


Inspector = Callable[[Point, Table, Experiment | None], None]


class InvalidPoint(InputError):
    """A point's settings cannot run, whatever its folder holds."""


def plan(
    points: list[Point], store: Store, inspect: Inspector, variants: Sequence[Settings] = ()
) -> list[Job]:
    """Check each point, and return their jobs in the same order.

    ``inspect`` is called for each point while its data is loaded. Each experiment also reserves a
    folder for the length of each config in ``variants``, because a later plan may ask for it.
    """
    claims, kinships = {}, {}
    for _, group in groupby(sorted(points, key=data_of), key=data_of):
        experiment = None
        for point in group:
            try:
                identity, experiment = point.work.check(
                    experiment.federation if experiment else None
                )
            except InputError as error:
                raise InvalidPoint(str(at_point(error, point))) from None
            try:
                claims[id(point)] = store.claim(identity, point.config, experiment)
                kinships[id(point)] = kinship(experiment) if experiment else None
                inspect(point, identity, experiment)
            except InputError as error:
                raise at_point(error, point) from None
    ordered, jobs = [claims[id(point)] for point in points], []
    kept = [replace(claim, config=config) for claim in ordered for config in variants]
    for point, claim, path in zip(points, ordered, store.folders(ordered + kept), strict=False):
        job = Job(point, claim.identity, Folder(path), kinships[id(point)])
        if path not in claim.found:
            job.folder.check(job.identity)
        point.work.check_length(job.folder)
        jobs.append(job)
    return jobs


def teams(jobs: Sequence[Job], workers: int = 1) -> list[list[Job]]:
    """Group the jobs that can train in lockstep, in enough teams to occupy all ``workers``."""
    kin: dict[object, list[Job]] = {}
    for job in jobs:
        kin.setdefault(job.kinship or job.folder.path, []).append(job)
    found = []
    for own in kin.values():
        most = own[0].kinship.most if own[0].kinship else 1
        count = max(math.ceil(len(own) / most), math.ceil(workers * len(own) / len(jobs)))
        found += [own[first::count] for first in range(min(count, len(own)))]
    # Processes that lock their folders in the same order cannot deadlock.
    return [sorted(team, key=lambda job: job.folder.path) for team in found]


def execute(
    team: Sequence[Job],
    placement: Table,
    monitor: Monitor,
    federation: Federation | None = None,
) -> None:
    """Run a team of jobs to their ends, and record any failure in that job's folder.

    ``placement`` holds the ``threads`` and the ``device`` for a config that leaves them open.
    """
    data = cache(lambda: federation or team[0].point.work.read_data())

    def turns(job: Job) -> Turns:
        advanced = partial(monitor.advanced, job)
        site = ExecutionContext(job.folder, job.identity, placement, data(), advanced, job.record)
        yield from job.point.work.execute(site)

    in_lockstep([_guarded(job, turns(job), monitor) for job in team])


def execute_quietly(
    team: Sequence[Job], placement: Table, federation: Federation | None = None
) -> list[list[str]]:
    """Do as `execute` in a worker, and return each job's warnings."""
    monitor = _Quiet()
    execute(team, placement, monitor, federation)
    return [monitor.warned[job.folder.path] for job in team]


class _Quiet:
    def __init__(self) -> None:
        self.warned: dict[Path, list[str]] = {}

    def advanced(self, job: Job, rounds: int) -> None:
        pass

    def finished(self, job: Job, warned: Iterable[str]) -> None:
        self.warned[job.folder.path] = list(warned)


def _guarded(job: Job, turns: Turns, monitor: Monitor) -> Turns:
    """Keep a job's errors and warnings apart from those of its team."""
    warned: dict[str, None] = {}
    with closing(turns):
        while True:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SimulationWarning)
                try:
                    turn = next(turns, None)
                except Exception as error:  # a plug-in can raise anything, and the others go on
                    turn = None
                    job.record("failed", f"{type(error).__name__}: {error}")
            warned |= dict.fromkeys(str(warning.message) for warning in caught)
            if turn is None:
                break
            yield turn
    monitor.finished(job, warned)
