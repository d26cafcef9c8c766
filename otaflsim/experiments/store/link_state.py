"""A link's state within a run: the server's part in the checkpoint, and the clients' on disk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from otaflsim.core.transfer import to_device_of
from otaflsim.experiments.store.private import PrivateStore
from otaflsim.learning.cohort import State
from otaflsim.links import LinkState

_PREFIX = "link/"


@dataclass(frozen=True)
class _OnDisk:
    """The clients' tensors as of the start of a round, in which each sends at most once."""

    files: PrivateStore
    server: State
    round: int
    written: tuple[int, ...] = ()

    def load(self, clients: Sequence[int]) -> list[State]:
        return self.files.load(self.server, clients)

    def saved(self, clients: Sequence[int], rows: State) -> Self:
        self.files.save(clients, rows, self.round)
        return replace(self, written=(*self.written, *clients))


class LinkStore:
    """Turns entries of the server's state into a `LinkState`, and back."""

    def __init__(self, folder: Path | None, population: int) -> None:
        self.files, self._population = PrivateStore(folder, "link-"), population

    def read(self, server: State, round: int) -> LinkState:
        """The link's state before the zero-based ``round``."""
        own = {k.removeprefix(_PREFIX): v.cpu() for k, v in server.items() if k.startswith(_PREFIX)}
        return LinkState(own, _OnDisk(self.files, server, round), round)

    def written(self, server: State, state: LinkState) -> State:
        """``server``, holding ``state``: what a round made of the one that `read` gave."""
        clients, weights = state.clients, server["weights"]
        assert isinstance(clients, _OnDisk)
        own = {
            _PREFIX + name: to_device_of(weights, v, v.dtype) for name, v in state.server.items()
        }
        visits = self.files.commit(server, clients.written, clients.round, self._population)
        return self.others(server) | own | visits

    @staticmethod
    def others(server: State) -> State:
        """The entries that are not the link's."""
        return {name: value for name, value in server.items() if not name.startswith(_PREFIX)}
