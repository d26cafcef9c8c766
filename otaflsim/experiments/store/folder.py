"""Manages an output folder: its lock, its tables, and the manifest that says what it holds."""

import errno
import io
import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import pandas as pd
import tomli_w
import torch

from otaflsim.core import locks
from otaflsim.core.errors import InputError
from otaflsim.core.files import remove_leftovers, write_text
from otaflsim.core.formats import CONFIG, CONTENT, FORMAT, MANIFEST
from otaflsim.core.settings import Table
from otaflsim.core.version import __version__
from otaflsim.experiments.store.checkpoint import CHECKPOINT, Checkpoint
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.identity import refuse_other
from otaflsim.experiments.store.manifest import (
    Damaged,
    matches_checksum,
    metrics_checksum,
    read_manifest,
)
from otaflsim.experiments.store.migrate import checkpoints, errata, manifests, scores
from otaflsim.experiments.tables import as_text, flatten, nest

METRICS = "metrics.csv"
RESULTS = "results.csv"
TUNING = "tuning.csv"
PARTICIPATION = "participation.csv"
PRIVATE = "private"

_STATUSES = ("running", "done", "diverged", "failed")
_RUN_ENTRIES = {"versions": dict, "message": str, "round": int, "rounds": int}


class Folder:
    """The output folder of a run or of a sweep, as ``kind`` says."""

    def __init__(self, path: Path, kind: str = "run") -> None:
        self.path, self.kind = path, kind

    def manifest(self) -> Table:
        """Return the manifest in the current format.

        It is empty if nothing has been written yet.
        """
        if (manifest := read_manifest(self.path)) is None:
            return {}
        if not _is_complete(manifest):
            raise Damaged(self.path)
        if (kind := manifest["kind"]) != self.kind:
            raise InputError(f"{self.path} holds a {kind}, not a {self.kind}; use another folder")
        return manifest

    @contextmanager
    def locked(self, *, wait: bool = False) -> Iterator[None]:
        """Lock the folder. If another process holds it, either ``wait`` or raise `InputError`."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = locks.acquire(self.path / ".lock", self.path, wait=wait)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputError(
                f"{self.path}: {error.strerror}; choose another output folder"
            ) from None
        with lock:
            remove_leftovers(self.path)
            yield

    def check(self, identity: Table, experiment: errata.Prepared | None = None) -> Table:
        """Return the manifest, after checking that writing here would destroy no other result."""
        # The manifest is written first, so it is read last: another shard may be starting here.
        found = [n for n in (CONFIG, METRICS, CHECKPOINT, RESULTS) if (self.path / n).exists()]
        manifest = self.manifest()
        if manifest:
            self.refuse_wrong()
            stored = manifests.comparable_identity(manifest, identity, experiment)
            refuse_other(self.path, stored, identity)
            self.refuse_wrong(experiment)
        elif found:
            raise InputError(
                f"{self.path} has a {found[0]} but no {MANIFEST}, so otaflsim did not write it "
                "and will not overwrite it; choose another output folder"
            )
        return manifest

    def refuse_wrong(self, experiment: errata.Prepared | None = None) -> None:
        """Refuse to build on results that an earlier release got wrong."""
        errata.refuse_wrong(self.path, self.manifest(), experiment)

    def write_manifest(self, identity: Table, **entries: object) -> None:
        self._rewrite_in_this_format(identity)
        manifest = {"format": FORMAT, "kind": self.kind, **entries}
        if entries.get("status") in ("done", "diverged"):
            manifest["metrics_sha256"] = metrics_checksum((self.path / METRICS).read_bytes())
        self._write(manifest | {"versions": versions(), "identity": identity})

    def lacks(self, identity: Table) -> bool:
        """Return whether ``identity`` has checksums of code or objects that the manifest lacks."""
        stored = self.manifest().get("identity", identity)
        return any(key.endswith(CONTENT) for key in identity.keys() - stored.keys())

    def complete_identity(self, identity: Table) -> None:
        """Record what the manifest `lacks`, so that later changes are seen."""
        if self.lacks(identity):
            self._rewrite_in_this_format(identity)

    def write_config(self, table: Table) -> None:
        write_text(self.path / CONFIG, tomli_w.dumps(nest(as_text(flatten(table)))))

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_text(self.path / name, table.to_csv(index=False, lineterminator="\n"))

    def metrics(self) -> pd.DataFrame:
        """Return the rows written so far. A finished run's must match the manifest's checksum."""
        path, manifest = self.path / METRICS, self.manifest()
        if not path.exists():
            return pd.DataFrame()
        if matches_checksum(manifest, self.path, content := path.read_bytes()):
            with suppress(ValueError):
                rows, text = (pd.read_csv(io.BytesIO(content), dtype=kind) for kind in (None, str))
                # Before pandas 3.1, its own parser gets the last digits of a float wrong.
                floats = rows.select_dtypes(float).columns
                rows[floats] = text[floats].astype(float)
                return scores.table(rows, manifest)
        raise InputError(f"{path} is damaged or was edited; move it away, and it is written again")

    def checkpoint(self, device: torch.device) -> Checkpoint:
        return checkpoints.checkpoint(self.path / CHECKPOINT, self.manifest(), device)

    def _rewrite_in_this_format(self, identity: Table) -> None:
        """Rewrite an older run's files in the current format.

        The manifest is written last, because it says how to read the other files.
        """
        manifest = self.manifest()
        if self.kind != "run" or manifest.get("format", FORMAT) == FORMAT:
            return
        if (self.path / CHECKPOINT).exists():
            self.checkpoint(torch.device("cpu")).save(self.path / CHECKPOINT)
        if (self.path / CONFIG).exists():
            self.write_config(read_config(self.path / CONFIG))
        if (self.path / METRICS).exists():
            self.write_table(METRICS, self.metrics())
            if "metrics_sha256" in manifest:
                manifest["metrics_sha256"] = metrics_checksum((self.path / METRICS).read_bytes())
        self._write(manifest | {"format": FORMAT, "identity": identity})

    def _write(self, manifest: Table) -> None:
        write_text(self.path / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def _is_complete(manifest: Table) -> bool:
    if manifest.get("format") not in range(1, FORMAT + 1):
        return False
    if not isinstance(manifest.get("identity"), dict):
        return False
    if manifest.get("kind") != "run":
        return manifest.get("kind") == "sweep"
    has_entries = all(isinstance(manifest.get(key), kind) for key, kind in _RUN_ENTRIES.items())
    return has_entries and manifest.get("status") in _STATUSES


@cache
def versions() -> dict[str, str]:
    """Return the versions of the packages that decide a run's numbers."""
    packages = {
        name: metadata.version(name) for name in ("torch", "numpy", "scipy", "sionna-no-rt")
    }
    return {"otaflsim": __version__, "python": platform.python_version(), **packages}
