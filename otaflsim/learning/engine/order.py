"""The order in which a model's layers run, which need not be the order of their declaration."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from otaflsim.core.devices import cudnn_set
from otaflsim.core.keys import Key
from otaflsim.learning.engine.looped import seeded_globally
from otaflsim.learning.engine.modules import as_real, layer_of, outputs_of, sharing_frozen


def run_order(module: nn.Module, layers: Sequence[str], x: Tensor) -> list[str]:
    """Sort ``layers`` by when they first act on the outputs for ``x``. Unused ones come first.

    The order is the reverse of that in which a backward pass reaches the weights. A container's own
    scalars and vectors, such as a temperature, count as unused, because they are not a head.
    """
    module, reached = sharing_frozen(module).eval(), dict[str, None]()

    def note(layer: str, _gradient: Tensor) -> None:
        reached.setdefault(layer)

    for name, parameter in module.named_parameters():
        layer = layer_of(name)
        children = dict(module.get_submodule(layer).named_children())
        is_container = bool(children.keys() - {"parametrizations"})
        if parameter.requires_grad and (parameter.ndim > 1 or not is_container):
            parameter.register_hook(partial(note, layer))
    # cuDNN has no backward pass for a recurrent layer in evaluation mode.
    with torch.enable_grad(), seeded_globally(Key(0), x.device), cudnn_set(enabled=False):
        outputs = as_real(outputs_of(module(x.clone())))
        if outputs.requires_grad:
            outputs.sum().backward()
    return [layer for layer in layers if layer not in reached] + list(reversed(reached))
