"""Reads what run and sweep folders record about themselves, in their manifest and their config."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from otaflsim.core.errors import InputError, reading
from otaflsim.core.formats import CONFIG
from otaflsim.experiments.store.manifest import matches_checksum, read_manifest
from otaflsim.experiments.store.migrate import keys, scores
from otaflsim.figures.cells import Source, setting

# A part that is given as a table is the same as one that is given by its name.
_ALIASES = {"link.scheduling.name": "link.scheduling"}


def read_identity(folder: Path) -> dict[str, str]:
    """Return the entries that decide a folder's numbers, spelt as `read_config` spells them."""
    identity = (read_manifest(folder) or {}).get("identity")
    return _settings(identity) if isinstance(identity, dict) else {}


def read_config(source: Source) -> dict[str, str]:
    """Return a run folder's settings by dotted key. For any other source, the result is empty."""
    if isinstance(source, pd.DataFrame) or (Path(source) / "results.csv").exists():
        return {}
    path = Path(source) / CONFIG
    if not path.is_file():
        return {}
    with reading(path):
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    (flat,) = pd.json_normalize(table).to_dict("records") or [{}]
    return _settings(keys.config(flat, read_manifest(path.parent) or {})) if flat else {}


def migrated_cells(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Migrate the ``cells`` of the file at ``path``, if an older release wrote its folder."""
    if path.name not in ("metrics.csv", "results.csv"):
        return cells
    manifest = read_manifest(path.parent) or {}
    if path.name == "metrics.csv":
        migrated = scores.table(cells, manifest)
    else:
        migrated = scores.results(cells, manifest, lambda name: _of_point(path.parent, name))
    return migrated.astype(object).where(migrated.notna(), "")


def _of_point(sweep: Path, name: str) -> dict[str, Any]:
    return dict((read_manifest(sweep / "points" / name) or {}).get("identity", {}))


def read_status(folder: Path) -> object:
    """Return a run's status. A finished run's ``metrics.csv`` must match its recorded checksum."""
    manifest, metrics = read_manifest(folder) or {}, folder / "metrics.csv"
    if manifest.get("status") == "done" and not matches_checksum(
        manifest, folder, metrics.read_bytes()
    ):
        raise InputError(
            f"{metrics} is damaged or was edited; move it away and run the experiment again, "
            "or give the file itself to plot it as it is"
        )
    return manifest.get("status")


def _settings(flat: Mapping[str, object]) -> dict[str, str]:
    return {_ALIASES.get(key.lower(), key.lower()): setting(value) for key, value in flat.items()}
