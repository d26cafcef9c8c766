"""A convolution whose groups are clients. torch's own second derivative loops over the groups."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from otaflsim.learning.engine.trilinear import Partial


@dataclass(frozen=True)
class Grouped:
    """The convolution of one shape, with a single call for each of its derivatives."""

    x_shape: torch.Size
    w_shape: torch.Size
    settings: tuple[Any, ...]
    """The arguments of ``aten.convolution`` that follow the bias."""

    @classmethod
    def of(cls, conv: Any, x: Tensor, w: Tensor, clients: int) -> Self | None:
        """Describe the module ``conv``, or return None if it pads its two sides unequally."""
        padding = conv.padding
        if isinstance(padding, str):
            pairs = zip(conv.dilation, conv.kernel_size, strict=True)
            totals = [step * (size - 1) * (padding == "same") for step, size in pairs]
            if any(total % 2 for total in totals):
                return None
            padding = [total // 2 for total in totals]
        groups, no_extra = clients * conv.groups, [0] * len(padding)
        return cls(x.shape, w.shape, (conv.stride, padding, conv.dilation, False, no_extra, groups))

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y = Partial.apply(self._partial, x, w, None)
        return y if bias is None else y + bias.view(-1, *[1] * (y.ndim - 2))

    def _partial(self, x: Any, w: Any, g: Any) -> Tensor:
        if g is None:
            return torch.ops.aten.convolution(x, w, None, *self.settings)
        wanted = [x is None, w is None, False]
        # Of the operand whose gradient is wanted, only the shape is read.
        x = g.new_empty(1).expand(self.x_shape) if x is None else x
        w = g.new_empty(1).expand(self.w_shape) if w is None else w
        gradients = torch.ops.aten.convolution_backward(g, x, w, None, *self.settings, wanted)
        return gradients[wanted.index(True)]
