"""Reads the JSON files of the LEAF benchmark, which hold each user's ``x`` and ``y``."""

import json
import re
from pathlib import Path

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.data import limits
from otaflsim.data.config import DataConfig
from otaflsim.data.labels import as_vector
from otaflsim.data.layout import channels_first
from otaflsim.data.readers.images import PART_FOLDERS
from otaflsim.data.source import Part, Parts, Stored

_HELD_OUT = re.compile(r"(?<!la)test|(?<![a-z])e?val(id|(?![a-z]))", re.IGNORECASE)
# LEAF's scripts leave these earlier stages of the same samples beside train/ and test/.
_STAGES = {"raw_data", "intermediate", "all_data", "sampled_data", "rem_user_data"}
_FORM = '{"users": [NAME, ...], "user_data": {NAME: {"x": [...], "y": [...]}, ...}}'

Users = dict[str, tuple[np.ndarray, np.ndarray]]


def read_leaf(path: Path, config: DataConfig, *, classes: bool = True) -> Parts:
    """Read one LEAF file, a folder of them, or a folder with train/ and test/ folders of them.

    The result is empty if ``path`` is none of these.
    """
    parts: Parts = {}
    for part, files in _files(path).items():
        users: Users = {}
        for file in files:
            try:
                found = _read_users(file)
            except InputError as error:
                prefix = "" if file == path else f"{file.relative_to(path)}: "
                raise InputError(f"{prefix}{error}") from None
            for user in found.keys() & users.keys():
                raise InputError(f"{file.name} has user {user!r} again; keep one copy of the data")
            users |= found
            limits.check_size([sum(x.size for x, _ in users.values())])
        parts[part] = _joined(dict(sorted(users.items())), part, config, classes)
    owners = [set(own.client) for own in parts.values() if own.client is not None]
    if len(owners) > 1 and not set.intersection(*owners):
        raise InputError(
            "is split by user, but every client needs samples of each set; give LEAF's all_data "
            "or sampled_data folder, and hold users out with data.new_clients"
        )
    return parts


def _files(path: Path) -> dict[Part, list[Path]]:
    if not path.is_dir():
        return {"train": [path]} if path.suffix.lower() == ".json" else {}
    files: dict[Part, list[Path]] = {}
    for file in sorted(path.glob("*/[!.]*.[jJ][sS][oO][nN]")):
        if part := PART_FOLDERS.get(file.parent.name.lower()):
            files.setdefault(part, []).append(file)
    loose = [] if files else sorted(path.glob("[!.]*.[jJ][sS][oO][nN]"))
    files = files or {"train": loose}
    # Folders of images often have other JSON files.
    if not any(b'"user_data"' in _content(file) for own in files.values() for file in own):
        return {}
    for file in files.get("train", []):
        if _HELD_OUT.search(file.stem) and (loose or "train" not in file.stem.lower()):
            raise InputError(
                f"{file.relative_to(path)} may be held-out data, but would be trained on; keep the "
                "files in the folders train/ and test/, and set data.path to the folder above them"
            )
    _refuse_unread(path, {file for own in files.values() for file in own})
    return files


def _refuse_unread(path: Path, read: set[Path]) -> None:
    """Refuse any other JSON file that has LEAF's form or the name of held-out data."""
    for entry in sorted(entry for entry in path.glob("[!.]*") if entry.stem not in _STAGES):
        for file in sorted(entry.rglob("[!.]*")) if entry.is_dir() else [entry]:
            name = file.relative_to(path)
            is_hidden = any(part.startswith(".") for part in name.parts)
            if file in read or is_hidden or ".json" not in file.name.lower() or file.is_dir():
                continue
            if _HELD_OUT.search(str(name)) or b'"user_data"' in _content(file):
                raise InputError(
                    f"{name} may hold samples, but would not be read; keep each set's .json files "
                    "directly in train/, test/ or val/, and move any others out of data.path"
                )


def _content(file: Path) -> bytes:
    if file.stat().st_size > limits.MAX_FILE_BYTES:
        raise InputError(f"a JSON file is over {limits.MAX_FILE_BYTES / 2**30:g} GiB; split it")
    return file.read_bytes()


def _read_users(file: Path) -> Users:
    content = _content(file)
    try:
        stored = json.loads(content)
    except ValueError as error:
        raise InputError(f"is not valid JSON ({error}); correct the file at that place") from None
    try:
        pairs = {user: (own["x"], own["y"]) for user, own in stored["user_data"].items()}
        listed = set(map(str, stored.get("users", pairs)))
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"is not in LEAF's form; store {_FORM}") from None
    for user in sorted(listed ^ pairs.keys()):
        raise InputError(f"user {user!r} is in only one of users and user_data; make them agree")
    return {user: _arrays(user, x, y) for user, (x, y) in pairs.items() if x or y}


def _arrays(user: str, inputs: object, targets: object) -> tuple[np.ndarray, np.ndarray]:
    try:
        x, y = np.array(inputs, ndmin=1), np.array(targets, ndmin=1)
    except ValueError:
        raise InputError(f"the samples of user {user!r} differ in size; make them alike") from None
    if x.dtype.kind not in "biuf":
        raise InputError(
            f"x of user {user!r} holds text, file names or null; turn them into numbers, as with "
            "a function in data.loader"
        )
    if len(x) != len(y):
        raise InputError(f"user {user!r} has {len(x)} x but {len(y)} y; give one for each")
    with np.errstate(over="ignore"):  # what is infinite is refused later
        return x.astype(np.float32) if x.dtype.kind == "f" else x, y


def _joined(users: Users, part: Part, config: DataConfig, classes: bool) -> Stored:
    if not users:
        raise InputError(f"the {part} set is empty; give it samples")
    first, (x, y) = next(iter(users.items()))
    for user, (own_x, own_y) in users.items():
        if (own_x.shape[1:], own_y.shape[1:]) != (x.shape[1:], y.shape[1:]):
            raise InputError(
                f"the samples of {first!r} and {user!r} differ in size; make them alike"
            )
    xs, ys = zip(*users.values(), strict=True)
    x, y = np.concatenate(xs), np.concatenate(ys)
    owners = np.repeat(list(users), list(map(len, xs))) if config.partition == "natural" else None
    return Stored(channels_first(x, config), as_vector(y, "y") if classes else y, owners)
