"""Copies of a module that behave as it does, which ``copy.deepcopy`` alone does not give."""

import copy
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from otaflsim.core.errors import InputError

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_DETACHED = "_detached_by_copying"


def copied(module: nn.Module, replacements: Mapping[int, object] | None = None) -> nn.Module:
    """Copy ``module`` with its gradient hooks, and point its closures at the copy.

    ``replacements`` maps the ids of some of its tensors to what takes their place.
    """
    replacements = replacements or {}
    memo: dict[int, Any] = dict(replacements)
    with _Detaching():
        try:
            twin = copy.deepcopy(module, memo)
        except Exception as error:  # a user's object can raise anything
            raise InputError(
                f"model: {_uncopyable(module)} cannot be copied for the clients ({error}); keep it "
                "outside the module"
            ) from error
    for layer in twin.modules():
        for table in (vars(layer), *(vars(layer)[kind] for kind in _HOOKS)):
            table.update({k: _rebound(f, memo) for k, f in table.items() if _is_function(f)})
    for parameter in module.parameters():
        is_hooked = parameter.requires_grad and any(gradient_hooks(parameter))
        if is_hooked and id(parameter) not in replacements:
            own = memo[id(parameter)]
            registers = own.register_hook, own.register_post_accumulate_grad_hook
            for register, hooks in zip(registers, gradient_hooks(parameter), strict=True):
                for hook in hooks:
                    register((_rebound if _is_function(hook) else copy.deepcopy)(hook, memo))
    return twin


def gradient_hooks(parameter: Tensor) -> tuple[list[Any], list[Any]]:
    """Return the hooks that see its gradient, and those that see it once ``.grad`` is set."""
    before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def has_gradient_hooks(module: nn.Module) -> bool:
    return any(any(gradient_hooks(p)) for p in module.parameters() if p.requires_grad)


def was_detached(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is a detached copy of a tensor that was computed from weights."""
    return hasattr(tensor, _DETACHED)


class _Detaching(TorchFunctionMode):
    """Copies a computed tensor, such as a pruned layer's ``weight``, which torch refuses to do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__ or args[0].is_leaf:
            return func(*args, **kwargs or {})
        twin = args[0].detach().clone()
        setattr(twin, _DETACHED, True)
        return twin


def _is_function(value: object) -> bool:
    return isinstance(value, FunctionType)


def _rebound(function: Any, memo: dict[int, Any]) -> Any:
    """Return ``function`` with copies in place of the model's parts that it encloses."""
    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    held = [None if cell == CellType() else cell.cell_contents for cell in cells]
    if not any(id(value) in memo for value in (*held, *defaults)):
        return function
    pairs = zip(cells, held, strict=True)
    twin = FunctionType(
        function.__code__,
        function.__globals__,
        argdefs=tuple(memo.get(id(value), value) for value in defaults),
        closure=tuple(CellType(memo[id(v)]) if id(v) in memo else cell for cell, v in pairs),
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _uncopyable(module: nn.Module) -> str:
    parts = [*module.modules(), *module.parameters(), *module.buffers()]
    for path, layer in module.named_modules():
        for leaf, value in vars(layer).items():
            try:
                copy.deepcopy(value, {id(part): part for part in parts})
            except Exception:
                return "its attribute " + f"{path}.{leaf}".lstrip(".")
    return "a part of it"
