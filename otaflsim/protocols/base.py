"""The interface between a protocol and the training loop."""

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
    """Decides which clients compute and send, and when. Its fields are the keys of ``[protocol]``.

    A checkpoint stores the jobs in flight, their models and ``round.memory``. So a protocol needs
    no code of its own to resume a run.
    """

    employs_everyone: ClassVar[bool] = False
    """Whether ``clients_per_round`` defaults to all clients, whatever the algorithm's default."""

    round_seconds: Seconds | None = None
    """The shortest time, in seconds, from the start of one round to the start of the next. Setting
    it turns the simulated clock on."""

    @abstractmethod
    def direct(self, round: ProtocolRound) -> None:
        """Run one round, by calling the methods of ``round``."""

    # The rest of otaflsim calls the methods below.

    def step(self, parties: Parties, state: RunState) -> Step:
        """Run the round that follows ``state``, and leave ``state`` unchanged.

        The round is repeated from the same state if the device runs out of memory.
        """
        round = ProtocolRound(parties, state)
        self.direct(round)
        return Step(*round.finish(self.round_seconds or 0.0))

    @property
    def steps_per_round(self) -> int:
        """The number of times that a client may compute and send in one round."""
        return 1

    @property
    def waits_for_all(self) -> bool:
        """Whether every client that is chosen sends in that round."""
        return False

    def check(self, algorithm: Algorithm, link: Link, devices: Devices | None) -> None:
        """Raise `BadKey`, with a key of the whole config, if the other tables do not suit."""

    def senders(self, places: int, population: int) -> int:
        """Return how many clients send together when ``places`` clients compute at once.

        Raise `InputError` if the protocol cannot work with that number.
        """
        return places

    def link_for(self, link: Link) -> Link:
        """Return the link that the clients use under this protocol, given the config's ``link``."""
        return link


def require_devices(key: str, devices: Devices | None) -> None:
    """Raise `BadKey` for a ``key`` that needs computing times, if ``[devices]`` is absent."""
    if devices is None:
        raise BadKey(
            f"protocol.{key}",
            "needs a clock on which computing takes time; add a [devices] table, "
            'as with --set "devices={}"',
        )
