"""A job as plain data, for a process that has imported none of the sweep's plug-ins."""

from dataclasses import dataclass

from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.config import Config
from otaflsim.experiments.link_study import LinkStudy
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.sweeps.jobs import Job
from otaflsim.experiments.sweeps.points import Point


@dataclass(frozen=True)
class PortableJob:
    kind: type[Config] | type[LinkStudy]
    flat: Table
    identity: Table

    @classmethod
    def of(cls, job: Job) -> "PortableJob":
        return cls(type(job.point.config), tables.read(job.point.config), job.identity)

    def unpack(self, folder: Folder) -> Job:
        config = self.kind.parse(tables.nest(self.flat))
        return Job(Point("", {}, config), self.identity, folder)
