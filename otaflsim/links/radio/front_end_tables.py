"""The ``transmitter`` and ``receiver`` tables: front ends, each under a key of its own."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, ValidationError

from otaflsim.core.errors import InputError
from otaflsim.core.settings import BadKey, Parts, explain
from otaflsim.frontends import FRONT_ENDS, FrontEnd
from otaflsim.frontends.base import Side


def _front_ends(table: object, side: Side) -> Parts | None:
    if table is None or table is False:
        return None
    if isinstance(table, str):
        table = {table: {}}
    if not isinstance(table, Mapping):
        example = "rapp = { backoff_db = 6 }" if side == "transmitter" else "adc = { bits = 4 }"
        raise InputError(f"should be a table of front ends, as in {{ {example} }}, got {table!r}")
    parts = Parts()
    for name in sorted(table, key=lambda name: str(name).lower()):
        if (key := str(name).lower()) in parts:
            raise BadKey(key, "given twice, in different letter case; keep one")
        if "." in key or ":" in key or key == "name":
            example = '{ mine = { name = "mine.py:Class" } }'
            raise InputError(f"{name} cannot be a key; give it as a name, as in {example}")
        if table[name] is not None and table[name] is not False:
            parts[key] = _front_end(key, table[name], side)
    return parts or None


def _front_end(key: str, entry: object, side: Side) -> FrontEnd:
    entry = {} if entry is True else entry
    if isinstance(entry, Mapping) and "name" not in map(str.lower, map(str, entry)):
        entry = {"name": key, **entry}
    try:
        part = FRONT_ENDS.build(entry)
    except ValidationError as error:
        place, _, problem = str(explain(error, key)).partition(": ")
        raise BadKey(place, problem) from None
    except (BadKey, InputError) as error:
        raise BadKey(key, str(error)) from None
    if side not in part.sides:
        other = "receiver" if side == "transmitter" else "transmitter"
        remedy = f"move it to link.{other}" if other in part.sides else f"add {side!r} to its sides"
        raise BadKey(key, f"this front end is no part of a {side}; {remedy}")
    try:
        inspect.signature(part.__call__).bind(*range(3))
    except TypeError:
        raise BadKey(key, "define it as __call__(self, samples, burst, keys)") from None
    return part


Transmitter = Annotated[Parts | None, BeforeValidator(partial(_front_ends, side="transmitter"))]
Receiver = Annotated[Parts | None, BeforeValidator(partial(_front_ends, side="receiver"))]
