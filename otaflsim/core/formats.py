"""The format of run and sweep folders, which their manifests record."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from otaflsim.core.errors import InputError

FORMAT = 2
"""Format 1 kept a run's history in the header of its checkpoint, and had no link state."""


def refuse_newer(folder: Path, manifest: Mapping[str, object]) -> None:
    """Raise if a later release wrote ``folder``, whose files may then mean something else."""
    found = manifest.get("format")
    if isinstance(found, int) and found > FORMAT:
        raise InputError(
            f"{folder} has the newer format {found}, and this release reads up to {FORMAT}; "
            "upgrade otaflsim"
        )


def metrics_checksum(table: bytes) -> str:
    """A manifest's ``metrics_sha256``: the same for either line ending, which git may change."""
    return hashlib.sha256(table.replace(b"\r\n", b"\n")).hexdigest()
