"""Packs a team of jobs as plain data, for a process that has not imported the sweep's plug-ins."""

from collections.abc import Sequence
from dataclasses import dataclass

from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.sweeps.given import PythonArguments
from otaflsim.experiments.sweeps.jobs import Job
from otaflsim.experiments.sweeps.points import Point
from otaflsim.experiments.sweeps.work import Work


@dataclass(frozen=True)
class PortableTeam:
    kind: type[Work]
    flats: list[Table]
    identities: list[Table]
    given: bytes

    @classmethod
    def of(cls, team: Sequence[Job]) -> "PortableTeam":
        flats, first = [tables.read(job.point.work.config) for job in team], team[0].point.work
        return cls(type(first), flats, [job.identity for job in team], first.given.packed)

    def unpack(self, folders: Sequence[Folder]) -> list[Job]:
        given = PythonArguments.unpack(self.given)
        points = (Point("", {}, self.kind.parse(tables.nest(flat), given)) for flat in self.flats)
        return list(map(Job, points, self.identities, folders))
