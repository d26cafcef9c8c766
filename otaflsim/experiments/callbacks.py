"""A user's functions, called after each evaluation."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from otaflsim.core.content import Opaque, fingerprint
from otaflsim.core.errors import InputError
from otaflsim.learning.engine.attributes import attributes

Callback = Callable[[dict[str, float], Any], object]


def as_callbacks(given: Iterable[Callback] | Callback | None) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    if not all(map(callable, callbacks)):
        raise InputError("callbacks: give a list of functions f(row, model)")
    return callbacks


def asks_to_stop(
    callbacks: Sequence[Callback], row: dict[str, float], model: torch.nn.Module | None
) -> bool:
    """Call them all. Only a true boolean stops, not a handle that a logger happens to return."""
    answers = [callback(dict(row), model) for callback in callbacks]
    plain = (a.tolist() if isinstance(a, np.generic | torch.Tensor) else a for a in answers)
    return any(answer is True for answer in plain)


@contextmanager
def keeping_settings(copy: torch.nn.Module | None, changing: Collection[str]) -> Iterator[None]:
    """Refuse a change to a setting of the callbacks' ``copy``, which the run would never see.

    The attributes that are ``changing`` in each pass are no settings.
    """
    before = _settings(copy)
    yield
    after = _settings(copy)
    for name in before.keys() & after.keys():
        is_passing = any(name == own or name.partition(".")[2] == own for own in changing)
        if before[name] != after[name] and not is_passing:
            raise InputError(
                f"callbacks: one changed {name} in its copy of the model, which does not train; "
                "change the module that you gave to run, or work on copy.deepcopy(model)"
            )


def content(module: torch.nn.Module) -> int | None:
    """Return a hash of all that ``module`` reads but its weights, or None if that is unreadable."""
    try:
        return int(fingerprint(module, weights=False), 16) >> 1
    except Opaque:
        return None


def _settings(module: torch.nn.Module | None) -> dict[str, object]:
    found = attributes(module) if module is not None else {}
    return {name: v for name, v in found.items() if isinstance(v, int | float | str) and v == v}
