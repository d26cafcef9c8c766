"""What a link remembers from one round to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, TypeAlias

from otaflsim.channels.base import MAX_POPULATION
from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch

Tensors: TypeAlias = "dict[str, torch.Tensor]"


class ClientStates(Protocol):
    """A store of each client's own tensors, such as its error-feedback memory."""

    def load(self, clients: Sequence[int]) -> list[Tensors]:
        """Return the tensors of each of ``clients``.

        The dict is empty for one that has none yet.
        """

    def saved(self, clients: Sequence[int], rows: Tensors) -> Self:
        """Return a copy in which each of ``clients`` has its row of ``rows`` [n, ...]."""


@dataclass(frozen=True)
class InMemory:
    """`ClientStates` that are held in a dict."""

    by_id: Mapping[int, Tensors] = field(default_factory=dict)

    def load(self, clients: Sequence[int]) -> list[Tensors]:
        return [self.by_id.get(client, {}) for client in clients]

    def saved(self, clients: Sequence[int], rows: Tensors) -> InMemory:
        # Copies, since a view would keep its whole chunk alive.
        new = {c: {name: rows[name][i].clone() for name in rows} for i, c in enumerate(clients)}
        return InMemory({**self.by_id, **new})


@dataclass(frozen=True)
class LinkState:
    """What a link remembers from one round to the next.

    A state is never modified, so a round can be run again from it. It can be pickled.
    """

    server: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The server's tensors. They hold the state of the scheduler and the scheme, under names such
    as ``scheduler/queue``, and the scale of ``scaling = "first-round"``."""
    clients: ClientStates = field(default_factory=InMemory)
    """The clients' tensors. ``clients.load(ids)`` returns a dict for each client. It is
    ``{"error": [d]}`` once the client has an error to feed back, and empty before."""
    round: int = 0
    """The index of the earliest round that may follow."""
    population: int | None = None
    """The number of clients that the state of the scheduler or the scheme describes, if either has
    a state."""
    time: float | None = None
    """The earliest time that may follow, in seconds, if the last round had one."""


class Memory:
    """The next `LinkState` while a round's stages, scheme and scheduler are writing it."""

    def __init__(self, state: LinkState, time: float | None = None) -> None:
        self.clients, self._population, self.time = state.clients, state.population, time
        self._before, self._owners = state.server, dict[str, Tensors]()

    def of(self, owner: str) -> Tensors:
        """Return the entries of ``owner``. They are copies, and what is written to them is kept."""
        if owner not in self._owners:
            entries = ((name.partition("/"), value) for name, value in self._before.items())
            self._owners[owner] = {n: v.clone() for (own, _, n), v in entries if own == owner}
        return self._owners[owner]

    def started(self, owner: str, start: Callable[[int], object], population: int) -> Tensors:
        """Return the entries of a scheduler or a scheme, calling ``start`` if it has none yet."""
        if population > MAX_POPULATION:
            raise InputError(
                f"clients: the link keeps a state for every id below {population:,}; "
                "number the clients from 0"
            )
        self._population = population
        return self.of(owner) or self.replace(owner, start(population), "start")

    def replace(self, owner: str, entries: object, method: str) -> Tensors:
        """Replace all the entries of ``owner`` by the ``entries`` that its ``method`` returned."""
        if not (isinstance(entries, dict) and all(map(torch.is_tensor, entries.values()))):
            key = "scheduling" if owner == "scheduler" else "scheme"
            raise InputError(f"link.{key}: the state from {method} must be a dict of tensors")
        self._owners[owner] = {str(name): v.detach().clone() for name, v in entries.items()}
        return self._owners[owner]

    def state(self, round: int) -> LinkState:
        """Return the finished state, with ``round`` as the earliest round that may follow."""
        server = {k: v for k, v in self._before.items() if k.partition("/")[0] not in self._owners}
        for owner, entries in self._owners.items():
            server |= {f"{owner}/{name}": value.clone() for name, value in entries.items()}
        return LinkState(server, self.clients, round, self._population, self.time)
