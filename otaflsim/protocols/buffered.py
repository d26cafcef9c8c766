"""FedBuff (Nguyen et al., AISTATS 2022), with the weights applied by the clients."""

from typing import ClassVar

from pydantic import Field, PositiveInt

from otaflsim.core.errors import InputError
from otaflsim.core.settings import BadKey
from otaflsim.learning.algorithms import Algorithm
from otaflsim.links import Link
from otaflsim.links.schedulers.round_robin import RoundRobin
from otaflsim.links.weights import check_weighable
from otaflsim.protocols.base import Protocol, require_devices
from otaflsim.protocols.devices import Devices
from otaflsim.protocols.round import ProtocolRound


class Buffered(Protocol):
    """Asynchronous FedBuff: the server steps whenever K clients have finished computing.

    Clients work at their own pace. The channel cannot store a partial sum, so the clients that have
    finished wait, and all K send together. The server receives (1/K)·Σ(1 + τ)^(−a)·Δ. Here Δ is a
    client's update, and its staleness τ is the number of server steps since it fetched the model.
    """

    employs_everyone: ClassVar[bool] = True

    size: PositiveInt = 10
    """The buffer size K: the number of clients that send together."""
    staleness_exponent: float = Field(0.5, ge=0, le=10)
    """The exponent a of the staleness weight (1 + τ)^(−a). At 0, a stale update counts as much as a
    fresh one."""

    def direct(self, round: ProtocolRound) -> None:
        round.broadcast(round.choose())
        done = round.by_finish(round.jobs)[: None if round.needs_everyone else self.size]
        weights = [(1 + job.staleness) ** -self.staleness_exponent for job in done]
        round.update(round.send(done, weights))

    def check(self, algorithm: Algorithm, link: Link, devices: Devices | None) -> None:
        require_devices("name", devices)
        if reason := algorithm.why_not_stale():
            problem = f"{algorithm.name} cannot use a stale upload, as {reason}"
            raise BadKey("protocol.name", f"{problem}; use synchronous, with a deadline")
        if link.chosen_scheduler.reads_channels or link.chosen_scheduler.reads_reports:
            raise BadKey(
                "link.scheduling",
                "picks by this round's channels or uploads, and under buffered a client sends "
                "rounds after it was picked; choose a scheduler that reads neither",
            )
        if isinstance(link.chosen_scheduler, RoundRobin):
            raise BadKey(
                "link.scheduling",
                "round-robin fixes whose turn each round is, and under buffered that client may "
                "still be at work; use uniform",
            )
        if self.staleness_exponent and algorithm.sends_over_link:
            check_weighable(link, "protocol.staleness_exponent", "set it to 0")

    def senders(self, places: int, population: int) -> int:
        if self.size > places:
            remedy = "lower it" + ", or raise clients_per_round" * (self.size <= population)
            raise InputError(
                f"protocol.size: a buffer of {self.size} never fills, as {places} clients work at "
                f"once; {remedy}"
            )
        return self.size
