"""The round of federated averaging, in which all senders start from the same model."""

from collections.abc import Sequence

from pydantic import PositiveInt

from otaflsim.core.errors import InputError
from otaflsim.learning.algorithms import Algorithm
from otaflsim.links import Link
from otaflsim.protocols.base import Protocol, Seconds, require_devices
from otaflsim.protocols.devices import Devices
from otaflsim.protocols.round import ProtocolRound
from otaflsim.protocols.state import Job

_ROUNDING = 1e-9  # a job that takes exactly as long as the deadline is in time


class Synchronous(Protocol):
    """The chosen clients start from the same model, and those that finish in time send together."""

    deadline_seconds: Seconds | None = None
    """The longest time that the server waits for the clients, in seconds from the end of the
    downlink."""
    first: PositiveInt | None = None
    """The number of clients that the server waits for. It takes those that finish first, and drops
    the others as late."""

    def direct(self, round: ProtocolRound) -> None:
        jobs = round.broadcast(round.choose())
        in_time, ready = self.cut_off(round, jobs)
        round.wait_until(ready)
        round.update(round.send(in_time))

    def cut_off(self, round: ProtocolRound, jobs: list[Job]) -> tuple[Sequence[Job], float]:
        """Drop the late ``jobs``. Return the others, and the time at which the wait ends."""
        if self.waits_for_all or round.needs_everyone or not jobs:
            return jobs, max((job.finish for job in jobs), default=round.time)
        awaited = round.by_finish(jobs)[: self.first]
        ready = awaited[-1].finish
        if self.deadline_seconds:
            ready = min(ready, jobs[0].start + self.deadline_seconds)
        in_time = [job for job in awaited if job.finish <= ready + _ROUNDING * (ready - job.start)]
        round.drop(set(jobs) - set(in_time))
        return in_time, ready

    @property
    def waits_for_all(self) -> bool:
        return not (self.deadline_seconds or self.first)

    def check(self, algorithm: Algorithm, link: Link, devices: Devices | None) -> None:
        for key in ("deadline_seconds", "first"):
            if getattr(self, key):
                require_devices(key, devices)

    def senders(self, places: int, population: int) -> int:
        if self.first and self.first > places:
            raise InputError(
                f"protocol.first: waits for {self.first} clients, and only {places} compute for "
                "one server; lower it, or raise clients_per_round"
            )
        return self.first or places
