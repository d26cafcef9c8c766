"""Keeps the clients' private state on disk, so that memory does not grow with their number."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from otaflsim.core.files import remove_leftovers
from otaflsim.experiments.store.checkpoint import load_tensors, save_tensors
from otaflsim.learning.cohort import State
from otaflsim.protocols.state import Visits


class PrivateStore:
    """Stores one file for each round in which a client took part, and never changes a file.

    The run's state names the files that are current. So a checkpoint also fixes the private state,
    at whatever moment the run is killed.
    """

    def __init__(self, folder: Path | None, prefix: str = "") -> None:
        """Store the files in ``folder``, or else in a temporary one.

        Stores that share a folder must have different values of ``prefix``.
        """
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="otaflsim-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._folder, self._prefix = folder, prefix

    def load(self, visits: Visits, clients: Sequence[int]) -> list[State]:
        """Return each client's tensors, on the host. They are empty before its first visit."""
        host = torch.device("cpu")
        return [
            load_tensors(self._path(n, visits[n]), host) if visits and visits[n] else {}
            for n in clients
        ]

    def save(self, clients: Sequence[int], rows: State, round: int) -> None:
        """Write each client's row of the tensors [n, ...].

        The next state makes the files current.
        """
        rows = {name: values.cpu() for name, values in rows.items()}
        for index, client in enumerate(clients):
            own = {name: values[index] for name, values in rows.items()}
            save_tensors(self._path(client, round + 1), own)

    def discard(self, before: Visits, after: Visits, saved: Visits) -> None:
        """Delete the files that a round has replaced, unless the ``saved`` visits name them."""
        for client, old in enumerate(before):
            if old != after[client] and old != (saved[client] if saved else 0):
                self._path(client, old).unlink(missing_ok=True)

    def prune(self, visits: Visits) -> None:
        """Delete the files that ``visits`` does not name. Checkpoint it first."""
        kept = {self._path(client, visit) for client, visit in enumerate(visits)}
        for path in set(self._folder.glob(f"{self._prefix}[0-9]*.safetensors")) - kept:
            path.unlink(missing_ok=True)  # a thread of an abandoned round may still be writing
        remove_leftovers(self._folder)

    def _path(self, client: int, visit: int) -> Path:
        return self._folder / f"{self._prefix}{client}-{visit}.safetensors"
