"""The formats of run, sweep and export folders, and the names that their readers share."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from otaflsim.core.errors import InputError

FORMAT = 3
EXPORT_FORMAT = 3
MANIFEST = "manifest.json"
CONFIG = "config.toml"
CONTENT = " content"
"""Ends the entries of an identity that stand for code or objects, which no config's text shows."""
VARIES = "(varies)"
"""Stands, in a sweep's identity, for an entry that its points need not share."""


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
