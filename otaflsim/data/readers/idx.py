"""Reads IDX files that are named like those of MNIST and EMNIST."""

import math
import re
from pathlib import Path

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.data.config import DataConfig
from otaflsim.data.labels import as_vector
from otaflsim.data.layout import channels_first
from otaflsim.data.readers.files import by_name, read_files
from otaflsim.data.source import Part, Parts, Stored

_NAME = re.compile(r".*?(?P<part>train|t10k|test)?[-_.]?(?P<role>images|labels)[-.]idx\d-\w+", re.I)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(
    path: Path, config: DataConfig, prefix: str | tuple[str, ...] = "", *, classes: bool = True
) -> Parts:
    """Read the IDX files in a folder or archive whose names start with ``prefix``.

    The result is empty if there are none.
    """
    files = by_name(
        read_files(path, lambda name: name.startswith(prefix) and _NAME.fullmatch(name))
    )
    names: dict[Part, dict[str, str]] = {}
    for name in files:
        match = _NAME.fullmatch(name.lower())
        assert match is not None
        roles = names.setdefault("test" if match["part"] in ("t10k", "test") else "train", {})
        if (other := roles.setdefault(match["role"], name)) != name and files[other] != files[name]:
            raise InputError(f"holds both {other} and {name}; keep one data set in the folder")
    parts: Parts = {}
    for part, roles in names.items():
        if missing := {"images", "labels"} - roles.keys():
            raise InputError(f"has no IDX file of {part} {missing.pop()}; add it")
        x, y = (_parse(roles[role], files[roles[role]]) for role in ("images", "labels"))
        if roles["images"].startswith("emnist-"):
            x = x.swapaxes(1, 2)  # EMNIST stores its images transposed
        y = as_vector(y, roles["labels"]) if classes else y
        parts[part] = Stored(channels_first(x, config), y)
    return parts


def _parse(name: str, content: bytes) -> np.ndarray:
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in _TYPES:
        raise InputError(f"{name} is not an IDX file; replace it")
    start = 4 + 4 * content[3]
    if len(content) < start:
        raise InputError(f"{name} ends within its header; replace it")
    shape, dtype = np.frombuffer(content[4:start], ">u4").tolist(), np.dtype(_TYPES[content[2]])
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise InputError(f"{name} has {len(content):,} bytes instead of {expected:,}; replace it")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
