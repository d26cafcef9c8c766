"""Convolution and 2×2 max-pooling as one compiled operation, differentiable to any order.

Once each window's winning corner is known, it is linear in x and in w, and the kernel's three
routines give all its derivatives.
"""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from otaflsim.core import native
from otaflsim.learning.engine.trilinear import Partial


@dataclass(frozen=True)
class Kernel:
    """The routines for one shape, on float32 CPU tensors.

    x is [n·B, H, W, C], w is [n, O, C, KH, KW], and y, g and corners are [n·B, YH, YW, O].
    """

    library: ctypes.CDLL
    image: tuple[int, ...]
    filters: tuple[int, ...]
    pooled: tuple[int, ...]

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        """Return the pooled convolution y, with ``bias`` [n, O] added."""
        return _ConvPool.apply(self, x.contiguous(), w, bias)

    def forward(
        self, x: Tensor, w: Tensor, bias: Tensor | None, corners: Tensor, *, search: bool
    ) -> Tensor:
        y = x.new_empty(corners.shape)
        bias = None if bias is None else bias.contiguous()
        self._call("forward", len(w), len(x), x.contiguous(), *_rows(w), bias, search, y, corners)
        return y

    def weight_gradient(self, clients: int, x: Tensor, g: Tensor, corners: Tensor) -> Tensor:
        out = x.new_empty(clients, *self.filters)
        self._call("weight_gradient", clients, len(x), x.contiguous(), g.contiguous(), corners, out)
        return out

    def input_gradient(self, w: Tensor, g: Tensor, corners: Tensor) -> Tensor:
        out = g.new_empty(len(g), *self.image)
        self._call("input_gradient", len(w), len(g), *_rows(w), g.contiguous(), corners, out)
        return out

    def partial(self, clients: int, corners: Tensor, x: Any, w: Any, g: Any) -> Tensor:
        """Return the derivative of ⟨g, y⟩ with respect to whichever of x, w and g is None."""
        if x is None:
            return self.input_gradient(w, g, corners)
        if w is None:
            return self.weight_gradient(clients, x, g, corners)
        return self.forward(x, w, None, corners, search=False)

    def _call(
        self, routine: str, clients: int, total: int, *arguments: Tensor | int | None
    ) -> None:
        size = ctypes.c_long.in_dll(self.library, "scratch_bytes").value
        scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
        getattr(self.library, routine)(
            *map(_to_c, (scratch, clients, total // clients, *arguments))
        )


@functools.cache
def kernel_for(
    image: tuple[int, ...], filters: tuple[int, ...], padding: tuple[int, ...]
) -> Kernel | native.Unavailable | None:
    """Return the kernel for images (H, W, C) and filters (O, C, KH, KW), or None if none suits."""
    (height, width, channels), (outputs, inputs, rows, columns) = image, filters
    pooled = (
        (height + 2 * padding[0] - rows + 1) // 2,
        (width + 2 * padding[1] - columns + 1) // 2,
    )
    if channels != inputs or min(pooled) < 1:
        return None
    library = native.load(
        Path(__file__).with_name("conv_pool.c"),
        **{"H": height, "W": width, "C": channels, "PAD_H": padding[0], "PAD_W": padding[1]},
        **{"O": outputs, "KH": rows, "KW": columns},
    )
    if isinstance(library, native.Unavailable):
        return library
    return Kernel(library, image, filters, (*pooled, outputs))


class _ConvPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        corners = x.new_empty(len(x), *kernel.pooled, dtype=torch.uint8)
        ctx.kernel = kernel
        ctx.save_for_backward(corners, x, w)
        return kernel.forward(x, w, bias, corners, search=True)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        corners, x, w = ctx.saved_tensors
        g, routines = g.contiguous(), functools.partial(ctx.kernel.partial, len(w), corners)
        _, needs_x, needs_w, needs_bias = ctx.needs_input_grad
        return (
            None,
            Partial.apply(routines, None, w, g) if needs_x else None,
            Partial.apply(routines, x, None, g) if needs_w else None,
            g.view(len(w), -1, g.shape[-1]).sum(1) if needs_bias else None,
        )


def _rows(w: Tensor) -> tuple[Tensor, int]:
    """Return ``w`` with each client's weights contiguous, and the stride between clients."""
    w = w if w[0].is_contiguous() else w.contiguous()
    return w, w.stride(0)


def _to_c(argument: Tensor | int | None) -> ctypes.c_void_p | ctypes.c_long | None:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return None if argument is None else ctypes.c_long(argument)
