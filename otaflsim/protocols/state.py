"""The state of a run between two rounds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

from otaflsim.learning.cohort import State

Visits = tuple[int, ...]
"""For each client, the one-based step in which it last saved its tensors, or 0 if it never has. The
tuple is empty until the first client saves. A step is a round, or one of its edge rounds."""


class Job(NamedTuple):
    """One client's local computation, which starts from the model that it received."""

    client: int
    start: float
    """The time at which it starts, in seconds. That is the end of the downlink."""
    finish: float
    """The time at which its upload is ready, in seconds."""
    joules: float
    """The energy that the computation costs, in joules."""
    staleness: int
    """The number of steps that the server has taken since the job started."""
    round: int
    """The zero-based round in which it started. Under ``hierarchical`` this counts edge rounds."""
    cell: int
    """The number of the server whose model it started from."""

    @property
    def version(self) -> tuple[int, int]:
        """The round and the cell, which identify the broadcast that the job started from."""
        return self.round, self.cell


class Broadcast(NamedTuple):
    """One version of a server's model, as the downlink carried it."""

    server: State
    step: int
    """The step of the broadcast. It fixes the downlink's noise, and the clients' batches and step
    size."""
    record: State
    """The downlink's record, from which a client's received copy can be reproduced."""


@dataclass(frozen=True)
class RunState:
    """Everything that the next round depends on. It is immutable, so a round can be repeated."""

    server: State
    """The algorithm's tensors, among them ``weights`` [d] and ``buffers`` [b]."""
    round: int = 0
    """The number of finished rounds, which is also the zero-based index of the next."""
    visits: Visits = ()
    """Identifies the stored version of each client's private tensors."""
    link: State = field(default_factory=dict)
    """The link's own tensors, such as a scheduler's queues. They are on the CPU."""
    link_visits: Visits = ()
    """Identifies the stored version of the link's tensors for each client, such as its compression
    error."""
    rounds_sent: tuple[int, ...] = ()
    """The number of rounds in which each client has sent. It is empty if nobody ever sits out."""
    time: float = 0.0
    """Seconds on the simulated clock."""
    jobs: tuple[Job, ...] = ()
    """The computations in flight. Their uploads are not held, but computed when they are sent."""
    versions: dict[tuple[int, int], Broadcast] = field(default_factory=dict)
    """The models that those jobs started from."""
    batteries: State = field(default_factory=dict)
    """The state of the clients' `Batteries`, if they can run empty."""
    protocol: State = field(default_factory=dict)
    """The protocol's own tensors, on the CPU."""


def link_part(link: State, part: str) -> State:
    """Return the tensors of one cell's uplink or downlink. The first cell's uplink is ``""``."""
    return {_split(name)[1]: own for name, own in link.items() if _split(name)[0] == part}


def with_link_part(link: State, part: str, own: State) -> State:
    """Return ``link`` with the tensors of this part replaced."""
    others = {name: tensor for name, tensor in link.items() if _split(name)[0] != part}
    return others | {f"[{part}]" * bool(part) + name: tensor.cpu() for name, tensor in own.items()}


def _split(name: str) -> tuple[str, str]:
    part, _, entry = name[1:].partition("]")
    return (part, entry) if name.startswith("[") else ("", name)


class ClientStore(Protocol):
    """Holds the clients' tensors outside the state, so that memory does not grow with them."""

    def load(self, visits: Visits, clients: Sequence[int]) -> list[State]:
        """Return the tensors of each of ``clients``, which are empty before its first visit."""

    def save(self, clients: Sequence[int], rows: State, round: int) -> None:
        """Store each client's row of the tensors [n, ...] that the zero-based ``round`` gave."""


def visited(visits: Visits, clients: Collection[int], round: int, population: int) -> Visits:
    """Return ``visits`` after ``clients`` have saved their tensors in the zero-based ``round``."""
    if not clients:
        return visits
    latest = list(visits or [0] * population)
    for client in clients:
        latest[client] = round + 1
    return tuple(latest)


@dataclass(frozen=True)
class StoredClients:
    """A link's `ClientStates` during one round, in which each client sends at most once."""

    store: ClientStore
    visits: Visits
    round: int
    forgets: bool
    """Whether nothing is kept, because the uploads are their own error feedback."""
    written: tuple[int, ...] = ()

    def load(self, clients: Sequence[int]) -> list[State]:
        return self.store.load(self.visits, clients)

    def saved(self, clients: Sequence[int], rows: State) -> Self:
        if self.forgets:
            return self
        self.store.save(clients, rows, self.round)
        return replace(self, written=(*self.written, *clients))
