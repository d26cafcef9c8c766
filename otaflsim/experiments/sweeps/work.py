"""Defines the two kinds of work that a point can be: training, or measuring a link alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import pandas as pd
import torch

from otaflsim.core.errors import Diverged, InputError
from otaflsim.core.settings import Table
from otaflsim.data import Federation
from otaflsim.experiments import memory, participation
from otaflsim.experiments.checks import check_link
from otaflsim.experiments.config import Config
from otaflsim.experiments.experiment import Experiment, load_data, table_in_force
from otaflsim.experiments.hardware import Workers
from otaflsim.experiments.link_study import LinkStudy
from otaflsim.experiments.lockstep import Turns
from otaflsim.experiments.record import check_rounds
from otaflsim.experiments.running import training
from otaflsim.experiments.store.checkpoint import CHECKPOINT
from otaflsim.experiments.store.folder import METRICS, Folder
from otaflsim.experiments.store.identity import changed_files, identify
from otaflsim.experiments.sweeps.given import PythonArguments
from otaflsim.experiments.timetable import Timetable


@dataclass(frozen=True)
class ExecutionContext:
    """Everything that a point needs from the place where it is executed."""

    folder: Folder
    identity: Table
    placement: Table
    """The ``threads`` and the ``device`` for a config that leaves them open."""
    federation: Federation | None
    """The point's data."""
    advanced: Callable[[int], None]
    """A function that is called with the number of rounds done."""
    record: Callable[..., None]
    """Writes a status, a message and further entries to the manifest."""


class Work(ABC):
    """The interface through which a sweep runs a point. The defaults suit work without data."""

    config: Config | LinkStudy
    given = PythonArguments()

    @classmethod
    @abstractmethod
    def parse(cls, table: Table, given: PythonArguments) -> Self: ...

    @abstractmethod
    def check(self, federation: Federation | None) -> tuple[Table, Experiment | None]:
        """Check that the work can run, and return its identity and any experiment."""

    @abstractmethod
    def execute(self, site: ExecutionContext) -> Turns:
        """Do the work, and record its outcome in the folder. Training yields between its rounds."""

    def read_data(self) -> Federation | None:
        return None

    @property
    def data(self) -> str:
        """A text that, with the seed, decides the data."""
        return ""

    @property
    def table(self) -> Table:
        """The config, as the point's folder keeps it."""
        return self.config.to_table()

    @property
    def length(self) -> Table:
        """The entries of a manifest that say how far the work was asked to go."""
        return {"rounds": self.config.rounds}

    def check_length(self, folder: Folder) -> None:
        """Refuse a folder whose work has already gone further."""
        check_rounds(folder, folder.manifest().get("round", 0), self.config.rounds)

    @property
    def device(self) -> str:
        return "cpu"

    @property
    def threads(self) -> int:
        """The smallest number of threads that the work needs."""
        return 1

    def check_machine(self) -> None:  # noqa: B027
        """Check that this machine can do the work.

        `check` cannot, as another machine may run it.
        """


@dataclass(frozen=True)
class Training(Work):
    config: Config
    given: PythonArguments = Work.given

    @classmethod
    def parse(cls, table: Table, given: PythonArguments) -> Self:
        return cls(Config.parse(table), given)

    def check(self, federation: Federation | None) -> tuple[Table, Experiment | None]:
        experiment = Experiment.prepare(
            self.config, self.given.model, self.given.clients, federation
        )
        return experiment.identity, experiment

    def execute(self, site: ExecutionContext) -> Turns:
        threads = self.config.threads or site.placement.get("threads")
        is_open = self.device in ("auto", "cuda")
        device = site.placement.get("device", self.device) if is_open else self.device
        placed = self.config.model_copy(update={"threads": threads, "device": device})
        experiment = Experiment.prepare(
            placed, self.given.model, self.given.clients, site.federation
        )
        if changed_files(site.identity, experiment.identity):
            raise InputError("a file that this point reads changed during the sweep; run it again")
        yield from training(
            experiment,
            site.folder.path,
            lambda past: site.advanced(past.round),
            in_sweep=True,
            identity=site.identity,
        )

    def read_data(self) -> Federation | None:
        return load_data(self.config, self.given.clients)

    @property
    def data(self) -> str:
        return f"{self.config.data!r} {self.config.objective.has_classes}"

    @property
    def table(self) -> Table:
        return table_in_force(self.config)

    @property
    def length(self) -> Table:
        return Timetable.of(self.config).length

    def check_length(self, folder: Folder) -> None:
        super().check_length(folder)
        stop_at = self.length["stop_at"]
        is_new = stop_at and folder.manifest().get("stop_at") != stop_at
        if is_new and (folder.path / CHECKPOINT).exists():
            history = folder.checkpoint(torch.device("cpu")).history
            Timetable.of(self.config).refuse_passed_cost(folder.path, history)

    @property
    def device(self) -> str:
        return self.config.device

    @property
    def threads(self) -> int:
        return self.config.threads or 1


@dataclass(frozen=True)
class LinkOnly(Work):
    config: LinkStudy

    @classmethod
    def parse(cls, table: Table, given: PythonArguments) -> Self:
        for name in given.names:
            raise InputError(
                f"{name}: a sweep with [updates] trains nothing; remove one of the two"
            )
        return cls(LinkStudy.parse(table))

    def check(self, federation: Federation | None) -> tuple[Table, Experiment | None]:
        study, (clients, _) = self.config, self.config.updates.shape()
        count = participation.places(study.clients_per_round, clients)
        study.updates.check_range(study.dtype)
        participation.refuse_idle_scheduler(study.link, study.clients_per_round, count, clients)
        check_link(study.link, clients, count)
        identity = identify(study, study.to_table(), study.link, clients)
        return identity | {"rounds": study.rounds}, None

    def execute(self, site: ExecutionContext) -> Turns:
        yield from ()
        with site.folder.locked(wait=True), Workers(1, side_by_side=False).torch_configured():
            site.record("running", "")
            site.folder.write_config(self.config.to_table())
            try:
                row, status, message = self.config.measure(), "done", ""
            except Diverged as error:
                row, status, message = {"mse": float("nan")}, "diverged", str(error)
            site.folder.write_table(METRICS, pd.DataFrame([row]))
            snr_db = row.get("snr_db")
            assumed = "" if snr_db is None else self.config.link.stated_assumptions(snr_db)
            site.record(status, message, assumed=assumed)

    def check_machine(self) -> None:
        memory.require(self.config.memory_need())
