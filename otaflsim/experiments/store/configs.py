"""Reads the config that a command is given, which may be one stored in an output folder."""

import os
from pathlib import Path

from otaflsim.core.formats import CONFIG, FORMAT
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.store.manifest import Damaged, read_manifest
from otaflsim.experiments.store.migrate import keys


def read_config(source: tables.Source) -> Table:
    """Read a config with `tables.read`.

    The ``config.toml`` of an output folder keeps the meaning that it had when it was written.
    """
    flat = tables.read(source)
    if not isinstance(source, str | os.PathLike) or Path(source).name != CONFIG:
        return flat
    try:
        manifest = read_manifest(Path(source).parent) or {}
    except (OSError, Damaged):  # the folder is not one of ours
        return flat
    is_ours = manifest.get("kind") in ("run", "sweep")
    is_known = is_ours and manifest.get("format") in range(1, FORMAT + 1)
    return keys.config(flat, manifest) if is_known else flat
