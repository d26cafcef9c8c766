"""A link's state within a run: the server's part in the checkpoint, and the clients' on disk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from otaflsim.core.transfer import to_device_of
from otaflsim.experiments.store.private import PrivateStore
from otaflsim.learning.cohort import State
from otaflsim.links import LinkState

BOOKKEEPING = "otaflsim/"
"""Starts the entries of the server's state that an algorithm is not shown."""
_PREFIX = f"{BOOKKEEPING}link/"


@dataclass(frozen=True)
class _OnDisk:
    """The clients' tensors as of the start of a round, in which each sends at most once."""

    files: PrivateStore
    server: State
    round: int
    forgets: bool
    written: tuple[int, ...] = ()

    def load(self, clients: Sequence[int]) -> list[State]:
        return self.files.load(self.server, clients)

    def saved(self, clients: Sequence[int], rows: State) -> Self:
        if self.forgets:
            return self
        self.files.save(clients, rows, self.round)
        return replace(self, written=(*self.written, *clients))


class LinkStore:
    """Turns entries of the server's state into a `LinkState`, and back."""

    def __init__(self, folder: Path | None, population: int, *, forgets: bool) -> None:
        """If it ``forgets``, nothing is kept for the clients."""
        self.files = PrivateStore(folder, "link-", f"{BOOKKEEPING}link_visits")
        self._population, self._forgets = population, forgets

    def read(self, server: State, round: int) -> LinkState:
        """The link's state before the zero-based ``round``."""
        own = {k.removeprefix(_PREFIX): v.cpu() for k, v in server.items() if k.startswith(_PREFIX)}
        return LinkState(own, _OnDisk(self.files, server, round, self._forgets), round)

    def written(self, server: State, state: LinkState) -> State:
        """``server``, holding ``state``: what a round made of the one that `read` gave."""
        clients, weights = state.clients, server["weights"]
        assert isinstance(clients, _OnDisk)
        own = {
            _PREFIX + name: to_device_of(weights, v, v.dtype) for name, v in state.server.items()
        }
        visits = self.files.commit(server, clients.written, clients.round, self._population)
        others = {name: value for name, value in server.items() if not name.startswith(_PREFIX)}
        return others | own | visits


def of_algorithm(server: State) -> State:
    """``server`` without the `BOOKKEEPING`."""
    return {name: value for name, value in server.items() if not name.startswith(BOOKKEEPING)}
