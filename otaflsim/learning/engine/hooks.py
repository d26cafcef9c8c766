"""Hooks on the gradients of a model's weights, applied to each client's gradient."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.learning.engine.copies import gradient_hooks
from otaflsim.learning.engine.looped import seeded_globally
from otaflsim.learning.engine.modules import as_real, from_real, sharing_frozen


class GradientHooks:
    """Calls gradient hooks as torch does: once per backward pass, on a weight's total gradient."""

    def __init__(self, module: nn.Module) -> None:
        """Take the hooks from a private copy of ``module``, which gets each client's weights."""
        self._parameters = dict(sharing_frozen(module).named_parameters())

    def __call__(
        self, gradients: Mapping[str, Tensor], weights: Mapping[str, Tensor], keys: Sequence[Key]
    ) -> dict[str, Tensor]:
        """Return what the hooks make of ``gradients`` at ``weights``, each [n, *shape] by name."""
        hooked = [name for name in gradients if any(gradient_hooks(self._parameters[name]))]
        rows: dict[str, list[Tensor]] = {name: [] for name in hooked}
        for row, key in enumerate(keys):
            for name, values in weights.items():
                parameter = self._parameters[name]
                parameter.data = from_real(values[row].detach(), parameter).clone()
            for name in hooked:
                with seeded_globally(key.child("hook", name), weights[name].device):
                    rows[name].append(self._hooked(name, gradients[name][row]))
        return {**gradients, **{name: torch.stack(own) for name, own in rows.items()}}

    def _hooked(self, name: str, values: Tensor) -> Tensor:
        parameter = self._parameters[name]
        before, after = gradient_hooks(parameter)
        gradient, version = from_real(values, parameter).clone(), parameter._version
        for hook in before:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        parameter.grad = gradient
        for hook in after:
            hook(parameter)
        result, parameter.grad = parameter.grad, None
        if result is None or parameter._version != version:
            raise InputError(
                f"model: a hook on {name} takes a step or clears the gradient, which is the "
                "algorithm's work; remove the hook"
            )
        return as_real(result)
