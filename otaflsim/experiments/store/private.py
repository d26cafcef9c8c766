"""Clients' private state, on disk, so that memory does not grow with their number."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from otaflsim.core.files import remove_leftovers
from otaflsim.core.transfer import to_device_of
from otaflsim.experiments.store.checkpoint import load_tensors, save_tensors
from otaflsim.learning.cohort import State


class PrivateStore:
    """A file for each visit of a client, never rewritten with other content.

    The server's state names the files in force, so a checkpoint of it fixes the private state too,
    wherever the run is killed.
    """

    def __init__(self, folder: Path | None, prefix: str = "", entry: str = "last_visits") -> None:
        """Without a ``folder``, the files are temporary. Stores in one differ in ``prefix``."""
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="otaflsim-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._folder, self._prefix = folder, prefix
        self.entry = entry
        """The entry of the server's state that holds the round count of each client's file."""

    def load(self, server: State, clients: Sequence[int]) -> list[State]:
        """Each client's state, on the host; empty before its first visit."""
        if self.entry not in server:
            return [{} for _ in clients]
        visits, host = server[self.entry].cpu()[list(clients)].tolist(), torch.device("cpu")
        return [
            load_tensors(self._path(client, visit), host) if visit else {}
            for client, visit in zip(clients, visits, strict=True)
        ]

    def save(self, clients: Sequence[int], rows: State, round: int) -> None:
        """Write a row [n, ...] of each tensor for each client. `commit` puts them in force."""
        rows = {name: values.cpu() for name, values in rows.items()}
        for index, client in enumerate(clients):
            own = {name: values[index] for name, values in rows.items()}
            save_tensors(self._path(client, round + 1), own)

    def commit(self, server: State, clients: Sequence[int], round: int, population: int) -> State:
        """The entry of the next state, after ``clients`` saved theirs in ``round``."""
        if not clients:
            return {}
        none = server["weights"].new_zeros(population, dtype=torch.int64)
        visits = server.get(self.entry, none)
        return {self.entry: visits.index_fill(0, to_device_of(visits, list(clients)), round + 1)}

    def discard(self, before: State, after: State, saved_round: int) -> None:
        """Delete the files that a round has replaced, unless the last checkpoint may name them."""
        if self.entry in before:
            old, new = before[self.entry].cpu(), after[self.entry].cpu()
            for client in ((old != new) & (old > saved_round)).nonzero()[:, 0].tolist():
                self._path(client, int(old[client])).unlink(missing_ok=True)

    def prune(self, server: State) -> None:
        """Delete the files that ``server`` does not name. Checkpoint it first."""
        visits = server[self.entry].tolist() if self.entry in server else []
        kept = {self._path(client, visit) for client, visit in enumerate(visits)}
        for path in set(self._folder.glob(f"{self._prefix}[0-9]*.safetensors")) - kept:
            path.unlink(missing_ok=True)  # a thread of an abandoned round may still be writing
        remove_leftovers(self._folder)

    def _path(self, client: int, visit: int) -> Path:
        return self._folder / f"{self._prefix}{client}-{visit}.safetensors"
