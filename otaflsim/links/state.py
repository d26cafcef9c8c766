"""What a link remembers from one round to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, TypeAlias

from otaflsim.core.lazy import torch

Tensors: TypeAlias = "dict[str, torch.Tensor]"


class ClientStates(Protocol):
    """Each client's own tensors, wherever they are kept."""

    def load(self, clients: Sequence[int]) -> list[Tensors]:
        """Each client's; empty if it has none yet."""

    def saved(self, clients: Sequence[int], rows: Tensors) -> Self:
        """A copy in which each of ``clients`` has its row of each tensor [n, ...]."""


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
    """It is never changed, so a round can be run again from it. It can be pickled."""

    server: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The scheduler's entries, as ``scheduler/queue``, and the first round's scale."""
    clients: ClientStates = field(default_factory=InMemory)
    """``clients.load(ids)`` gives a dict for each: ``{"error": [d]}`` once it has one, or empty."""
    round: int = 0
    """The earliest round that may follow."""
    population: int | None = None
    """How many clients the scheduler's entries describe, if it has any."""

    def of(self, owner: str) -> Tensors:
        """A copy of one stage's entries in `server`, without their prefix."""
        own = (name for name in self.server if name.startswith(f"{owner}/"))
        return {name.partition("/")[2]: self.server[name].clone() for name in own}

    def replacing(self, owner: str, entries: Mapping[str, torch.Tensor]) -> LinkState:
        """The state in which ``entries`` are all that one stage has."""
        kept = {name: v for name, v in self.server.items() if not name.startswith(f"{owner}/")}
        return replace(self, server=kept | {f"{owner}/{name}": v for name, v in entries.items()})
