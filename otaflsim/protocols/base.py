"""The seam between a protocol and the training loop."""

from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from otaflsim.core.family import Component
from otaflsim.core.settings import BadKey
from otaflsim.learning.algorithms import Algorithm
from otaflsim.links import Link
from otaflsim.protocols.devices import Devices
from otaflsim.protocols.parties import Parties
from otaflsim.protocols.round import ProtocolRound
from otaflsim.protocols.state import RunState

Seconds = Annotated[float, Field(gt=0, le=1e9)]


class Step(NamedTuple):
    """The outcome of one round."""

    state: RunState
    metrics: dict[str, float]
    """The round's losses, errors and costs."""
    snr_db: float | None = None
    """The uplink's mean SNR, or None if nothing was sent."""


class Protocol(Component):
    """Decides who computes and who sends when. Its fields are the keys of ``[protocol]``.

    The jobs in flight, their models and ``round.memory`` are checkpointed, so it resumes with no
    code of its own.
    """

    employs_everyone: ClassVar[bool] = False
    """Whether ``clients_per_round`` defaults to all clients, whatever the algorithm's default."""

    round_seconds: Seconds | None = None
    """The least time from the start of one round to that of the next. It turns the clock on."""

    @abstractmethod
    def direct(self, round: ProtocolRound) -> None:
        """Run one round, by calling the methods of ``round``."""

    # What the rest of otaflsim asks of a protocol.

    def step(self, parties: Parties, state: RunState) -> Step:
        """Run the round that follows ``state``, and leave ``state`` unchanged.

        The round is repeated from the same state if the device runs out of memory.
        """
        round = ProtocolRound(parties, state)
        self.direct(round)
        return Step(*round.finish(self.round_seconds or 0.0))

    @property
    def steps_per_round(self) -> int:
        """How often a client may compute and send in one round."""
        return 1

    @property
    def waits_for_all(self) -> bool:
        """Whether every client that is chosen sends in that round."""
        return False

    def check(self, algorithm: Algorithm, link: Link, devices: Devices | None) -> None:
        """Raise `BadKey`, with a key of the whole config, if the other tables do not suit."""

    def senders(self, places: int, population: int) -> int:
        """Return how many send together when ``places`` clients work, or raise `InputError`."""
        return places

    def link_for(self, link: Link) -> Link:
        """Return the config's ``link`` as the clients meet it under this protocol."""
        return link


def require_devices(key: str, devices: Devices | None) -> None:
    """Refuse a ``key`` of the protocol that tells the clients apart by their computing times."""
    if devices is None:
        raise BadKey(
            f"protocol.{key}",
            "needs a clock on which computing takes time; add a [devices] table, "
            'as with --set "devices={}"',
        )
