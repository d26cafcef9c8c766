"""Computes a run's identity: the settings and checksums that make two runs the same experiment."""

from __future__ import annotations

import hashlib
import inspect
import json
import re
import shlex
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType

from otaflsim.core import modules
from otaflsim.core.content import Opaque, checksum, fingerprint
from otaflsim.core.errors import InputError
from otaflsim.core.family import reference_file
from otaflsim.core.files import sha256
from otaflsim.core.formats import CONTENT, VARIES
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.settings import Parts, Settings, Table, entries_of
from otaflsim.experiments.overrides import noise_keys
from otaflsim.experiments.store.code import CodeReader
from otaflsim.experiments.tables import file_of, flatten
from otaflsim.links import Link, Scheme
from otaflsim.links.scheme import GIVEN_KEYS

# These change how far or how fast a run goes, or where its data lies, but not what it computes.
INCIDENTAL = {"rounds", "stop_at", "device", "threads", "chunk_size", "compiled", "data.path"}

_UNREADABLE = "an unreadable "
_SIONNA_MODEL = "link.channel.model"
_LIBRARIES = {"abc", "otaflsim", "pydantic", "torch"}
_MOST_DRAWN = 256
_WORD, _BARE = re.compile(r'="([a-z][\w-]*)"$'), r"=\1"


def is_incidental(key: str) -> bool:
    """Return whether a dotted key is one of `INCIDENTAL`, or lies in such a table."""
    return key in INCIDENTAL or key.partition(".")[0] in INCIDENTAL


def identify(
    config: Settings,
    table: Table,
    link: Link,
    population: int,
    *,
    data: str | None = None,
    model: torch.nn.Module | None = None,
) -> Table:
    """Return the identity of ``config``, which holds everything that decides its results.

    ``table`` is the resolved config, without the tables that Python arguments replaced. ``data`` is
    the checksum of the samples, and ``model`` is a module that was given from Python.
    """
    flat = {key: value for key, value in flatten(table).items() if not is_incidental(key)}
    identity = {key: _by_content(key, v) for key, v in flat.items() if not _is_unset(v)}
    contents = dict(_contents(config))
    if data is not None:
        identity["data checksum"] = data
    if model is not None:
        identity["model checksum"] = model_checksum(model)
        contents["model"] = _content("module", model, weights=False)
    if not isinstance(flat.get(_SIONNA_MODEL, ""), str):
        identity["channel checksum"] = _drawn_checksum(link, population)
    identity |= {name + CONTENT: content for name, content in contents.items()}
    return dict(json.loads(json.dumps(identity, default=lambda part: type(part).__name__)))


def digest(identity: Table) -> str:
    """Return a short hash of ``identity``, which can name a folder."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def differences(stored: Table, wanted: Table) -> list[str]:
    """Return the keys at which two identities differ."""
    pairs = ((key, stored.get(key), wanted.get(key)) for key in sorted(stored | wanted))
    return [key for key, old, new in pairs if old != new and VARIES not in (old, new)]


def changed_files(planned: Table, now: Table) -> bool:
    """Return whether a file has changed between two identities.

    Python objects are ignored, because they may change as they are used or sent between processes.
    """
    keys = [key for key in differences(planned, now) if key in planned and key in now]
    return any(not key.endswith(CONTENT) or now[key].startswith("file") for key in keys)


def edited_keys(stored: Table, flat: Table) -> list[str]:
    """Return the keys of a folder's ``flat`` config whose values or files changed since the run.

    Nothing is imported. The data is not compared here, because it has its own checksum.
    """
    now = {key: _by_content(key, value) for key, value in flat.items() if key != "data.loader"}
    comparable = (k for k, v in now.items() if k in stored and not _is_stand_in(v, flat[k]))
    return [key for key in comparable if now[key] != stored[key]]


def _is_stand_in(content: object, value: object) -> bool:
    """Return whether ``value`` names an object or a module that this process does not have."""
    return isinstance(value, str) and content == value and (":" in value or value[:1] == "<")


def refuse_other(folder: Path, stored: Table, wanted: Table) -> None:
    """Raise if the experiment ``stored`` in ``folder`` differs from ``wanted``."""
    if keys := differences(stored, wanted):
        shown = (
            f"{k} ({stored.get(k, 'unset')} there, {wanted.get(k, 'unset')} here)" for k in keys
        )
        remedy = "choose another output folder"
        if any(str(wanted.get(key)).startswith(_UNREADABLE) for key in keys):
            remedy += ", since an object that pickle cannot store may have changed unseen"
        elif assignments := _assignments(keys, stored):
            remedy = f"to continue it, add {assignments}; or {remedy}"
        raise InputError(f"{folder} holds a different experiment: {', '.join(shown)}; {remedy}")


def _assignments(keys: list[str], stored: Table) -> str:
    """Return the ``--set`` options that restore ``keys`` to their ``stored`` values.

    The result is empty if no such options exist.
    """
    if noise_keys({key: stored[key] for key in keys if key in stored}):
        keys = [key for key in keys if key in stored or not noise_keys({key: True})]
    values = {key: stored.get(key) for key in keys}
    texts = [f"{key}={json.dumps(v, separators=(',', ':'))}" for key, v in values.items()]
    # An entry with a space in it stands for the content of a file or an object.
    if None in values.values() or "from_python" in keys or any(" " in text for text in texts):
        return ""
    return " ".join(f"--set {shlex.quote(_WORD.sub(_BARE, text))}" for text in texts)


def _contents(settings: Settings, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield hashes of what a config's text does not show: its objects and its plug-ins' code."""
    kind = type(settings.table_holders()[-1])
    if kind.__module__ in modules.SCRIPTS or "<locals>" in kind.__qualname__:
        key = prefix + ("scheme" if isinstance(settings, Link) else "name")
        yield key, _content("code", kind)
    for name, value, *_ in entries_of(settings):
        key = prefix + name.lower()
        if key == "data":  # the data is identified by its samples, however they were loaded
            continue
        if isinstance(value, Settings):
            yield from _contents(value, f"{key}.")
        elif isinstance(value, Parts):
            for label, part in value.items():
                yield from _contents(part, f"{key}.{label}.")
        elif isinstance(value, str):
            imported = _imported(value).items()
            yield from ((f"{key} module {module}", f"file {sha}") for module, sha in imported)
        elif isinstance(value, Path):
            if value.is_file() and not file_of(key, value):
                yield key, _content("file", value)
        elif not _is_text(value) and key != _SIONNA_MODEL:
            yield key, _content("object", value)


class _Reader(CodeReader):
    """Also reads the link keys that were given to a scheme inside a user's object."""

    def _parts(self, value: object) -> list[object]:
        given = [vars(value).get(GIVEN_KEYS)] if isinstance(value, Scheme) else []
        return super()._parts(value) + given


def _content(noun: str, value: object, *, weights: bool = True) -> str:
    try:
        return f"{noun} {fingerprint(value, weights=weights, reader=_Reader)}"
    except Opaque as error:
        # The random part equals no other identity, so no folder is ever reused for this object.
        return f"{_UNREADABLE}{error}, {uuid.uuid4().hex[:8]}"


def _imported(reference: str) -> dict[str, str]:
    if (path := reference_file(reference)) is not None:
        return modules.checksums(path) if path.is_file() else {}
    module = reference.rpartition(":")[0]
    is_own = module in sys.modules and module.partition(".")[0] not in _LIBRARIES
    return modules.checksums(module) if is_own else {}


def _is_text(value: object) -> bool:
    """Return whether a config's text describes ``value`` completely."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_text, value.values() if isinstance(value, dict) else value))
    is_number = isinstance(value, int | float) or type(value).__module__ == "numpy"
    return value is None or isinstance(value, str) or (is_number and not callable(value))


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def model_checksum(model: torch.nn.Module) -> str:
    trainable = [name for name, weights in model.named_parameters() if weights.requires_grad]
    code = _code_checksum(type(layer) for layer in model.modules())
    return checksum(model.state_dict(), f"{model} {trainable} {code}")


def _code_checksum(owners: Iterable[object]) -> str:
    """Return a short hash of users' own functions, and of the methods of their own classes."""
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
    """Identify a user's Sionna object by the channels that it draws, as its settings are hidden."""
    clients = range(min(population, _MOST_DRAWN))
    gains = link.channel.draw(Key(0), clients, link.grid(0, population)).gains.abs()
    weights = torch.from_numpy(Key(0).child("identity").numpy().random(gains.shape))
    return f"draws {(weights * gains).sum():.4g}, {link.channel.doppler_hz:.4g} Hz"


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
            f"{attribute} of code {_code_checksum([getattr(sys.modules[module], attribute, None)])}"
        )
    if path is None or not path.is_file():
        return value
    content = f"file {sha256(path)[:16]}"
    return f"{attribute} of {content}" if reference_file(value) else content
