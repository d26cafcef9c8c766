"""Chooses how a model is computed: the first of tracing, vmap and a loop that is correct."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from otaflsim.core.keys import Key
from otaflsim.learning.engine.batched import Batched
from otaflsim.learning.engine.clients import Clients
from otaflsim.learning.engine.copies import copied
from otaflsim.learning.engine.layers import layer_type
from otaflsim.learning.engine.looped import Looped, training_state
from otaflsim.learning.engine.mapped import Mapped
from otaflsim.learning.engine.modules import as_real, is_complex, moved, placed
from otaflsim.learning.engine.programs import refuse_hooks
from otaflsim.learning.engine.tracing import Unbatchable

_KEY = Key(0).child("agreement")
_CLIENTS, _SAMPLES = 2, 3
_SIZES = [_SAMPLES] * _CLIENTS
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4}
# So large a gradient reaches the bound of any backward pass that clips it.
_GRADIENT_SCALE = 2.0**30
_OUR_MODELS = "otaflsim.learning.models."


class _Differs(Exception):
    """A route's results are not the module's."""


def route_for(
    module: nn.Module, sample: Tensor | None, *, compiled: bool, trusted: bool, traces: bool
) -> Batched | Mapped | Looped:
    """Return the fastest route that gives the module's own results.

    A fast route is checked on the ``sample`` batch, unless tracing is ``trusted``.
    """
    try:
        refuse_hooks(module)
        if is_complex(module):
            raise Unbatchable("it has complex weights")
        if batched := Batched.of_sequence(module, compiled=compiled):
            return batched
        if trusted or _is_built_in(module):
            return Batched.traced(module, compiled=compiled)
        if not traces or sample is None:
            raise Unbatchable("it is being checked")
    except Unbatchable as cause:
        return Looped(module, str(cause), sample)
    if sample.is_floating_point():
        with suppress(Unbatchable):
            batched = Batched.traced(module, compiled=compiled)
            _check_traced(placed(module, "cpu", torch.float64), sample.cpu().double())
            return batched
    looped = Looped(module, "", sample)
    try:
        mapped = Mapped(module, looped)
        _check_mapped(module if sample.is_cpu else moved(copied(module), "cpu"), sample.cpu())
        return mapped
    except Unbatchable as cause:
        looped.cause = str(cause)
        return looped


def _is_built_in(module: nn.Module) -> bool:
    """Return whether the model has only known layers and otaflsim's own modules.

    The tests check those against plain torch, and checking ResNet18 here would take seconds.
    """
    others = {type(part) for part in module.modules() if not layer_type(part)} - {nn.Sequential}
    return all(kind.__module__.startswith(_OUR_MODELS) for kind in others)


def _check_traced(module: nn.Module, sample: Tensor) -> None:
    """Check the traced form on two clients, with their own weights, statistics and dropout."""
    x = _inputs(sample)
    with _checking("its traced form"):
        for training, program in Batched.traced(module, compiled=False).programs.items():
            ours, theirs = (_clients(module, training) for _ in range(2))
            wanted = _results(Looped(module)(theirs, x, _SIZES), theirs)
            _require_close(_results(program(x, ours), ours), wanted)


def _check_mapped(module: nn.Module, sample: Tensor) -> None:
    """Check vmap as `_check_traced` does, but in the run's precision, which a model may rely on."""
    x, looped = _inputs(sample), Looped(module)
    mapped = Mapped(module, looped)
    with _checking("under vmap it"):
        for training in (True, False):
            ours, theirs = (_clients(module, training) for _ in range(2))
            with torch.set_grad_enabled(training):
                # A model may still train under vmap if only its tests must run client by client.
                if training and (obstacle := mapped.trial(ours, x[:_SAMPLES]).obstacle):
                    raise Unbatchable(obstacle)
                with _MasksByIndex() if training else nullcontext():
                    outputs = looped(theirs, x, _SIZES)
                _require_close(_results(mapped(ours, x, _SIZES), ours), _results(outputs, theirs))


class _MasksByIndex(TorchFunctionMode):
    """Makes dropout draw its mask in index order.

    It otherwise draws in memory order, which differs between the routes.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.dropout:
            args = args[0].contiguous(), *args[1:]
        return func(*args, **kwargs or {})


@contextmanager
def _checking(subject: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            yield
    except Unbatchable:
        raise
    except _Differs:
        raise Unbatchable(f"{subject} gives other results") from None
    except Exception as error:  # a user's model can raise anything
        raise Unbatchable(f"{subject} fails") from error


def _inputs(sample: Tensor) -> Tensor:
    """Return the clients' batches. Tokens cannot be varied, so they are repeated."""
    if sample.is_floating_point():
        return _varied(sample[:1], sum(_SIZES), "x").flatten(0, 1)
    return sample[torch.arange(sum(_SIZES)) % len(sample)]


def _clients(module: nn.Module, training: bool) -> Clients:
    trained = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    weights = {name: _varied(p, _CLIENTS, name).requires_grad_() for name, p in trained.items()}
    buffers = {name: _varied(b, _CLIENTS, name).abs() for name, b in training_state(module).items()}
    return Clients(weights, buffers, [_KEY.child(n) for n in range(_CLIENTS)], training)


def _varied(values: Tensor, count: int, name: str) -> Tensor:
    """Return ``count`` versions of ``values``, each with noise of a third of their rms."""
    noise = _KEY.child(name).numpy().standard_normal((count, *values.shape))
    rms = (float(values.double().square().mean()) or 1) ** 0.5
    return values + torch.from_numpy(noise * rms / 3).to(values.dtype)


def _results(outputs: Tensor, clients: Clients) -> Tensor:
    """Return the outputs' shape and values, a gradient and the statistics as one vector."""
    outputs = as_real(outputs)
    direction = torch.from_numpy(_KEY.numpy().standard_normal(tuple(outputs.shape)))
    leaves = list(clients.weights.values())
    total = (outputs * direction).sum() * _GRADIENT_SCALE
    scaled = torch.autograd.grad(total, leaves, materialize_grads=True) if total.grad_fn else ()
    gradients = (gradient / _GRADIENT_SCALE for gradient in scaled)
    parts = outputs.new_tensor(outputs.shape), outputs, *gradients, *clients.buffers.values()
    return torch.cat([part.detach().flatten() for part in parts])


def _require_close(found: Tensor, wanted: Tensor) -> None:
    bound = _TOLERANCES[wanted.dtype] * wanted.norm()
    if found.shape != wanted.shape or not (found - wanted).norm() <= bound:
        raise _Differs
