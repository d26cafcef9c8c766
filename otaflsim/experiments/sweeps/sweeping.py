"""A sweep from its config to ``results.csv``."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pandas as pd
import torch

from otaflsim.core.errors import InputError, warn
from otaflsim.core.formats import CONTENT, VARIES
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.experiment import Clients
from otaflsim.experiments.progress import Bar
from otaflsim.experiments.stopping import orderly_termination
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.folder import RESULTS, Folder
from otaflsim.experiments.store.migrate.sweeps import OldSweep
from otaflsim.experiments.store.names import Store
from otaflsim.experiments.sweeps import cluster, local
from otaflsim.experiments.sweeps.given import Given
from otaflsim.experiments.sweeps.jobs import Job, data_of, plan
from otaflsim.experiments.sweeps.points import expand
from otaflsim.figures.cells import write_cells

# Writing results.csv reads every point. This spaces the writes out, so a sweep stays linear.
_WORK_PER_WRITE = 20


def sweep(
    config: tables.Source,
    out: str | os.PathLike[str],
    *,
    model: torch.nn.Module | None = None,
    clients: Clients | None = None,
    workers: int = 1,
    scheduler: str | None = None,
    shard: tuple[int, int] | None = None,
    dry_run: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """Run every point of a config's ``[sweep]`` table, and return the rows of ``results.csv``.

    Every point is checked before the first runs, and finished work in ``out`` is reused. A point
    that fails or diverges is recorded in ``status``, with a warning, and the others go on.

    Args:
        config: the path of a TOML file, or a dict of the same tables.
        out: the sweep folder.
        model: as for `run`. Every point starts from its present weights, whatever its seed.
        clients: as for `run`.
        workers: processes on this machine. A script that asks for more than one needs the usual
            ``if __name__ == "__main__":`` guard.
        scheduler: the address of a Dask scheduler to run on instead.
        shard: ``(i, n)`` runs only the i-th of n shares, counted from 0.
        dry_run: check the points and return their present rows, writing nothing.
        progress: show a progress bar.

    ```python
    axes = {"seed": [0, 1, 2], "link.snr_db": [0, 10]}
    rows = otaflsim.sweep({"rounds": 20, "model": "mlp", "sweep": axes}, "runs/snr")
    ```
    """
    given = Given(model, list(clients) if isinstance(clients, Iterator) else clients)
    whole = Sweep(read_config(config), Path(out), given=given)
    if dry_run:
        whole.check_placement(workers, scheduler, shard)
    else:
        whole.run(workers=workers, scheduler=scheduler, shard=shard, progress=progress)
    return whole.results()


class Sweep:
    """A checked sweep. Its runs live below ``store``, which several sweeps may share."""

    def __init__(
        self, flat: Table, out: Path, store: Path | None = None, given: Given | None = None
    ) -> None:
        given = given or Given()
        if given.names:
            flat = {"from_python": given.names} | flat
        self._flat, self._folder = flat, Folder(out, "sweep")
        runs, self._write_due = Store(store or out / "points"), 0.0
        # A store that is shared holds other sweeps' runs too, which only offer work to reuse.
        old = OldSweep({} if store else self._folder.manifest(), runs, flat)
        old.refuse_wrong_settings()
        self.jobs = plan(expand(flat, given), runs, lambda p, *found: old.check(p.changes, *found))
        self._identity = _common_identity(self.jobs)
        self._folder.check(self._identity)

    def check_placement(
        self, workers: int, scheduler: str | None, shard: tuple[int, int] | None
    ) -> None:
        if workers < 1 or (scheduler and workers > 1):
            raise InputError("workers: must be 1 or more, and cannot be combined with scheduler")
        if shard and not 0 <= shard[0] < shard[1]:
            raise InputError(f"shard: {shard[0]}/{shard[1]} does not exist; count I from 0 to N−1")
        if not scheduler:
            local.check_machine(self.jobs, workers)

    def share(self, shard: tuple[int, int] | None) -> list[Job]:
        """A shard's jobs, one for each folder, with those on the same data together."""
        distinct = {job.folder.path: job for job in self.jobs}.values()
        index, count = shard or (0, 1)
        return sorted(distinct, key=lambda job: data_of(job.point))[index::count]

    def run(
        self,
        *,
        workers: int = 1,
        scheduler: str | None = None,
        shard: tuple[int, int] | None = None,
        progress: bool = False,
    ) -> None:
        """Execute the unfinished jobs. The results are written however that ends."""
        self.check_placement(workers, scheduler, shard)
        share = self.share(shard)
        todo = [job for job in share if job.status() in ("pending", "failed")]
        self.write()
        for job in share:
            if job.status() in ("done", "diverged") and job.folder.lacks(job.identity):
                with job.folder.locked(wait=True):
                    job.folder.complete_identity(job.identity)
        with orderly_termination():
            try:
                with Bar(sum(job.rounds for job in share), shown=progress) as bar:
                    monitor = _Monitor(bar, share, todo, self._write_if_due)
                    if scheduler:
                        cluster.on_cluster(todo, monitor, scheduler)
                    elif workers > 1:
                        local.in_processes(todo, monitor, workers)
                    else:
                        local.in_this_process(todo, monitor)
            finally:
                self.write()
        for job in share:
            if (status := job.status()) != "done":
                message = job.folder.manifest()["message"]
                _warn(job, message if message.startswith(status) else f"{status}: {message}")

    def write(self) -> None:
        """Bring the sweep's folder up to date. Shards take turns."""
        with self._folder.locked(wait=True):
            if not self._folder.check(self._identity):
                self._folder.write_manifest(self._identity, points={})
            self._folder.write_config(self._flat)
            write_cells(self.results(), self._folder.path / RESULTS)
            statuses = Counter(job.status() for job in self.jobs)
            self._folder.write_manifest(self._identity, points=statuses)

    def _write_if_due(self) -> None:
        """Keep the table close to the finished points, as a kill leaves no time to write it."""
        if (started := time.monotonic()) >= self._write_due:
            self.write()
            self._write_due = started + _WORK_PER_WRITE * (time.monotonic() - started)

    def results(self) -> pd.DataFrame:
        """Every point's rows, behind its folder's name, label, seed, swept values and status."""
        keys = dict.fromkeys(key for job in self.jobs for key in job.point.changes if key != "seed")
        for table in keys.keys() & tables.BARE_NAMES:  # one column for both spellings
            keys.pop(f"{table}.name", None)
        rows = []
        for job in self.jobs:
            config = job.point.config
            values = job.point.changes | tables.read(config)
            head = {"point": job.folder.path.name, "label": job.point.label, "seed": config.seed}
            for key in keys:
                head[key] = _cell(values.get(key, values.get(tables.other_spelling(key))))
            head["status"] = job.status()
            rows += [head | row for row in job.folder.metrics().to_dict("records") or [{}]]
        results = pd.DataFrame(rows)
        # `plot` warns of these points' energy, and no column need show their noise.
        fixed = (job.folder.path.name for job in self.jobs if "link.sigma_g" in job.identity)
        results.attrs["fixed_sigma_g"] = list(fixed)
        powered = (job.folder.path.name for job in self.jobs if "link.power.tx_dbm" in job.identity)
        results.attrs["true_power"] = list(powered)  # their energy is in joules
        return results


class _Monitor:
    """One bar over the rounds of all jobs. It calls ``between`` after each job but the last."""

    def __init__(
        self, bar: Bar, share: list[Job], todo: list[Job], between: Callable[[], None]
    ) -> None:
        self._between = between
        self._bar, self._points, self._left = bar, len(share), len(todo)
        self._rounds = {job.folder.path: job.rounds_done() for job in todo}
        self._done = sum(self._rounds.get(job.folder.path, job.rounds) for job in share)
        self._show()

    def advanced(self, job: Job, rounds: int) -> None:
        self._done += rounds - self._rounds[job.folder.path]
        self._rounds[job.folder.path] = rounds
        self._show()

    def finished(self, job: Job, warned: Iterable[str]) -> None:
        self._left -= 1
        self.advanced(job, job.rounds)
        for message in warned:
            _warn(job, message)
        if self._left:
            self._between()

    def _show(self) -> None:
        self._bar.show(self._done, f"{self._points - self._left} of {self._points} points")


def _common_identity(jobs: list[Job]) -> Table:
    """What all points share. Anything else may change from one start of a sweep to the next."""
    first = jobs[0].identity
    varying = {"seed", "rounds"}
    for job in jobs:
        differing = (k for k in first | job.identity if first.get(k) != job.identity.get(k))
        varying.update(job.point.changes, differing)
    varying |= {entry for entry in first if entry.endswith(CONTENT) and entry.split()[0] in varying}
    return first | dict.fromkeys(sorted(varying), VARIES)


def _warn(job: Job, message: str) -> None:
    warn(f"point {job.point}: {message}")


def _cell(value: object) -> object:
    return str(value) if isinstance(value, list | dict) else value
