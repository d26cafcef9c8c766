"""A point with its folder: checked, executed, and read back."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Protocol

import pandas as pd

from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.core.keys import Key
from otaflsim.core.settings import Table
from otaflsim.data import Federation
from otaflsim.experiments.checks import check_link
from otaflsim.experiments.config import Config
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.hardware import Workers
from otaflsim.experiments.link_study import LinkStudy
from otaflsim.experiments.running import check_rounds, train
from otaflsim.experiments.store.folder import METRICS, Folder
from otaflsim.experiments.store.identity import CONTENT, UNKNOWN, changed_files, identify
from otaflsim.experiments.store.names import name_folders
from otaflsim.experiments.sweeps.points import Point, at_point


@dataclass(frozen=True)
class Job:
    """The work of one point. Points that are the same experiment share a folder."""

    point: Point
    identity: Table
    folder: Folder

    @property
    def rounds(self) -> int:
        return self.point.config.rounds

    def status(self) -> str:
        """``done``, ``diverged``, ``failed`` or ``pending``, for the rounds now wanted."""
        manifest = self.folder.manifest()
        is_current = manifest.get("rounds") == self.rounds and manifest["status"] != "running"
        is_lost = manifest.get("status") != "failed" and not (self.folder.path / METRICS).exists()
        return manifest["status"] if is_current and not is_lost else "pending"

    def rounds_done(self) -> int:
        return self.folder.manifest().get("round", 0)

    def record(self, status: str, message: str = "") -> None:
        """Write the manifest, where no training session does."""
        done = self.rounds if status == "done" else self.rounds_done()
        progress = {"round": done, "rounds": self.rounds}
        self.folder.write_manifest(self.identity, status=status, message=message, **progress)


class Monitor(Protocol):
    """What an executor tells as it works."""

    def advanced(self, job: Job, rounds: int) -> None: ...
    def finished(self, job: Job, warned: Iterable[str]) -> None: ...


def data_of(point: Point) -> str:
    """A text that is equal for points which train on the same partition."""
    return f"{point.config.seed:20} {getattr(point.config, 'data', '')!r}"


def _check(point: Point, federation: Federation | None) -> tuple[Table, Federation | None]:
    """A point's identity and data, once nothing is found that would stop it from running."""
    config = point.config
    try:
        if isinstance(config, LinkStudy):
            clients = config.updates.clients or len(config.updates.values(Key(config.seed)))
            check_link(config.link, clients)
            identity = identify(config, config.to_table(), config.link, clients)
            return identity | {"rounds": config.rounds}, None
        experiment = Experiment.prepare(config, federation=federation)
    except InputError as error:
        raise at_point(error, point) from None
    return experiment.identity, experiment.federation


def plan(points: list[Point], store: Path) -> list[Job]:
    """The job of each point, in their order, with its folder below ``store``."""
    identities = {}
    for _, group in groupby(sorted(points, key=data_of), key=data_of):
        federation = None
        for point in group:
            identities[id(point)], federation = _check(point, federation)
    runs = [(identities[id(point)], point.config) for point in points]
    jobs = []
    for point, (identity, _), path in zip(points, runs, name_folders(store, runs), strict=True):
        _refuse_unreadable(point, identity)
        job = Job(point, identity, Folder(path))
        job.folder.check(identity)
        check_rounds(job.folder, job.rounds_done(), job.rounds)
        jobs.append(job)
    return jobs


def _refuse_unreadable(point: Point, identity: Table) -> None:
    for key in point.changes:
        if identity.get(key + CONTENT) == UNKNOWN:
            raise InputError(
                f"{key}: the sweep cannot tell these objects apart; sweep a number or a name, and "
                "make the object from it in the plug-in"
            )


def execute(
    job: Job,
    placement: Table,
    *,
    federation: Federation | None = None,
    advanced: Callable[[int], None] = lambda _: None,
) -> list[str]:
    """Run a job to its end, record a failure in its folder, and return the warnings.

    ``placement`` holds the ``threads`` and the ``device`` for a config that leaves them open.
    """
    config = job.point.config
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SimulationWarning)
        try:
            if isinstance(config, LinkStudy):
                _measure(job, config)
            else:
                experiment = Experiment.prepare(_placed(config, placement), federation=federation)
                if changed_files(job.identity, experiment.identity):
                    raise InputError("a file of this point changed during the sweep; run it again")
                train(
                    experiment,
                    job.folder.path,
                    lambda past: advanced(past.round),
                    wait=True,
                    identity=job.identity,
                )
        except Exception as error:  # a plug-in can raise anything, and the other points go on
            job.record("failed", f"{type(error).__name__}: {error}")
    return list(dict.fromkeys(str(warning.message) for warning in caught))


def _placed(config: Config, placement: Table) -> Config:
    threads = config.threads or placement.get("threads")
    is_open = config.device in ("auto", "cuda")
    device = placement.get("device", config.device) if is_open else config.device
    return config.model_copy(update={"threads": threads, "device": device})


def _measure(job: Job, study: LinkStudy) -> None:
    with job.folder.locked(wait=True), Workers(1, side_by_side=False).torch_configured():
        job.record("running")
        job.folder.write_config(study.to_table())
        job.folder.write_table(METRICS, pd.DataFrame([study.measure()]))
        job.record("done")
