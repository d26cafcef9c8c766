"""Runs a sweep, from its config to ``results.csv``."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import pandas as pd
import torch

from otaflsim.core.errors import InputError
from otaflsim.core.formats import CONTENT, VARIES
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.experiment import Clients
from otaflsim.experiments.progress import Bar
from otaflsim.experiments.stopping import orderly_termination
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.folder import RESULTS, TUNING, Folder
from otaflsim.experiments.store.migrate.sweeps import OldSweep
from otaflsim.experiments.store.names import Store, variant_of
from otaflsim.experiments.sweeps import cluster, local, results
from otaflsim.experiments.sweeps.given import PythonArguments
from otaflsim.experiments.sweeps.jobs import Job, data_of, plan
from otaflsim.experiments.sweeps.points import expand
from otaflsim.experiments.sweeps.reporting import BarMonitor, warn_of_outcome
from otaflsim.experiments.sweeps.tuning import Search
from otaflsim.figures.cells import write_cells

# Writing results.csv reads every point. This factor spaces the writes out, so that a sweep's time
# stays linear in its points.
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

    Every point is checked before the first one runs, and finished work in ``out`` is reused. If a
    point fails or diverges, the column ``status`` says so, a warning is given, and the other points
    go on. With a ``[tune]`` table, each seed chooses its best candidate on validation data, and the
    rows are those of the chosen runs.

    Args:
        config: the path of a TOML file, or a dict of the same tables.
        out: the folder for the sweep's results.
        model: a network to use in place of ``[model]``, as for `run`. Every point starts from its
            present weights, whatever the point's seed.
        clients: data to use in place of ``[data]``, as for `run`.
        workers: the number of processes on this machine. A script that asks for more than one needs
            the usual ``if __name__ == "__main__":`` guard.
        scheduler: the address of a Dask scheduler, to run on a cluster instead.
        shard: ``(i, n)`` splits the points into n shares, and runs only share i, counted from 0.
        dry_run: whether only to check the points and return their present rows. Nothing is written.
        progress: whether to show a progress bar.

    ```python
    axes = {"seed": [0, 1, 2], "link.snr_db": [0, 10]}
    rows = otaflsim.sweep({"rounds": 20, "model": "mlp", "sweep": axes}, "runs/snr")
    ```
    """
    given = PythonArguments(model, list(clients) if isinstance(clients, Iterator) else clients)
    whole = Sweep(read_config(config), Path(out), given=given)
    if dry_run:
        whole.check_placement(workers, scheduler, shard)
    else:
        whole.run(workers=workers, scheduler=scheduler, shard=shard, progress=progress)
    return whole.results()


class Sweep:
    """A checked sweep. Its runs live below ``store``, which several sweeps may share."""

    def __init__(
        self,
        flat: Table,
        out: Path,
        store: Path | None = None,
        given: PythonArguments | None = None,
    ) -> None:
        given = given or PythonArguments()
        if given.names:
            flat = {"from_python": given.names} | flat
        self._flat, self._folder = flat, Folder(out, "sweep")
        runs, self._write_due = Store(store or out / "points"), 0.0
        # A store that is shared holds other sweeps' runs too, which only offer work to reuse.
        old = OldSweep({} if store else self._folder.manifest(), runs, flat)
        old.refuse_wrong_settings()
        points = expand(flat, given)
        # A candidate's folder must not depend on which others are planned along with it.
        variants = {variant_of(p.config): p.config for p in points}.values()
        self._plan = partial(
            plan,
            store=runs,
            inspect=lambda point, *found: old.check(point.changes, *found),
            variants=list(variants) if any(point.choice for point in points) else (),
        )
        by_crossing = groupby(self._plan(points), key=lambda job: job.point.crossing)
        self._searches = [Search(each, list(jobs)) for each, jobs in by_crossing if each]
        self._identity = _common_identity(self.jobs)
        self._is_tuned = any(search.is_tuned for search in self._searches)
        has_table = (out / TUNING).exists()  # first, as another shard may be starting here
        if not self._folder.check(self._identity).get("tuned") and has_table and self._is_tuned:
            raise InputError(f"{out / TUNING} was not written by this sweep; move it away")
        self._extend()

    @property
    def jobs(self) -> list[Job]:
        """The jobs of every point, including all the tuning candidates that are known so far."""
        return [job for search in self._searches for job in search.jobs]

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
        """Return a shard's jobs, one for each folder, grouped by the data that they use."""
        dealt, own = self._split_for_shard(shard)
        added = [job for search in own for job in search.jobs[len(search.given) :]]
        distinct = {job.folder.path: job for job in dealt + added}.values()
        return sorted(distinct, key=lambda job: data_of(job.point))

    def _split_for_shard(self, shard: tuple[int, int] | None) -> tuple[list[Job], list[Search]]:
        """Return a shard's part of the given candidates, and the searches that it has a part in.

        A search stays on one shard unless others would stand idle. If it is split, the shard that
        finishes last finds all its scores, and so extends it.
        """
        index, count = shard or (0, 1)
        given = (search.given for search in self._searches)
        lots = list({tuple(job.folder.path for job in lot): lot for lot in given}.values())
        if count > len(lots):
            lots = list({job.folder.path: (job,) for lot in lots for job in lot}.values())
        lots = sorted(lots, key=lambda lot: data_of(lot[0].point))[index::count]
        dealt = [job for lot in lots for job in lot]
        paths = {job.folder.path for job in dealt}
        return dealt, [s for s in self._searches if any(j.folder.path in paths for j in s.given)]

    def has_failures(self, shard: tuple[int, int] | None) -> bool:
        """Return whether the shard has unfinished work, or a point that failed or diverged."""
        is_undone = any(job.status() in ("pending", "failed") for job in self.share(shard))
        return is_undone or any(
            search.status() == "diverged" for search in self._split_for_shard(shard)[1]
        )

    def run(
        self,
        *,
        workers: int = 1,
        scheduler: str | None = None,
        shard: tuple[int, int] | None = None,
        progress: bool = False,
    ) -> None:
        """Execute the unfinished jobs, and write the results even after an error or Ctrl-C."""
        self.check_placement(workers, scheduler, shard)
        self.write()
        for job in self.share(shard):
            if job.status() in ("done", "diverged") and job.folder.lacks(job.identity):
                with job.folder.locked(wait=True):
                    job.folder.complete_identity(job.identity)
        begun: set[Path] = set()
        held: dict[Path, list[str]] = {}
        with orderly_termination():
            # Each pass may extend some grids, whose new candidates the next one runs.
            while todo := self._todo(shard, begun):
                begun |= {job.folder.path for job in todo}
                share = self.share(shard)
                try:
                    with Bar(sum(job.rounds for job in share), shown=progress) as bar:
                        monitor = BarMonitor(bar, share, todo, self._write_if_due, held)
                        if scheduler:
                            cluster.on_cluster(todo, monitor, scheduler)
                        elif workers > 1:
                            local.in_processes(todo, monitor, workers)
                        else:
                            local.in_this_process(todo, monitor)
                finally:
                    self.write()
        for search in self._split_for_shard(shard)[1]:
            warn_of_outcome(search, held)

    def _todo(self, shard: tuple[int, int] | None, begun: set[Path]) -> list[Job]:
        fresh = (job for job in self.share(shard) if job.folder.path not in begun)
        return [job for job in fresh if job.status() in ("pending", "failed")]

    def _extend(self) -> None:
        for search in self._searches:
            search.extend(self._plan)

    def write(self) -> None:
        """Bring the sweep's folder up to date. Shards take turns."""
        with self._folder.locked(wait=True):
            manifest, tuned = self._folder.check(self._identity), self._is_tuned
            if not manifest or (tuned and not manifest.get("tuned")):
                self._folder.write_manifest(self._identity, points={}, tuned=tuned)
            self._folder.write_config(self._flat)
            write_cells(self.results(), self._folder.path / RESULTS)
            if tuned:
                write_cells(self.candidates(), self._folder.path / TUNING)
            elif manifest.get("tuned"):
                (self._folder.path / TUNING).unlink(missing_ok=True)
            statuses = Counter(search.status() for search in self._searches)
            self._folder.write_manifest(self._identity, points=statuses, tuned=tuned)

    def _write_if_due(self) -> None:
        """Write the results from time to time, because a killed process has no chance to do so."""
        if (started := time.monotonic()) >= self._write_due:
            self.write()
            self._write_due = started + _WORK_PER_WRITE * (time.monotonic() - started)

    def results(self) -> pd.DataFrame:
        """Return the rows of ``results.csv``, from the present state of the points' folders."""
        self._extend()
        return results.results(self._searches)

    def candidates(self) -> pd.DataFrame:
        """Return the rows of ``tuning.csv``. A sweep that tunes nothing has none."""
        return results.candidates(self._searches)


def _common_identity(jobs: list[Job]) -> Table:
    """Return the identity that all points share.

    Anything else may change from one start of a sweep to the next.
    """
    first = jobs[0].identity
    varying = {"seed", "rounds"}
    for job in jobs:
        differing = (k for k in first | job.identity if first.get(k) != job.identity.get(k))
        varying.update(job.point.changes, differing)
    varying |= {entry for entry in first if entry.endswith(CONTENT) and entry.split()[0] in varying}
    return first | dict.fromkeys(sorted(varying), VARIES)
