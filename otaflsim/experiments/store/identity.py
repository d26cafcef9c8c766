"""What makes two runs the same experiment."""

import hashlib
import inspect
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType

from otaflsim.core.errors import InputError
from otaflsim.core.family import reference_file
from otaflsim.core.files import sha256
from otaflsim.core.keys import Key
from otaflsim.core.settings import Table
from otaflsim.experiments.tables import file_of, flatten
from otaflsim.links import Link

# These change how far or how fast a run goes, or where its data lies, but not what it computes.
INCIDENTAL = {"rounds", "device", "threads", "chunk_size", "compiled", "data.path"}
VARIES = "(varies)"
"""Stands, in a sweep's identity, for an entry that its points need not share."""
_LIBRARIES = {"abc", "otaflsim", "pydantic", "torch"}


def identify(table: Table, link: Link, population: int, **checksums: str) -> Table:
    """The flat entries of a resolved config that decide its results, with files by content."""
    flat = {key: value for key, value in flatten(table).items() if key not in INCIDENTAL}
    identity = {key: _by_content(key, value) for key, value in flat.items() if value != {}}
    if not isinstance(flat.get("link.channel.model", ""), str):
        checksums["channel"] = _drawn_checksum(link, population)
    identity |= {f"{name} checksum": checksum for name, checksum in checksums.items()}
    return dict(json.loads(json.dumps(identity, default=lambda part: type(part).__name__)))


def digest(identity: Table) -> str:
    """A short name for ``identity``."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def refuse_other(folder: Path, stored: Table, wanted: Table) -> None:
    """Raise if the experiment ``stored`` in ``folder`` differs from ``wanted``."""
    differences = [
        f"{key} ({stored.get(key, 'unset')} there, {wanted.get(key, 'unset')} here)"
        for key in sorted(stored.keys() | wanted.keys())
        if stored.get(key) != wanted.get(key) and VARIES not in (stored.get(key), wanted.get(key))
    ]
    if differences:
        raise InputError(
            f"{folder} holds a different experiment: {', '.join(differences)}; "
            "choose another output folder"
        )


def code_checksum(owners: Iterable[object]) -> str:
    """A short hash of users' own functions, and of the methods of their own classes."""
    functions = set()
    for owner in owners:
        members = [m for base in getattr(owner, "__mro__", ()) for m in vars(base).values()]
        functions |= {member for member in [owner, *members] if inspect.isfunction(member)}
    own = (f for f in functions if f.__module__.partition(".")[0] not in _LIBRARIES)
    return hashlib.sha256("".join(sorted(map(_source, own))).encode()).hexdigest()[:16]


def _source(function: FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # typed at a prompt
        code = function.__code__
        return repr(
            (code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)])
        )


def _drawn_checksum(link: Link, population: int) -> str:
    """Tells a user's Sionna objects apart by what they draw, as their settings are out of sight."""
    gains = link.channel.draw(Key(0), [0], link.grid(0, population)).gains
    return f"{gains.numel()} taps, {gains.abs().sum():.4g}, {link.channel.doppler_hz:.4g} Hz"


def _by_content(key: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    module, _, attribute = value.rpartition(":")
    path = file_of(key, value)
    if path is None and module in sys.modules and module.partition(".")[0] != "otaflsim":
        source = getattr(sys.modules[module], "__file__", None)
        if source and module != "__main__":
            return f"{attribute} of file {sha256(Path(source))[:16]}"
        # A script also holds settings such as the rounds, which may change; a notebook has no file.
        return (
            f"{attribute} of code {code_checksum([getattr(sys.modules[module], attribute, None)])}"
        )
    if path is None or not path.is_file():
        return value
    content = f"file {sha256(path)[:16]}"
    return f"{attribute} of {content}" if reference_file(value) else content
