"""A module that computes with a client's tensors in place of its own."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from otaflsim.learning.engine.modules import outputs_of, sharing_frozen
from otaflsim.learning.engine.tracing import Unbatchable


class Borrowing:
    """Acts as `torch.func.functional_call` on a copy, but looks up each tensor's places once."""

    def __init__(self, module: nn.Module) -> None:
        self.module = sharing_frozen(module)
        named = *self.module.named_parameters(), *self.module.named_buffers()
        names, layers = {id(tensor): name for name, tensor in named}, list(self.module.modules())
        tables: list[dict[str, Any]] = [t for m in layers for t in (m._parameters, m._buffers)]
        self._places = [
            (table, leaf, names[id(own)], own)
            for table in tables
            for leaf, own in table.items()
            if own is not None
        ]
        # With a momentum, BatchNorm counts its batches and never reads the count.
        norms = (layer for layer in layers if isinstance(layer, _BatchNorm))
        counts = (norm.num_batches_tracked for norm in norms if norm.momentum is not None)
        self._counts = {names[id(count)]: count for count in counts if count is not None}

    def __call__(self, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
        """Return the outputs for ``x``, with ``tensors`` as the weights and buffers so named."""
        tensors = tensors | {name: count.clone() for name, count in self._counts.items()}
        places = [place for place in self._places if place[2] in tensors]
        try:
            for table, leaf, name, _ in places:
                table[leaf] = tensors[name]
            y = outputs_of(self.module(x))
            if any(table[leaf] is not tensors[name] for table, leaf, name, _ in places):
                raise Unbatchable("it replaces its own weights or statistics as it runs")
            return y
        finally:
            for table, leaf, _, own in places:
                table[leaf] = own
