"""Which route computes a model: the batched one, where it gives the module's own results."""

import warnings

import torch
from torch import Tensor, nn

from otaflsim.core.keys import Key
from otaflsim.learning.engine.batched import Batched
from otaflsim.learning.engine.clients import Clients
from otaflsim.learning.engine.layers import layer_type
from otaflsim.learning.engine.looped import Looped, training_state
from otaflsim.learning.engine.modules import is_complex, placed
from otaflsim.learning.engine.programs import refuse_hooks
from otaflsim.learning.engine.tracing import Unbatchable

_KEY = Key(0).child("agreement")
_CLIENTS, _SAMPLES = 2, 3
_TOLERANCE = 1e-8
# So large a gradient reaches the bound of any backward pass that clips it.
_GRADIENT_SCALE = 2.0**30
_OUR_MODELS = "otaflsim.learning.models."


def route_for(
    module: nn.Module, sample: Tensor | None, *, compiled: bool, trusted: bool, traces: bool
) -> Batched | Looped:
    """A model is traced if it is ``trusted``, or if there is a ``sample`` batch to check it on."""
    try:
        refuse_hooks(module)
        if is_complex(module):
            raise Unbatchable("it has complex weights")
        if batched := Batched.of_sequence(module, compiled=compiled):
            return batched
        if trusted or _is_built_in(module):
            return Batched.traced(module, compiled=compiled)
        if not traces:
            raise Unbatchable("it is being checked")
        if sample is None or not sample.is_floating_point():
            raise Unbatchable("its inputs are not real numbers")
        batched = Batched.traced(module, compiled=compiled)
        _require_agreement(placed(module, "cpu", torch.float64), sample.cpu().double())
        return batched
    except Unbatchable as cause:
        return Looped(module, str(cause), sample)


def _is_built_in(module: nn.Module) -> bool:
    """The tests hold these to their modules, and ResNet18's check would take seconds."""
    others = {type(part) for part in module.modules() if not layer_type(part)} - {nn.Sequential}
    return all(kind.__module__.startswith(_OUR_MODELS) for kind in others)


def _require_agreement(module: nn.Module, sample: Tensor) -> None:
    """Two clients pass together, each with its own weights, statistics, samples and dropout."""
    x = _varied(sample[:1], _CLIENTS * _SAMPLES, "x").flatten(0, 1)
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            batched = Batched.traced(module, compiled=False)
            for training, program in batched.programs.items():
                ours, theirs = (_clients(module, training) for _ in range(2))
                found = _results(program(x, ours), ours)
                wanted = _results(Looped(module)(theirs, x, [_SAMPLES] * _CLIENTS), theirs)
                if found.shape != wanted.shape or not _is_close(found, wanted):
                    raise Unbatchable("its traced form gives other results")
    except Unbatchable:
        raise
    except Exception as error:  # a user's model can raise anything
        raise Unbatchable("its traced form fails") from error


def _clients(module: nn.Module, training: bool) -> Clients:
    trained = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    weights = {name: _varied(p, _CLIENTS, name).requires_grad_() for name, p in trained.items()}
    buffers = {name: _varied(b, _CLIENTS, name).abs() for name, b in training_state(module).items()}
    return Clients(weights, buffers, [_KEY.child(n) for n in range(_CLIENTS)], training)


def _varied(values: Tensor, count: int, name: str) -> Tensor:
    """``count`` versions of ``values``, each moved by a third of their rms."""
    noise = _KEY.child(name).numpy().standard_normal((count, *values.shape))
    return (
        values + torch.from_numpy(noise) * (float(values.double().square().mean()) or 1) ** 0.5 / 3
    )


def _results(outputs: Tensor, clients: Clients) -> Tensor:
    """The outputs' shape and values, a gradient and the statistics, as one vector."""
    direction = torch.from_numpy(_KEY.numpy().standard_normal(tuple(outputs.shape)))
    leaves = list(clients.weights.values())
    total = (outputs * direction).sum() * _GRADIENT_SCALE
    scaled = torch.autograd.grad(total, leaves, materialize_grads=True)
    gradients = (gradient / _GRADIENT_SCALE for gradient in scaled)
    parts = outputs.new_tensor(outputs.shape), outputs, *gradients, *clients.buffers.values()
    return torch.cat([part.detach().flatten() for part in parts])


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
