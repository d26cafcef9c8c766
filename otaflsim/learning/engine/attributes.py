"""Finds the state that a module's forward pass keeps in its buffers and plain attributes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from otaflsim.core.content import Opaque, fingerprint
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.learning.engine.modules import Reading, from_real, outputs_of, sharing_frozen

_KEY = Key(0).child("attributes")
_SAMPLES = 3
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_NUMBERS = bool, int, float
_ABSENT = object()


@dataclass(frozen=True)
class Kept:
    """The buffers and attributes that a forward pass changes, by name."""

    state: dict[str, Tensor] = field(default_factory=dict)
    """The initial values of those that carry over from one pass to the next. Each client has its
    own copy."""
    scratch: Collection[str] = ()
    """The names of those that a pass can recompute, such as a cache or a pruned layer's ``weight``.
    """


def attributes(module: nn.Module) -> dict[str, Any]:
    """Return the buffers and plain attributes of all layers, by dotted name."""
    return {
        f"{path}.{leaf}" if path else leaf: value
        for path, layer in _layers(module)
        for leaf, value in (vars(layer) | layer._buffers).items()
        if leaf not in _TORCH_ATTRIBUTES
        if not (leaf == "num_batches_tracked" and isinstance(layer, _NormBase))
    }


def assign(module: nn.Module, name: str, values: Tensor, like: Tensor) -> None:
    """Set a plain attribute to the real ``values``, as a number if it was one."""
    layer, leaf = owner(module, name)
    tensor = from_real(values, like).to(like.dtype, copy=True)
    setattr(layer, leaf, tensor if isinstance(getattr(layer, leaf), Tensor) else tensor.item())


def owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the layer that holds ``name``, and the name within it."""
    path, _, leaf = name.rpartition(".")
    return module.get_submodule(path), leaf


def have_same_form(old: object, new: object) -> bool:
    """Return whether both values are numbers, or both are tensors of the same shape."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.shape == new.shape
    return isinstance(old, _NUMBERS) and isinstance(new, _NUMBERS)


def find_kept(module: nn.Module, sample: Tensor, known: Mapping[str, Tensor]) -> Kept:
    """Find what the module keeps between passes, by letting a copy train and predict twice.

    ``known`` is the state that the buffers' names already declare. Only the shape and type of
    ``sample`` are read, so a run and its loaded model find the same state.
    """
    probe, watch = sharing_frozen(module), _AttributeRecorder()
    with torch.no_grad():  # an average of the weights would not move at their first values
        for parameter in filter(lambda p: p.requires_grad, probe.parameters()):
            parameter.mul_(0.9).add_(0.01)
    with suppress(Exception):  # the checks of the model say why it fails
        for cycle, training, x in _passes(sample):
            watch.run(probe.train(training), x, cycle)
    first, last = attributes(module), attributes(probe)
    fits = {name for name in watch.changed if have_same_form(first.get(name), last.get(name))}
    for name in sorted(watch.in_place - fits):
        raise InputError(
            f"model: its forward pass resizes {name}; pass one batch through the model before the "
            "run, so that each client can hold a tensor of a fixed shape"
        )
    # A flag that says "the cache is built" must be forgotten whenever the cache is.
    once = watch.changed - watch.changed_again - watch.in_place
    forgotten = once if once - fits else set()
    buffers, state, seen = dict(module.named_buffers()), {}, set(map(id, known.values()))
    real = next(module.parameters(), sample).real
    for name, value in first.items():
        if name not in fits - forgotten or id(value) in seen:
            continue
        is_number = not isinstance(value, Tensor)
        if name in watch.read or name in buffers or (is_number and _reads(module, name, sample)):
            state[name] = _as_state(value, torch.as_tensor(last[name]), real)
            seen |= {id(value)} if isinstance(value, Tensor) else set()
    return Kept(state, watch.rebound - state.keys())


def differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return the names of the attributes whose contents differ."""
    names = []
    for name, new in after.items():
        with suppress(Opaque):
            old = fingerprint(before.get(name), weights=False)
            if not callable(new) and old != fingerprint(new, weights=False):
                names.append(name)
    return names


@contextmanager
def restored(module: nn.Module, left: dict[str, Any]) -> Iterator[None]:
    """Undo the assignments that a pass makes to attributes, so that the next client sees none.

    The assigned values are stored in ``left``. There the increments of a counter add up, as if it
    had been kept.
    """
    before = attributes(module)
    tables = [(t, dict(t)) for _, layer in _layers(module) for t in (vars(layer), layer._buffers)]
    try:
        yield
        changed = {k: v for k, v in attributes(module).items() if v is not before.get(k, _ABSENT)}
        # A number that changes along with a cache may be its size, and must stay true.
        are_counts = all(isinstance(new, _NUMBERS) for new in changed.values())
        for name, new in changed.items():
            old, total = before.get(name), left.get(name)
            if are_counts and {type(old), type(new), type(total)} <= {int, float}:
                new += total - old  # type: ignore[operator]
            left[name] = new.detach() if isinstance(new, Tensor) else new
    finally:
        for table, saved in tables:
            table.clear()
            table.update(saved)


def _passes(sample: Tensor) -> Iterator[tuple[int, bool, Tensor]]:
    for cycle in range(2):
        draws = _KEY.child(cycle).numpy().uniform(0, 2, (_SAMPLES, *sample.shape[1:]))
        for training in (True, False):
            yield cycle, training, torch.from_numpy(draws).to(sample)


def _reads(module: nn.Module, name: str, sample: Tensor) -> bool:
    """Return whether a pass uses the number in the attribute ``name``, other than to add to it."""
    probe = sharing_frozen(module)
    setattr(*owner(probe, name), _Unreadable())
    with suppress(Exception):
        for _, training, x in _passes(sample):
            outputs_of(probe.train(training)(x))
        return False
    return True


class _Unreadable:
    """A number that can only be added to."""

    def __add__(self, _: object) -> "_Unreadable":
        return self

    def __eq__(self, _: object = None) -> bool:
        raise TypeError

    __bool__ = __eq__


class _AttributeRecorder:
    """Records the attributes that passes have reassigned, changed in value, and read first."""

    def __init__(self) -> None:
        self.rebound: set[str] = set()
        self.changed: set[str] = set()
        self.changed_again: set[str] = set()
        self.in_place: set[str] = set()
        self.read: set[str] = set()

    def run(self, module: nn.Module, x: Tensor, cycle: int) -> None:
        before, read = attributes(module), set[int]()
        values = {k: v.detach().clone() for k, v in before.items() if isinstance(v, Tensor)}
        versions = {name: before[name]._version for name in values}
        with torch.set_grad_enabled(module.training), Reading(lambda t: read.add(id(t))):
            module(x)
        self.read |= {name for name in values if id(before[name]) in read}
        for name, new in attributes(module).items():
            old = before.get(name, _ABSENT)
            if new is not old:
                self.rebound.add(name)
            is_written = name in versions and new is old and new._version != versions[name]
            if is_written or _differ(values.get(name, old), new):
                self.changed.add(name)
                if new is old:
                    self.in_place.add(name)
                if cycle:
                    self.changed_again.add(name)


def _layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the named layers, except TorchScript's, whose attributes are out of reach."""
    return [(p, m) for p, m in module.named_modules() if not isinstance(m, torch.jit.ScriptModule)]


def _differ(old: Any, new: Any) -> bool:
    if not have_same_form(old, new):
        return new is not old
    if isinstance(old, Tensor):
        old, new = old.to_dense(), new.to_dense().to(old.device)
        return bool(((old != new) & ~(old.isnan() & new.isnan())).any())
    return bool(old != new)


def _as_state(first: Any, last: Tensor, real: Tensor) -> Tensor:
    """Return ``first`` on the device of ``real``, and in its precision unless it is an integer."""
    dtype = real.dtype if last.is_floating_point() else last.dtype
    return torch.as_tensor(first, dtype=dtype, device=real.device).detach()
