"""Checks the engine against plain torch on a user's model, which no test here has seen."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.transfer import in_precision
from otaflsim.learning.engine.attributes import attributes, differing
from otaflsim.learning.engine.copies import gradient_hooks
from otaflsim.learning.engine.engine import Engine
from otaflsim.learning.engine.looped import keeps_state, seed_globally, seeded_globally
from otaflsim.learning.engine.modules import as_real, from_real, outputs_of, placed

Passes = list[tuple[Tensor, Tensor]]
"""The weights [d] and the inputs of each of a client's training passes."""

_KEY = Key(0).child("audit")
# A difference is an error if it exceeds the first fraction of a tensor's own norm plus the second
# fraction of the norm of all tensors.
_OWN, _ALL = 1e-3, 1e-5
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_TEST = "its outputs in a test"
_REMEDY = (
    "switch activation checkpointing off, and let forward reach each parameter through its "
    "module, never through a list or a closure"
)


def audit(module: nn.Module, x: Tensor, *, second_derivatives: bool) -> None:
    """Refuse a ``module`` on the CPU whose gradient or outputs for ``x`` the engine gets wrong.

    A client takes two passes, both at perturbed weights, because at the initial weights a stale
    copy of them would look right.
    """
    engine = Engine(module, compiled=False, sample=x, traces=False)
    if engine.concurrent:  # the batched layers round otherwise, and draw other dropout masks
        module, x = placed(module, "cpu", torch.float64), in_precision(x, torch.float64)
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        engine = Engine(module, compiled=False)
    passes = [
        (_perturbed_weights(engine, 0), x.flip(0)[: max(2, len(x) - 1)]),
        (_perturbed_weights(engine, 1), x),
    ]
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        for count in (1, 2):  # the second client also finds whatever the first left behind
            _compare(engine, passes[-count:])
        if second_derivatives and not engine.concurrent:
            with _refusing("has no second derivative", "use fomaml, or replace that operation"):
                _differentiate_twice(engine, *passes[-1])


def _compare(engine: Engine, passes: Passes) -> None:
    fresh, used, again = (engine.module_with(engine.weights(), engine.buffers()) for _ in range(3))
    with _refusing("fails in training mode", "correct its forward pass or its hooks"):
        plain = _by_torch(engine, used, passes)
    with _refusing("cannot be run on each client's own weights", _REMEDY):
        wrong = _first_difference(_by_engine(engine, passes), plain)
    if not wrong:
        return
    for name in (n for n, value in attributes(used).items() if isinstance(value, _GENERATORS)):
        raise InputError(
            f"model: {name} is a generator of its own, which neither the seed nor a checkpoint "
            "fixes; remove it, and draw from torch's or numpy's global generator"
        )
    if _first_difference(_by_torch(engine, again, passes), plain):
        raise InputError(
            "model: gives other results each time for the same weights, inputs and seed, so it "
            "keeps state outside the module or has a generator of its own; keep state in buffers, "
            "and draw from torch's global generator"
        )
    changed = differing(attributes(fresh), attributes(used))
    lost = [name for name in changed if name not in engine.buffer_layout]
    if lost and (len(passes) > 1 or wrong == _TEST):
        raise keeps_state(lost)
    raise InputError(f"model: {wrong} would differ from plain torch's; {_REMEDY}")


def _perturbed_weights(engine: Engine, number: int) -> Tensor:
    """Return the weights [d], with noise of a tenth of its rms added to each tensor."""
    weights = engine.weights()
    noise = torch.from_numpy(_KEY.child(number).numpy().standard_normal(engine.size, np.float32))
    for place in engine.layout.values():
        weights[place] += 0.1 * (float(weights[place].square().mean().sqrt()) or 0.1) * noise[place]
    return weights


def _by_torch(engine: Engine, module: nn.Module, passes: Passes) -> dict[str, Tensor]:
    own = {name: module.get_parameter(name) for name in engine.layout}
    for name, parameter in own.items():
        _pair_draws(parameter, _KEY.child("hook", name))

    def forward(x: Tensor, training: bool) -> Tensor:
        with seeded_globally(_KEY, x.device), sdpa_kernel(SDPBackend.MATH):
            return outputs_of(module.train(training)(x.clone()))

    for weights, x in passes:
        for name, place in engine.layout.items():
            values = weights[place].view(as_real(own[name]).shape)
            own[name].detach().copy_(from_real(values, own[name]))
        module.zero_grad()
        total = _projected(forward(x, True))
        with seeded_globally(_KEY, x.device):
            total.backward()
    found = (torch.zeros_like(p) if p.grad is None else p.grad for p in own.values())
    with torch.no_grad():
        return _results(engine, [as_real(g).flatten() for g in found], forward(x, False))


def _pair_draws(parameter: Tensor, key: Key) -> None:
    """Seed the hooks on a parameter's gradient, so that they draw the same as in the engine."""
    before, after = gradient_hooks(parameter)
    if parameter._backward_hooks:
        parameter._backward_hooks.clear()
    if before or after:
        for hook in (lambda gradient: seed_globally(key, gradient.device), *before):
            parameter.register_hook(hook)


def _by_engine(engine: Engine, passes: Passes) -> dict[str, Tensor]:
    buffers = engine.buffers()[None]
    for weights, x in passes:
        row = weights[None].clone().requires_grad_()
        forward = partial(engine.forward, row, x, [len(x)], buffers=buffers, keys=[_KEY])
        total = _projected(forward(training=True))
        with seeded_globally(_KEY, x.device):
            (flat,) = torch.autograd.grad(total, row, materialize_grads=True)
    with torch.no_grad():
        outputs = forward(training=False)
    return _results(engine, [flat[0, place] for place in engine.layout.values()], outputs)


def _results(engine: Engine, gradients: list[Tensor], outputs: Tensor) -> dict[str, Tensor]:
    names = (f"the gradient of {name}" for name in engine.layout)
    return dict(zip(names, gradients, strict=True)) | {_TEST: as_real(outputs)}


def _differentiate_twice(engine: Engine, weights: Tensor, x: Tensor) -> None:
    row, buffers = weights[None].clone().requires_grad_(), engine.buffers()[None]
    outputs = engine.forward(row, x, [len(x)], buffers=buffers, training=True, keys=[_KEY])
    (gradient,) = torch.autograd.grad(_projected(outputs).square(), row, create_graph=True)
    # autograd.grad would pass over a function marked once_differentiable without a word.
    gradient.sum().backward()


def _projected(outputs: Tensor) -> Tensor:
    """Return a scalar that depends on every output."""
    outputs = as_real(outputs)
    direction = _KEY.child("direction").numpy().standard_normal(tuple(outputs.shape))
    return (outputs * torch.from_numpy(direction).to(outputs)).sum()


def _first_difference(found: dict[str, Tensor], plain: dict[str, Tensor]) -> str:
    floor = _ALL * sum(float(values.double().square().sum()) for values in plain.values()) ** 0.5
    errors = ((name, (found[name] - own).norm(), own.norm()) for name, own in plain.items())
    return next((name for name, error, size in errors if error > _OWN * size + floor), "")


@contextmanager
def _refusing(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a user's model can raise anything
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"model: {problem} ({cause}); {remedy}") from error
