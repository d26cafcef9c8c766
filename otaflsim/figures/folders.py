"""What run and sweep folders record about themselves, in their manifest and their config."""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.core.formats import CONFIG, MANIFEST, metrics_checksum, refuse_newer
from otaflsim.experiments.store.migrate import keys, manifests, scores
from otaflsim.figures.cells import Source, setting

# A part that is given as a table is the same as one that is given by its name.
_ALIASES = {"link.scheduling.name": "link.scheduling"}


def read_manifest(folder: Path) -> dict[str, Any]:
    """In today's form; empty if there is none."""
    path = folder / MANIFEST
    stored = _parse(path, json.loads) if path.is_file() else {}
    refuse_newer(folder, stored)
    return manifests.manifest(stored)


def read_identity(folder: Path) -> dict[str, str]:
    """The entries that decide a folder's numbers, spelt as `read_config` spells them."""
    identity = read_manifest(folder).get("identity")
    return _settings(identity) if isinstance(identity, dict) else {}


def read_config(source: Source) -> dict[str, str]:
    """A run folder's settings by dotted key; empty for any other source."""
    if isinstance(source, pd.DataFrame) or (Path(source) / "results.csv").exists():
        return {}
    path = Path(source) / CONFIG
    if not path.is_file():
        return {}
    (flat,) = pd.json_normalize(_parse(path, tomllib.loads)).to_dict("records") or [{}]
    return _settings(keys.config(flat, read_manifest(path.parent))) if flat else {}


def in_todays_form(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The ``cells`` of the file at ``path``, which may be the table of a run or sweep folder."""
    if path.name not in ("metrics.csv", "results.csv"):
        return cells
    manifest = read_manifest(path.parent)
    if path.name == "metrics.csv":
        migrated = scores.table(cells, manifest)
    else:
        migrated = scores.results(cells, manifest, lambda name: _of_point(path.parent, name))
    return migrated.astype(object).where(migrated.notna(), "")


def _of_point(sweep: Path, name: str) -> dict[str, Any]:
    return dict(read_manifest(sweep / "points" / name).get("identity", {}))


def refuse_edited(metrics: Path, manifest: Mapping[str, Any]) -> None:
    """Raise if a run's ``metrics.csv`` fails the checksum in its manifest."""
    found = metrics_checksum(metrics.read_bytes())
    # A manifest that has changed meanwhile means that another process is extending the run.
    if manifest.get("metrics_sha256", found) != found and read_manifest(metrics.parent) == manifest:
        raise InputError(
            f"{metrics} is damaged or was edited; move it away and run the experiment again, "
            "or give the file itself to plot it as it is"
        )


def _settings(flat: Mapping[str, object]) -> dict[str, str]:
    return {_ALIASES.get(key.lower(), key.lower()): setting(value) for key, value in flat.items()}


def _parse(path: Path, loads: Callable[[str], Any]) -> dict[str, Any]:
    try:
        return dict(loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}); run the experiment again") from None
