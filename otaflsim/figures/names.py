"""Resolves a name that a user gives to a key, or to a value of a key."""

from collections.abc import Iterable, Mapping, Sequence

from otaflsim.core.errors import InputError
from otaflsim.figures.cells import setting
from otaflsim.figures.display import Name
from otaflsim.figures.labels import proper_name


def find_key(name: str, keys: Iterable[str]) -> str | None:
    """Return the key that ``name`` gives in full or by its ending, such as ``mu_h``, or None."""
    known = dict.fromkeys(keys)
    exact = [key for key in known if key.lower() == name.lower()]
    found = exact or [key for key in known if key.lower().endswith(f".{name.lower()}")]
    if len(found) > 1:
        raise InputError(f"{name} could be {' or '.join(found)}; give the key in full")
    return found[0] if found else None


def matches(
    name: str, values: Mapping[str, Sequence[str]], renamed: Mapping[Name, str] | None = None
) -> list[Name]:
    """Return the (key, value) pairs that ``VALUE`` or ``KEY=VALUE`` may mean among ``values``.

    A value also matches the name that a figure shows for it. Only the closest spellings are
    returned.
    """
    prefix, equals, rest = (part.strip() for part in name.partition("="))
    every = [(key, value) for key in values for value in values[key]]
    asked = [(name.strip(), [pair for pair in every if pair[1]])]
    if equals and (key := find_key(prefix, values)):
        asked.append((rest, [pair for pair in every if pair[0] == key]))

    def spellings(pair: Name) -> set[str]:
        shown = (renamed or {}).get(pair, pair[1])
        return {text.lower() for text in (setting(pair[1]), proper_name(*pair), shown)}

    for text, pairs in asked:
        exact = [pair for pair in pairs if pair[1] == text]
        if found := exact or [pair for pair in pairs if setting(text).lower() in spellings(pair)]:
            # A case's label takes precedence over the keys that the case sets.
            return [pair for pair in found if pair[0] == "label"] or found
    return []


def find_value(
    name: str,
    values: Mapping[str, Sequence[str]],
    option: str,
    renamed: Mapping[Name, str] | None = None,
) -> Name:
    """Return the single result of `matches`, or raise an `InputError` that names ``option``."""
    found = matches(name, values, renamed)
    if len(found) > 1:
        choices = " or ".join(f"{key}={value}" for key, value in found)
        raise InputError(f"{option} {name}: could be {choices}; write one of those")
    if not found:
        known = [f"{key}={value}" for key in values for value in values[key] if value]
        remedy = (
            f"choose from {', '.join(known[:20])}"
            if known
            else "there is only one series, so omit it"
        )
        raise InputError(f"{option} {name}: no series has that name; {remedy}")
    return found[0]
