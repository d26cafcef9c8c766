"""The options of ``otaflsim reproduce``, and how they change a recipe's config."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.data import DATASETS
from otaflsim.data.catalog import canonical
from otaflsim.data.config import format_of
from otaflsim.experiments import overrides
from otaflsim.experiments.store.identity import digest
from otaflsim.experiments.sweeps.axes import apply_assignments

if TYPE_CHECKING:
    import pandas as pd

    from otaflsim.experiments.sweeps.jobs import Job
    from otaflsim.experiments.sweeps.sweeping import Sweep

_NAMING = ("data.name", "data.split")
_OFFLINE = {"data.name": "mnist5k", "data.clients": 20}


@dataclass(frozen=True)
class Request:
    out: Path
    quick: bool = False
    changes: Table = field(default_factory=dict)
    """Overrides of the recipe's settings, by dotted key."""
    data: Sequence[str] = ()
    """Local data: ``PATH`` for whatever the recipe needs, or ``NAME=PATH`` for one data set."""
    rows: Sequence[str] = ()
    columns: Sequence[str] = ()
    workers: int = 1
    scheduler: str | None = None
    progress: bool = False

    def adapt(self, flat: Table, quick: Table) -> Table:
        """Apply the request to a recipe's flat config. ``quick`` has a trial run's changes."""
        if "data.name" not in flat:
            if self.data:
                raise InputError("--data: this recipe makes its own numbers; leave it out")
            return apply_assignments(
                overrides.override(flat, quick if self.quick else {}), self.changes
            )
        changes = dict(self.changes)
        changes.pop("data.path", None)
        local = self._copy_of(flat["data.name"]) or self.stand_in
        if self.quick:
            flat = overrides.override(flat, quick | ({} if local else _OFFLINE))
        if local:
            # Unnamed arrays may be any data. Anything else is checked as a copy of the data set.
            is_any = local == self.stand_in and format_of(local) != "files"
            flat = {key: v for key, v in flat.items() if not (is_any and key in _NAMING)}
            flat = overrides.override(flat, {"data.path": str(local)})
        return apply_assignments(flat, changes)

    @property
    def stand_in(self) -> Path | None:
        """The path that was given without a data set's name, to be read in place of any."""
        paths = [entry for entry in self.data if not _named(entry)]
        paths += [self.changes["data.path"]] if "data.path" in self.changes else []
        if len(paths) > 1:
            raise InputError("--data: several paths have no name; give each as NAME=PATH")
        return Path(paths[0]).expanduser().absolute() if paths else None

    def sweep(self, name: str, flat: Table) -> Sweep:
        """Run the sweep ``flat``. Recipes in one folder share runs, so none is trained twice."""
        from otaflsim.experiments.sweeps.sweeping import Sweep

        sweep = Sweep(flat, self.out / "sweeps" / f"{name}-{digest(flat)}", self.out / "points")
        sweep.run(workers=self.workers, scheduler=self.scheduler, progress=self.progress)
        return sweep

    def stem(self, name: str) -> str:
        """Return an output's file name, which is marked in a trial run so as to replace nothing."""
        return f"{name}-quick" if self.quick else name

    def _copy_of(self, name: str) -> Path | None:
        paths = [entry.partition("=")[2] for entry in self.data if _named(entry) == name]
        return Path(paths[-1]).expanduser().absolute() if paths else None


def version_of(job: Job) -> str | None:
    """Return the version of otaflsim that made a run."""
    return job.folder.manifest().get("versions", {}).get("otaflsim")


def with_versions(rows: pd.DataFrame, sweep: Sweep) -> pd.DataFrame:
    """Add to a sweep's rows the version of otaflsim that made each run."""
    versions = {job.folder.path.name: version_of(job) for job in sweep.jobs}
    return rows.assign(version=rows["point"].map(versions))


def _named(entry: str) -> str | None:
    """Return the data set that ``NAME=PATH`` names, or None for a bare path."""
    name, equals, _ = entry.partition("=")
    return canonical(name) if equals and canonical(name) in DATASETS else None


def matching(option: str, patterns: Sequence[str], headings: Iterable[str]) -> list[str]:
    """Return the headings that match ``patterns``, ignoring letter case, spaces and hyphens."""

    def fits(heading: str, pattern: str) -> bool:
        loose = str.maketrans("", "", " -")
        return fnmatchcase(heading.lower().translate(loose), pattern.lower().translate(loose))

    known = list(headings)
    for pattern in patterns:
        if not any(fits(heading, pattern) for heading in known):
            raise InputError(f"{option} {pattern}: matches nothing; choose from {'; '.join(known)}")
    return [h for h in known if not patterns or any(fits(h, pattern) for pattern in patterns)]
