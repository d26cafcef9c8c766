"""Calls a user's callbacks after each evaluation, and detects what they change."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from otaflsim.core.content import Opaque, fingerprint
from otaflsim.core.errors import InputError
from otaflsim.learning.engine import Engine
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
    """Call every callback, and return whether one of them asks to stop the run.

    Only the boolean True stops it, because a logger may happen to return some other truthy object.
    """
    answers = [callback(dict(row), model) for callback in callbacks]
    plain = (a.tolist() if isinstance(a, np.generic | torch.Tensor) else a for a in answers)
    return any(answer is True for answer in plain)


@contextmanager
def refusing_changes_to_copy(copy: torch.nn.Module | None, engine: Engine) -> Iterator[None]:
    """Raise `InputError` if a callback changes its ``copy`` of the model, which is not trained.

    A callback may move the copy to another device, switch its mode, and pass data through it.
    """
    before = _parts(copy)
    yield
    after = _parts(copy)
    changed = [name for name in before if not is_same(before[name], after.get(name, before))]
    passing = engine.changing() if changed else ()
    for name in changed:
        if not any(own in (name, name.partition(".")[2]) for own in passing):
            raise InputError(
                f"callbacks: a callback changed {name} in its copy of the model, but that copy is "
                "not trained; experiment on copy.deepcopy(model), or change a setting of the "
                "module that you gave to run"
            )


def is_same(old: object, new: object) -> bool:
    """Return whether ``new`` equals ``old``, ignoring a tensor's device and precision."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return old.shape == new.shape and old.to(new).allclose(new, 0, 0, equal_nan=True)
    return type(old) is type(new) and repr(old) == repr(new)


def settings_hash(engine: Engine) -> int:
    """Return a hash of the settings of the engine's model, without its weights and buffers."""
    ones = map(torch.ones_like, (engine.weights(), engine.buffers()))
    return content(engine.module_with(*ones)) or 0


def content(module: torch.nn.Module) -> int | None:
    """Return a hash of what ``module`` reads besides its weights, or None if it has no hash."""
    try:
        return int(fingerprint(module, weights=False), 16) >> 1
    except Opaque:
        return None


def _parts(module: torch.nn.Module | None) -> dict[str, object]:
    if module is None:
        return {}
    weights = dict(module.named_parameters())
    parts = attributes(module) | weights
    parts |= {f"{name}.requires_grad": weight.requires_grad for name, weight in weights.items()}
    return {name: _snapshot(value) for name, value in parts.items()}


def _snapshot(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().clone()
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return [(key, entry) for key, entry in entries if isinstance(entry, int | float | str)]
    return value if isinstance(value, int | float | str) else None
