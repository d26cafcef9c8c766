"""Reads raw config tables from TOML, and addresses their entries by dotted keys."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from otaflsim.channels.base import CHANNELS
from otaflsim.core.errors import InputError
from otaflsim.core.family import Family, reference_file
from otaflsim.core.settings import Settings, Table
from otaflsim.core.suffixes import ARRAYS, PARQUET, WORKBOOKS
from otaflsim.frontends import FRONT_ENDS, FrontEnd
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.learning.models import MODELS
from otaflsim.learning.objectives import OBJECTIVES
from otaflsim.learning.optimizers import OPTIMIZERS
from otaflsim.learning.schedules import SCHEDULES
from otaflsim.links import Scheme, build_link
from otaflsim.links.attacks import ATTACKS
from otaflsim.links.compressors import COMPRESSORS
from otaflsim.links.quantisers import QUANTISERS
from otaflsim.links.rules import RULES
from otaflsim.links.schedulers import SCHEDULERS
from otaflsim.protocols import PROTOCOLS
from otaflsim.waveforms import BANKS

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Settings | None

MAX_CONFIG_BYTES = 1_000_000
MAX_DEPTH = 12
FAMILIES: dict[str, Family[Any]] = {
    "objective": OBJECTIVES,
    "model": MODELS,
    "algorithm": ALGORITHMS,
    "algorithm.optimizer": OPTIMIZERS,
    "algorithm.schedule": SCHEDULES,
    "protocol": PROTOCOLS,
    "link.channel": CHANNELS,
    "link.waveform": BANKS,
    "link.scheduling": SCHEDULERS,
    "link.compressor": COMPRESSORS,
    "link.quantiser": QUANTISERS,
    "link.attack": ATTACKS,
    "link.groups.rule": RULES,
}
BARE_NAMES = (
    "link.scheduling",
    "link.compressor",
    "link.quantiser",
    "link.attack",
    "algorithm.schedule",
)
"""The families whose name is not rewritten as ``table.name``, so a sweep's column keeps it too."""
_FRONT_END_TABLES = ("link.transmitter", "link.receiver")
_NONE = "<None>"
_DATA_SUFFIXES = {*ARRAYS, *WORKBOOKS, *PARQUET, ".npy", ".csv", ".pkl"}
_TOML_FORMS = "in plain ASCII, write 0.01, -3, true, \"text\" or, for a path, 'C:\\data.mat'"


def read(source: Source) -> Table:
    """Read a TOML file, a dict or a settings object into a flat table of lower-case dotted keys.

    Relative paths are resolved from the file's folder, or else from the working directory.
    """
    if isinstance(source, Settings):
        return flatten(source.to_table())
    if source is None or isinstance(source, Mapping):
        return flatten(source or {}, Path.cwd())
    path = Path(source)
    if path.suffix.lower() in _DATA_SUFFIXES:
        raise InputError(f'{path}: this file is data, not a config; use --set "data.path={path}"')
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path}: a config may have at most {MAX_CONFIG_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a TOML config") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this file is not UTF-8 text; save the config as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = f"{error}{_line_of_error(text, error)}"
        raise InputError(f"{path}: is not valid TOML: {problem}; {_TOML_FORMS}") from None
    return flatten(table, path.absolute().parent)


def _line_of_error(text: str, error: Exception) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()[:120]
    return f" in {line!r}" if line else ""


def parse_assignments(assignments: Iterable[str] | None) -> Table:
    """Parse ``KEY=VALUE`` strings into a flat table. A value is TOML, or else plain text."""
    changes: Table = {}
    for assignment in assignments or ():
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"--set {assignment}: expected KEY=VALUE, as in link.sigma_g=0.01")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            value = text
        changes |= flatten({key: value}, Path.cwd())
    return changes


def flatten(table: Mapping[str, Any], folder: Path | None = None, prefix: str = "") -> Table:
    """Flatten ``table`` to lower-case dotted keys. With a ``folder``, resolve paths from there."""
    if prefix.count(".") > MAX_DEPTH:
        raise InputError(f"{prefix[:-1]}: tables may nest at most {MAX_DEPTH} deep")
    flat: Table = {}
    for name, value in table.items():
        key = prefix + str(name).lower()
        value = _plain(key, value)
        if _without_axis_prefix(key) in FAMILIES.keys() - BARE_NAMES and _is_names(value):
            key += ".name"
        if isinstance(value, Mapping):
            entries = flatten(value, folder, key + ".") or {key: {}}
        else:
            entries = {key: _anchor(key, value, folder) if folder else value}
        for repeated in entries.keys() & flat.keys():
            raise InputError(f"{repeated}: given twice; keep one")
        flat |= entries
    return flat


def nest(flat: Table) -> Table:
    """Convert a flat table of dotted keys to nested tables."""
    nested: Table = {}
    flat = _names_spelt_out(flat)
    for key in sorted(flat, key=lambda key: key.count(".")):
        *parents, name = key.split(".")
        table = nested
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(
                    f"{key}: {parent} has a value of its own, so it cannot hold keys; remove one "
                    "of the two"
                )
        table[name] = {} if isinstance(flat[key], dict) else flat[key]
    return nested


def other_spelling(key: str) -> str:
    """Return ``table.name`` for one of `BARE_NAMES`, and the reverse. Other keys are unchanged."""
    table = key.removesuffix(".name")
    if _without_axis_prefix(table) not in BARE_NAMES:
        return key
    return f"{key}.name" if key == table else table


def as_text(flat: Table) -> Table:
    """Convert the values of ``flat`` to TOML's types.

    None becomes a marker that can be read back. Any other object becomes a placeholder that cannot.
    """

    def marked(value: object) -> object:
        if isinstance(value, dict):
            return {key: marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(marked, value))
        return _NONE if value is None else value

    def stand_in(value: object) -> str:
        return str(value) if isinstance(value, Path) else f"<{type(value).__name__}>"

    plain = json.loads(json.dumps(flat, default=stand_in))
    return {key: marked(value) for key, value in plain.items()}


def file_of(key: str, value: object) -> Path | None:
    """Return the file that a config entry refers to, or None if it refers to no file."""
    name = key.rpartition(".")[2]
    if isinstance(value, str | Path) and str(value) and (name == "path" or name.endswith("_path")):
        return Path(value)
    return reference_file(value) if isinstance(value, str) and name != "label" else None


def with_file(key: str, value: object, path: Path) -> str:
    """Return the value of a config entry that refers to a file, with ``path`` as that file."""
    is_reference = reference_file(str(value)) is not None
    return f"{path}:{str(value).rpartition(':')[2]}" if is_reference else str(path)


def _without_axis_prefix(key: str) -> str:
    """Return the key whose values an axis or a grid lists. Any other key is returned as it is."""
    return key.removeprefix("sweep.").removeprefix("tune.")


def _names_spelt_out(flat: Table) -> Table:
    """Rewrite ``table = "x"`` as ``table.name = "x"`` wherever the table has further keys."""
    flat = dict(flat)
    for key in [key for key in flat if other_spelling(key) == f"{key}.name"]:
        if _is_names(flat[key]) and any(other.startswith(f"{key}.") for other in flat):
            if f"{key}.name" in flat:
                raise InputError(f"{key}.name: given twice; keep one")
            flat[f"{key}.name"] = flat.pop(key)
    # Likewise a front end that is only named, or set to true.
    for key in [key for key in flat if key.startswith(_FRONT_END_TABLES)]:
        if any(other.startswith(f"{key}.") for other in flat):
            if key in _FRONT_END_TABLES and isinstance(flat[key], str):
                flat.setdefault(f"{key}.{flat.pop(key).lower()}", {})
            elif flat[key] is True:
                flat[key] = {}
    return flat


def _plain(key: str, value: Any) -> Any:
    """Convert a value from Python to what TOML would give."""
    if isinstance(value, FrontEnd):
        return FRONT_ENDS.build(value).to_table()
    if isinstance(value, Scheme):  # the link's keys that it holds are checked only now
        value = value.parse(value, key)
    if isinstance(value, Settings):
        is_part = key in FAMILIES and isinstance(value, FAMILIES[key].base)
        named = FAMILIES[key].build(value) if is_part else value
        return (build_link(value) if key == "link" else named).to_table()
    if isinstance(value, list | range):
        return [_plain(_without_axis_prefix(key), item) for item in value]
    if isinstance(value, str) and value == _NONE:
        return None
    return value.tolist() if type(value).__module__ == "numpy" else value


def _anchor(key: str, value: object, folder: Path) -> object:
    if isinstance(value, list | tuple) and _without_axis_prefix(key) != key:
        return [
            flatten(item, folder) if isinstance(item, Mapping) else _anchor(key, item, folder)
            for item in value
        ]
    path = file_of(key, value)
    if path is None:
        return value
    return with_file(key, value, Path(os.path.normpath(folder / path.expanduser())))


def _is_names(value: object) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str) for item in values)
