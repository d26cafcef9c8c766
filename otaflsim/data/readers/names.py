"""Finds a variable or a column by the name that the user gave, or by a common name."""

from typing import Literal

from otaflsim.core.errors import InputError
from otaflsim.core.settings import suggest
from otaflsim.core.spelling import plain
from otaflsim.data.source import Part

Role = Literal["x", "y", "client", "group", "snr"]

USUAL: dict[Role, list[str]] = {
    "x": ["x", "data", "inputs", "images", "features", "signals"],
    "y": ["y", "label", "labels", "target", "targets", "class"],
    "client": ["client", "clients", "client_id", "client_ids"],
    "group": [],
    "snr": ["Z", "snr"],
}


def is_usual(name: object, role: Role, part: Part) -> bool:
    """Return whether ``name`` is a common name for this role, such as ``y`` or ``train/labels``."""
    words = [plain(word) for word in USUAL[role]]
    forms = [form for word in words for form in (word + part, part + word)]
    return plain(str(name)) in forms + (words if part == "train" else [])


def choose(names: list[str], role: Role, part: Part, given: object, key: str) -> int | None:
    """Return the index in ``names`` of the ``given`` name, or of the one common name, or None."""
    if given is not None:
        return find(names, given, key)
    usual = [index for index, name in enumerate(names) if is_usual(name, role, part)]
    if len(usual) > 1:
        first, second = (names[index] for index in usual[:2])
        remedy = "rename one" if role == "snr" else f"set data.{key}"
        raise InputError(f"has both {first!r} and {second!r}; {remedy}")
    return usual[0] if usual else None


def find(names: list[str], given: object, key: str) -> int:
    """Return the index of ``given`` in ``names``.

    An exact match wins over one in other letter case.
    """
    name = str(given).strip().removeprefix("/")
    places = [index for index, known in enumerate(names) if known == name]
    places = places or [index for index, known in enumerate(names) if plain(known) == plain(name)]
    if len(places) > 1:
        raise InputError(f"data.{key} = {name!r} fits {len(places)} names; rename all but one")
    if not places:
        raise InputError(f"has nothing named {name!r}, for data.{key}; {suggest(name, names[:30])}")
    return places[0]
