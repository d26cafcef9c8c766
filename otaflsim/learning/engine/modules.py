"""Handles the variety of users' modules: frozen or complex weights, and wrapped outputs."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from otaflsim.core.errors import InputError
from otaflsim.core.transfer import in_precision
from otaflsim.learning.engine.copies import copied

# What a forward pass may ask of a tensor without reading its values.
_FORM = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_cuda", "requires_grad"}


class Reading(TorchFunctionMode):
    """While it is active, ``note`` is called with each tensor whose values are used."""

    def __init__(self, note: Callable[[Tensor], object]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) not in _FORM:
            fx.node.map_aggregate((args, kwargs), self._visit)
        return func(*args, **kwargs or {})

    def _visit(self, operand: Any) -> None:
        if isinstance(operand, Tensor):
            self._note(operand)


def function_name(func: Any) -> str:
    """Return the name of a function that a `TorchFunctionMode` sees, or that of a property."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def layer_of(name: str) -> str:
    """Return the layer that owns a weight. A parametrisation is part of the layer it wraps."""
    return f".{name}".rpartition(".")[0].partition(".parametrizations.")[0].removeprefix(".")


def outputs_of(result: object) -> Tensor:
    """Return the tensor that a module returned, or the ``logits`` if it returned several."""
    if isinstance(result, Tensor):
        return result
    logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", 0)
    if not isinstance(logits, Tensor):
        raise InputError(
            f"model: returns a {type(result).__name__}; let forward return one tensor, the logits "
            "or predictions, or an object that has them as .logits"
        )
    return logits


def by_sample(outputs: Tensor, count: int) -> Tensor:
    """Restore the sample axis of ``outputs`` if ``squeeze()`` removed it from a single sample."""
    return outputs[None] if count == 1 and outputs.shape[:1] != (1,) else outputs


def sharing_frozen(module: nn.Module) -> nn.Module:
    """Return a copy that shares the frozen parameters, which may be most of a pretrained model."""
    return copied(module, {id(p): p for p in module.parameters() if not p.requires_grad})


def is_complex(module: nn.Module) -> bool:
    return any(tensor.is_complex() for tensor in _tensors(module))


def placed(module: nn.Module, device: torch.device | str, dtype: torch.dtype) -> nn.Module:
    """Return a copy of ``module`` on ``device``, in the precision of the real ``dtype``."""
    module = copied(module)
    if not is_complex(module):
        return moved(module, device).to(dtype)
    # Module.to would drop the imaginary parts.
    for tensor in _tensors(module):
        tensor.data = in_precision(tensor.data, dtype)
    return moved(module, device)


def moved(module: nn.Module, device: torch.device | str) -> nn.Module:
    """Move ``module`` to ``device``, with the tensors in its plain attributes."""
    for table in map(vars, module.modules()):
        table.update({k: v.to(device) for k, v in table.items() if isinstance(v, Tensor)})
    return module.to(device)


def refresh_derived_weights(module: nn.Module) -> None:
    """Recompute each ``weight`` that pruning or a norm sets only at the start of a pass."""
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))
            elif isinstance(hook, BasePruningMethod | WeightNorm):
                hook(layer, ())


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as real pairs [..., 2], and return any other tensor unchanged.

    The gradient of the pairs is torch's complex gradient.
    """
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def from_real(values: Tensor, like: Tensor) -> Tensor:
    """Reverse `as_real`, and round the values if ``like`` holds integers."""
    if like.is_complex():
        return torch.complex(*values.unbind(-1))
    return values if like.is_floating_point() else values.round()


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())
