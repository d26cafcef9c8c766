"""The descriptions of a round that plug-ins and links are given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch


@dataclass(frozen=True)
class Round:
    """The description of the current round that a scheduler, a compressor or an attack is given."""

    index: int
    """The round's index, counted from 0."""
    key: Key
    """A random key that the server and all clients share, and that is new in each round. Draw
    random numbers from ``key.numpy()``."""
    clients: tuple[int, ...]
    """The ids of the clients that the call is about."""
    population: int
    """The total number of clients. Ids run from 0 to ``population - 1``."""
    count: int
    """The largest number of clients that may send, which is ``clients_per_round``."""
    d: int
    """The number of entries in an upload."""
    error_feedback: bool
    """Whether clients send in a later round what they drop now. If so, do not scale up what is kept
    to make up for the loss."""
    upload_joules: float
    """The energy in joules to send one upload, after compression, at the power budget over a
    channel of mean gain."""
    reports: Mapping[str, torch.Tensor] = field(default_factory=dict, compare=False)
    """The candidates' reports, given to `update` if the scheduler reads them.
    ``reports["norm"][id]`` is the norm that a candidate reported, and NaN for any other client."""
    reachable: int | None = None
    """The number of clients that the scheduler can reach, such as those of one edge server. None
    means the whole population."""

    @property
    def keys(self) -> list[Key]:
        """A private random key for each of `clients`."""
        return [self.key.child("client", client) for client in self.clients]


@dataclass(frozen=True)
class Setting:
    """The facts about a round that a protocol passes to the link."""

    time: float | None = None
    """The time in seconds on the simulated clock when the scheduler chooses, or None without a
    clock."""
    receiver: int = 0
    """The index of the edge server that receives, if there are several."""
    excludes_others: bool = False
    """Whether the clients that cannot be chosen are out of reach, and so send no pilots either."""
    devices: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The properties of the clients' devices that a scheduler may read, as tensors [population]."""


PLAIN = Setting()


def check_round(clients: Sequence[int], d: int, round: int, population: int) -> None:
    """Raise `InputError` unless the client ids, the size d and the round's index are valid."""
    if not clients or d < 1:
        raise InputError("updates: nothing to send; give at least one client and one entry")
    if len(set(clients)) < len(clients):
        raise InputError("clients: an id appears twice; give each row its own id")
    if min(clients) < 0 or max(clients) >= population:
        raise InputError(
            f"clients: ids must lie from 0 to {population - 1}; correct the ids, or raise "
            "population"
        )
    if round < 0:
        raise InputError(f"round: rounds count from 0, got {round}")


def id_tensor(clients: Sequence[int]) -> torch.Tensor:
    """Convert client ids to an int64 tensor [n].

    Ids from 2⁶³ on wrap around to negative numbers.
    """
    return torch.tensor([(client + 2**63) % 2**64 - 2**63 for client in clients], dtype=torch.int64)
