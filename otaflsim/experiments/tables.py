"""Raw config tables: read from TOML, addressed by dotted keys, and overridden."""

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
from otaflsim.data import data_keys
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.learning.models import MODELS
from otaflsim.learning.optimizers import OPTIMIZERS
from otaflsim.links import build_link, link_keys
from otaflsim.waveforms import BANKS

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Settings | None

MAX_CONFIG_BYTES = 1_000_000
MAX_DEPTH = 12
FAMILIES: dict[str, Family[Any]] = {
    "model": MODELS,
    "algorithm": ALGORITHMS,
    "algorithm.optimizer": OPTIMIZERS,
    "link.channel": CHANNELS,
    "link.waveform": BANKS,
}
# Keys that choose which other keys their table takes.
_SELECTORS = {f"{table}.name" for table in FAMILIES} | {"link.scheme"}
_SELECTORS |= {"data.name", "data.path", "data.loader", "data.partition", "data.novel_classes"}
EXCLUSIVE_KEYS = {"link.sigma_g": "link.snr_db", "link.snr_db": "link.sigma_g"}
_NONE = "<None>"
_DATA_SUFFIXES = {".mat", ".npz", ".npy", ".h5", ".hdf5", ".csv", ".pkl"}
_SLIPS = {
    r"\xa0": "replace its no-break spaces",
    r"[“”‘’−]": "type its quotes and minus signs again",
    r'"[^"]*\\': "write a path with / or in single quotes",
    r"=\s*-?\d+,\d": "write numbers with a decimal point and no thousands separators",
    r"=\s*-?\.\d": "write a digit before the point",
    r"=\s*(True|TRUE|False|FALSE)\b": "write true and false in lower case",
    r"=\s*(?!true\b|false\b)[A-Za-z]": "put text in quotes",
}


def read(source: Source) -> Table:
    """The flat table, by lower-case dotted key, of a TOML file, a dict or a settings object.

    Paths become absolute: from the file's folder, or else from the working directory.
    """
    if isinstance(source, Settings):
        return flatten(source.to_table())
    if source is None or isinstance(source, Mapping):
        return flatten(source or {}, Path.cwd())
    path = Path(source)
    if path.suffix.lower() in _DATA_SUFFIXES:
        raise InputError(f'{path}: is data, not a config; use --set "data.path={path}"')
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path}: a config may have at most {MAX_CONFIG_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a TOML config") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; save the config as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: is not valid TOML: {error}{_slip(text, error)}") from None
    return flatten(table, path.absolute().parent)


def _slip(text: str, error: Exception) -> str:
    """The line that ``error`` blames, with a remedy if it shows one of the `_SLIPS`."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()[:120]
    code = line.partition("#")[0]
    remedies = (f"; {remedy}" for slip, remedy in _SLIPS.items() if re.search(slip, code))
    return f" in {line!r}{next(remedies, '')}" if line else ""


def parse_assignments(assignments: Iterable[str] | None) -> Table:
    """The flat table of ``KEY=VALUE`` texts. A value is TOML, or else plain text."""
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
    """``table`` by lower-case dotted key, with its files anchored at ``folder`` if one is given."""
    if prefix.count(".") > MAX_DEPTH:
        raise InputError(f"{prefix[:-1]}: tables may nest at most {MAX_DEPTH} deep")
    flat: Table = {}
    for name, value in table.items():
        key = prefix + str(name).lower()
        value = _plain(key, value)
        if key.removeprefix("sweep.") in FAMILIES and _is_names(value):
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
    """The nested tables of a flat one."""
    nested: Table = {}
    for key in sorted(flat, key=lambda key: key.count(".")):
        *parents, name = key.split(".")
        table = nested
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {parent} has a value of its own, so it cannot hold keys")
        table[name] = {} if isinstance(flat[key], dict) else flat[key]
    return nested


def override(flat: Table, changes: Table) -> Table:
    """``flat`` with ``changes``, less the inherited keys that the changes leave no place for."""
    stale = {EXCLUSIVE_KEYS[key] for key in changes if key in EXCLUSIVE_KEYS}
    stale |= {key for key, value in changes.items() if _replaces_table(value)}
    stale |= {key for key in flat if _is_off(flat[key]) and any(_lies_in(c, key) for c in changes)}
    if "algorithm.name" in changes and _has_default_optimizer(flat):
        stale.add("algorithm.optimizer")
    for table in {key.rpartition(".")[0] for key in changes.keys() & _SELECTORS}:
        if table == "data":
            stale |= _replaced_source(flat, changes)
        kept = {key: value for key, value in flat.items() if key not in stale}
        dropped = _keys_of(table, flat) - _keys_of(table, kept | changes)
        stale |= {f"{table}.{key}" for key in dropped}
    inherited = {
        key: value for key, value in flat.items() if not any(_lies_in(key, old) for old in stale)
    }
    return inherited | changes


def as_text(flat: Table) -> Table:
    """``flat`` in TOML's types. None can be read back; another object's stand-in cannot."""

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
    """The file that a config entry refers to, if it refers to one."""
    name = key.rpartition(".")[2]
    if isinstance(value, str | Path) and str(value) and (name == "path" or name.endswith("_path")):
        return Path(value)
    return reference_file(value) if isinstance(value, str) and name != "label" else None


def with_file(key: str, value: object, path: Path) -> str:
    """A config entry that refers to a file, pointed at ``path`` instead."""
    is_reference = reference_file(str(value)) is not None
    return f"{path}:{str(value).rpartition(':')[2]}" if is_reference else str(path)


def _plain(key: str, value: Any) -> Any:
    """A value from Python as TOML would give it."""
    if isinstance(value, Settings):
        named = FAMILIES[key].build(value) if key in FAMILIES else value
        return (build_link(value) if key == "link" else named).to_table()
    if isinstance(value, list | range):
        return [_plain(key.removeprefix("sweep."), item) for item in value]
    if isinstance(value, str) and value == _NONE:
        return None
    return value.tolist() if type(value).__module__ == "numpy" else value


def _anchor(key: str, value: object, folder: Path) -> object:
    if isinstance(value, list | tuple) and key.startswith("sweep."):
        return [
            flatten(item, folder) if isinstance(item, Mapping) else _anchor(key, item, folder)
            for item in value
        ]
    path = file_of(key, value)
    if path is None:
        return value
    return with_file(key, value, Path(os.path.normpath(folder / path.expanduser())))


def _lies_in(key: str, table: str) -> bool:
    return f"{key}.".startswith(f"{table}.")


def _is_off(value: object) -> bool:
    return value is None or value is False


def _replaces_table(value: object) -> bool:
    """Whether a value switches a table off, or on with all its defaults."""
    return _is_off(value) or (isinstance(value, dict) and not value)


def _is_names(value: object) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str) for item in values)


def _replaced_source(flat: Table, changes: Table) -> set[str]:
    """A new source of data replaces the old, but a path beside a data set's name is its copy."""
    if changes.keys() & {"data.name", "data.loader"}:
        same = str(changes.get("data.name")).lower() == str(flat.get("data.name")).lower()
        is_same_set = same and "data.loader" not in changes
        return set() if is_same_set else {"data.name", "data.path", "data.loader"}
    if "data.path" in changes:
        offline = str(flat.get("data.name")).lower() == "mnist5k"
        return {"data.loader", "data.name"} if offline else {"data.loader"}
    return set()


def _has_default_optimizer(flat: Table) -> bool:
    """Whether a resolved config only spells out its algorithm's own optimiser."""
    given = {key: value for key, value in flat.items() if key.startswith("algorithm.optimizer.")}
    if not given:
        return False
    try:
        usual = flatten({"algorithm": ALGORITHMS.build(flat.get("algorithm.name", {}))})
    except ValueError:
        return False
    return given == {key: v for key, v in usual.items() if key.startswith("algorithm.optimizer.")}


def _keys_of(table: str, flat: Table) -> set[str]:
    """The keys that ``table`` takes, given what ``flat`` chooses for it."""
    prefix = f"{table}."
    entries = {key.removeprefix(prefix): v for key, v in flat.items() if key.startswith(prefix)}
    try:
        if table == "data":
            return data_keys(entries)
        if table == "link":
            return link_keys(str(entries.get("scheme", "analog")))
        family = FAMILIES[table]
        chosen = family.resolve(str(entries.get("name", next(iter(family.builtin)))))
    except ValueError:
        return set()  # validation names the unknown choice
    return {name.lower() for name in chosen.model_fields}
