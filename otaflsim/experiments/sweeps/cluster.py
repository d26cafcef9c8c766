"""Executes jobs on a Dask cluster whose workers share no disk with this machine.

A team of jobs is sent with its data, its plug-in files and its folders. The folders are then copied
back.
"""

import io
import tempfile
import threading
import warnings
from collections import Counter, deque
from collections.abc import Collection, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from otaflsim import data
from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.core.formats import CONFIG, MANIFEST
from otaflsim.core.settings import Table
from otaflsim.data.encoding import Encoding
from otaflsim.experiments import tables
from otaflsim.experiments.hardware import cores, place
from otaflsim.experiments.store.checkpoint import CHECKPOINT
from otaflsim.experiments.store.folder import PRIVATE, Folder
from otaflsim.experiments.sweeps.jobs import Job, Monitor, data_of, execute_quietly, teams
from otaflsim.experiments.sweeps.portable import PortableTeam

if TYPE_CHECKING:
    from distributed import Client, Future

Files = dict[str, bytes]

ATTEMPTS = 3
# torch's thread count and the seeding of initial weights belong to the whole process.
_one_at_a_time = threading.Lock()


def on_cluster(jobs: list[Job], monitor: Monitor, address: str) -> None:
    with _connect(address) as client:
        from distributed import KilledWorker, wait

        courier, waiting = _JobSubmitter(client), deque([job] for job in jobs)
        attempts: Counter[Path] = Counter()
        busy: dict[Future, tuple[list[Job], str]] = {}
        ranks: dict[str, int] = {}
        while waiting or busy:
            if not busy:
                client.wait_for_workers(1)
            # Jobs are assigned here, because Dask would fill one worker's threads with points that
            # then wait for each other.
            ranks, before = _ranked(client.nthreads(), ranks), len(ranks)
            if len(ranks) > before:  # smaller teams leave work for the newcomers
                waiting = deque(teams([job for team in waiting for job in team], len(ranks)))
            taken = {worker for _, worker in busy.values()}
            for worker in [worker for worker in ranks if worker not in taken][: len(waiting)]:
                team = waiting.popleft()
                busy[courier.send(team, worker, ranks[worker])] = team, worker
            with suppress(TimeoutError, CancelledError):
                wait(list(busy), timeout=1, return_when="FIRST_COMPLETED")
            for future in [future for future in busy if future.done()]:
                team, _ = busy.pop(future)
                try:
                    results = future.result()
                except (CancelledError, KilledWorker):
                    attempts.update(job.folder.path for job in team)
                    if attempts[team[0].folder.path] < ATTEMPTS:
                        # Each goes on alone, which also needs less memory.
                        waiting.extendleft([replace(job, kinship=None)] for job in team)
                        continue
                    results = [({}, []) for _ in team]
                for job, (files, warned) in zip(team, results, strict=True):
                    _receive(job, files)
                    monitor.finished(job, warned)


def _receive(job: Job, files: Files) -> None:
    with job.folder.locked(wait=True):
        if not files:
            job.record("failed", "its workers kept dying, perhaps for lack of memory")
        _unpack(files, job.folder)
        job.folder.write_config(job.point.work.table)


def _ranked(workers: Collection[str], before: Mapping[str, int]) -> dict[str, int]:
    """Number the workers of each host from 0. A newcomer takes the place of one that has left."""
    from distributed.comm import get_address_host as host

    ranks = {worker: before[worker] for worker in workers if worker in before}
    for worker in sorted(set(workers) - set(ranks)):
        used = {rank for other, rank in ranks.items() if host(other) == host(worker)}
        ranks[worker] = next(rank for rank in count() if rank not in used)
    return ranks


def _connect(address: str) -> "Client":
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            'scheduler: running on a cluster needs Dask; install it with pip install ".[cluster]"'
        ) from None
    try:
        return Client(address)
    except (OSError, ValueError) as error:
        raise InputError(f"scheduler: {error}; check that `dask scheduler` runs there") from None


class _JobSubmitter:
    """Submits jobs, sending each partition of the data once for all the jobs that share it."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._sent: dict[str, Future] = {}

    def send(self, team: list[Job], worker: str, rank: int) -> "Future":
        portable, so_far = PortableTeam.of(team), []
        for job in team:
            with job.folder.locked(wait=True):
                job.record("running")
                so_far.append(_pack(job.folder))
        inputs = {
            str(path): path.read_bytes() for f in portable.flats for path in _files(f).values()
        }
        arguments = portable, inputs, so_far, self._federation(team[0], worker)
        return self._submit(worker, _work, *arguments, rank)

    def _submit(self, worker: str, *call: Any) -> "Future":
        # A task that is bound strictly to a worker would wait for ever if that worker died.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(
                *call, workers=[worker], allow_other_workers=True, pure=False
            )

    def _federation(self, job: Job, worker: str) -> "Future | None":
        name = data_of(job.point)
        if name not in self._sent:
            work = job.point.work
            if work.given.clients is not None or (federation := work.read_data()) is None:
                return None
            # Dask can rebuild the result of a task after a worker dies. Scattered data would be
            # lost with the workers that hold it.
            self._sent = {name: self._submit(worker, bytes, _packed(federation))}
        return self._sent[name]


def _packed(federation: data.Federation) -> bytes:
    """Serialise the data with torch, which keeps views of one tensor shared, unlike pickle."""
    buffer = io.BytesIO()
    torch.save(federation, buffer)
    return buffer.getvalue()


def _work(
    portable: PortableTeam, inputs: Files, so_far: list[Files], packed: bytes | None, rank: int
) -> list[tuple[Files, list[str]]]:
    from distributed import get_worker

    with _one_at_a_time, tempfile.TemporaryDirectory() as scratch:
        with torch.serialization.safe_globals([data.Federation, data.Samples, Encoding]):
            federation = packed and torch.load(io.BytesIO(packed), weights_only=True)
        flats, copies = [dict(flat) for flat in portable.flats], {}
        for number, (source, content) in enumerate(inputs.items()):
            copies[source] = Path(scratch, f"input{number}{Path(source).suffix}")
            copies[source].write_bytes(content)
        for flat in flats:
            for key, path in _files(flat).items():
                flat[key] = tables.with_file(key, flat[key], copies[str(path)])
        folders = [Folder(Path(scratch, f"run{number}")) for number in range(len(flats))]
        for files, folder in zip(so_far, folders, strict=True):
            _unpack(files, folder)
        placement = place(rank, min(get_worker().state.nthreads, cores()))
        team = replace(portable, flats=flats).unpack(folders)
        warned = execute_quietly(team, placement, federation or None)
        return list(zip(map(_pack, folders), warned, strict=True))


def _files(flat: Table) -> dict[str, Path]:
    """Return the files that a config names, by key. The data travels apart from them."""
    named = {key: tables.file_of(key, value) for key, value in flat.items() if key != "data.path"}
    return {key: path for key, path in named.items() if path}


def _pack(folder: Folder) -> Files:
    paths = (path for path in folder.path.rglob("[!.]*") if path.is_file() and path.name != CONFIG)
    return {path.relative_to(folder.path).as_posix(): path.read_bytes() for path in paths}


def _unpack(files: Mapping[str, bytes], folder: Folder) -> None:
    # The checkpoint names the private files, and the manifest describes all the rest. So those two
    # are written last.
    for name in sorted(files, key=lambda name: (name == MANIFEST, name == CHECKPOINT)):
        with replacing(folder.path / name) as scratch:
            scratch.write_bytes(files[name])
    for path in folder.path.glob(f"{PRIVATE}/*"):
        if files and f"{PRIVATE}/{path.name}" not in files:
            path.unlink()
