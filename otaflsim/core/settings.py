"""Typed, immutable config tables whose errors fit on one line."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.fields import FieldInfo

from otaflsim.core.errors import InputError

Table = dict[str, Any]


class BadKey(ValueError):
    """Raised in a validator to blame one key of a table. The table's path is put before the key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the remedy for a ``word`` that is not in ``choices``: the nearest one, or the list."""
    known = sorted(choices)
    close = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def _admits(annotation: object) -> list[object]:
    """Return the types and literal values that an annotation admits, with unions flattened."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    inner = get_args(annotation)
    return [leaf for part in inner for leaf in _admits(part)] if inner else [annotation]


class Settings(BaseModel):
    """A config table. A docstring under a field documents that key.

    Unknown keys, NaN and infinity are refused. Keys and fixed choices match in any letter case.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
        protected_namespaces=(),
    )

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, table: object) -> object:
        if not isinstance(table, Mapping):
            return table
        names = {name.lower(): name for name in cls.model_fields}
        matched: Table = {}
        for key, value in table.items():
            name = key if key in cls.model_fields else names.get(str(key).lower())
            if name is None:
                raise BadKey(str(key), cls._unknown_key(str(key), table))
            if name in matched:
                raise BadKey(name, "given twice, in different letter case; keep one")
            field = cls.model_fields[name]
            admitted = _admits(field.annotation)
            if value is False and bool not in admitted and _can_be_off(field, admitted):
                value = None
            if isinstance(value, str) and value.lower() in admitted:
                value = value.lower()
            if isinstance(value, bool) and bool not in admitted and {int, float} & set(admitted):
                raise BadKey(name, f"expected a number, got {str(value).lower()}")
            matched[name] = value
        return matched

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, object]) -> str:
        return f"unknown key; {suggest(key, cls.model_fields)}"

    @classmethod
    def parse(cls, table: "Mapping[str, Any] | Self", prefix: str = "") -> Self:
        """Validate ``table``, or raise an `InputError` that names the key, below ``prefix``."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise explain(error, prefix) from None

    def to_table(self) -> Table:
        """Return the keys in force, defaults included, as nested dicts that `parse` accepts."""
        entries = (e for e in entries_of(self) if e.value is not None or e.default is not None)
        return {entry.name: _plain(entry.value) for entry in entries}

    def table_holders(self) -> "list[Settings]":
        """List the objects whose fields are this table's keys: itself, and any part it holds."""
        return [self]


class Entry(NamedTuple):
    """One key of a table."""

    name: str
    value: Any
    field: FieldInfo
    holder: Settings

    @property
    def default(self) -> object:
        return self.field.get_default(call_default_factory=True, validated_data=vars(self.holder))


def entries_of(settings: Settings) -> list[Entry]:
    """List a table's keys. Where two of its holders have the same key, the first one's counts."""
    holders, entries = settings.table_holders(), dict[str, Entry]()
    for holder in holders:
        for name, field in type(holder).model_fields.items():
            if not any(vars(holder)[name] is other for other in holders):
                entries.setdefault(name, Entry(name, vars(holder)[name], field, holder))
    return list(entries.values())


class Parts(dict[str, Any]):
    """The value of a key that holds several tables, each under a name of the user's choice."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(sorted(self)))


def inner_tables(settings: Settings) -> Iterator[tuple[str, Settings]]:
    """Yield the key and the value of each table that is directly within ``settings``."""
    for name, value, *_ in entries_of(settings):
        if isinstance(value, Parts):
            yield from ((f"{name}.{key}", part) for key, part in value.items())
        elif isinstance(value, Settings):
            yield name, value


def refuse_shadowing(kind: type[Settings], beside: type[Settings] | None = None) -> None:
    """Raise `BadKey` if a plug-in gives a key's name to a value of another type.

    The key is one that it inherits, or one of the class ``beside``, whose table it shares.
    """
    built_in = (base for base in kind.__mro__ if base.__module__.startswith("otaflsim."))
    inherited = next(base for base in built_in if issubclass(base, Settings))
    shared = (
        {k: v for k, v in beside.model_fields.items() if k in kind.model_fields} if beside else {}
    )
    for name, field in (shared | inherited.model_fields).items() if inherited is not kind else ():
        own = kind.model_fields.get(name)
        if own is None or not _kinds(own.annotation) & _kinds(field.annotation):
            raise BadKey(
                name,
                f"{kind.__name__} uses this key's name for its own field, which has another type; "
                "rename that field",
            )


def _kinds(annotation: object) -> set[type]:
    """Return the types that an annotation admits and their bases. An int counts as a float."""
    leaves = [leaf for leaf in _admits(annotation) if leaf is not type(None)]
    types = [leaf if isinstance(leaf, type) else type(leaf) for leaf in leaves]
    return {float if base is int else base for kind in types for base in kind.__mro__} - {object}


def nothing_if_off(table: object) -> object:
    """Turn ``false`` or None into an empty table.

    It is a ``BeforeValidator`` for a table whose defaults switch everything in it off.
    """
    return {} if table is False or table is None else table


def _can_be_off(field: FieldInfo, admitted: list[object]) -> bool:
    """Return whether None means "off" for this field.

    For a plain key whose default is None, it means "not given".
    """
    is_table = any(isinstance(kind, type) and issubclass(kind, Settings) for kind in admitted)
    return type(None) in admitted and (is_table or field.default is not None)


def _plain(value: object) -> object:
    if isinstance(value, Settings):
        return value.to_table()
    if isinstance(value, Parts):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def explain(error: ValidationError, prefix: str = "") -> InputError:
    """Return the first problem that pydantic found, as an `InputError` ``key: problem``."""
    problems = error.errors()
    first = problems[0]
    cause = first.get("ctx", {}).get("error")
    # pydantic names the members of a union, such as "constrained-int", among the keys.
    parts = [part for part in map(str, first["loc"]) if _is_key(part)]
    if isinstance(cause, BadKey):
        parts.append(cause.key)
    if cause is not None:
        problem = str(cause)
    elif first["type"] == "missing":
        problem = "this key is required; give it a value"
    elif first["type"] == "tuple_type" and len(problems) == 1:
        problem = f"should be a list in square brackets, got {first['input']!r}"
    elif first["type"] == "model_type":
        problem = f"should be a table of keys, got {first['input']!r}; {{}} gives its defaults"
    else:
        place = [part for part in first["loc"] if _is_key(str(part))]
        same = [p for p in problems if [k for k in p["loc"] if _is_key(str(k))] == place]
        wanted = dict.fromkeys(p["msg"].removeprefix("Input ") for p in same)
        problem = f"{', or '.join(wanted)}, got {first['input']!r}"
    key = ".".join(filter(None, [prefix, *parts]))
    return InputError(f"{key}: {problem}" if key else problem)


def _is_key(part: str) -> bool:
    return part.isidentifier() and part not in ("int", "float", "str", "bool")
