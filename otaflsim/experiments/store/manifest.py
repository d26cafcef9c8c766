"""Reads a folder's manifest. Figures use this module too, so it does not import torch."""

import hashlib
import json
from pathlib import Path

from otaflsim.core.errors import InputError
from otaflsim.core.formats import FORMAT, MANIFEST
from otaflsim.core.settings import Table
from otaflsim.experiments.store.migrate import manifests


class Damaged(InputError):
    """The folder's manifest cannot be trusted."""

    def __init__(self, folder: Path) -> None:
        is_sweep = (folder / "points").is_dir()
        remedy = "move points/ to a new folder" if is_sweep else "delete its folder"
        super().__init__(f"{folder / MANIFEST} is damaged; restore a copy, or {remedy}")


def read_manifest(folder: Path) -> Table | None:
    """Return the manifest in the current format, or None if the folder has none.

    A manifest from a later release raises `InputError`.
    """
    if not (folder / MANIFEST).is_file():
        return None
    try:
        manifest = manifests.manifest(dict(json.loads((folder / MANIFEST).read_bytes())))
    except (AttributeError, TypeError, ValueError):
        raise Damaged(folder) from None
    if isinstance(found := manifest.get("format"), int) and found > FORMAT:
        raise InputError(
            f"{folder} has the newer format {found}, and this release reads up to {FORMAT}; "
            "upgrade otaflsim"
        )
    return manifest


def metrics_checksum(table: bytes) -> str:
    """Return a manifest's ``metrics_sha256``. It ignores line endings, which git may change."""
    return hashlib.sha256(table.replace(b"\r\n", b"\n")).hexdigest()


def matches_checksum(manifest: Table, folder: Path, metrics: bytes) -> bool:
    """Return whether ``metrics`` match the checksum in ``manifest``, which was read before them."""
    # A manifest that has changed meanwhile means that another process is extending the run.
    recorded = manifest.get("metrics_sha256")
    return recorded in (None, metrics_checksum(metrics)) or read_manifest(folder) != manifest
