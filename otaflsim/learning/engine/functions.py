"""Operations whose derivatives, written by hand, are much faster than autograd's."""

from typing import Any

import torch
from torch import Tensor

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_LARGE_PRODUCT = 2**21
# Up to so many entries, a derivative in Python costs more than it saves.
_SMALL_MATRIX = 2**13


def suits_onednn(x: Tensor, multiplications: int) -> bool:
    """Return whether to use oneDNN for this product.

    On AMD processors its large products take half the time of torch's default, MKL.
    """
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32 and multiplications >= _LARGE_PRODUCT


def times_transposed(x: Tensor, w: Tensor) -> Tensor:
    """Return x·wᵀ for ``x`` [..., I] and ``w`` [O, I], without a derivative."""
    if suits_onednn(x, x.numel() * len(w)):
        return torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], "")
    return x.matmul(w.T)


def affine(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """Return x·wᵀ + bias for ``x`` [n, r, I], ``w`` [n, O, I] and ``bias`` [n, O]."""
    _, outputs, inputs = w.shape
    if outputs * inputs > _SMALL_MATRIX:
        return Affine.apply(x, w, bias)
    return x.bmm(w.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, w.mT)


class Affine(torch.autograd.Function):
    """Computes x·wᵀ + bias. Autograd's own gradient of w is transposed, and slow to flatten."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, w)
        if w.stride(0) == 0:  # all clients share w, and one large product is quicker
            y = times_transposed(x, w[0])
            return y if bias is None else y.add_(bias[:, None])
        return x.bmm(w.mT) if bias is None else torch.baddbmm(bias[:, None], x, w.mT)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        needs_x, needs_w, needs_bias = ctx.needs_input_grad
        is_shared = w.stride(0) == 0 and not torch.is_grad_enabled()
        return (
            (times_transposed(g, w[0].T) if is_shared else g.bmm(w)) if needs_x else None,
            g.mT.bmm(x) if needs_w else None,
            g.sum(1) if needs_bias else None,
        )


def layer_norm(
    x: Tensor, clients: int, width: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Standardise each ``width`` values of ``x``, then apply a client's ``weight`` and ``bias``."""
    rows, shape = x.reshape(clients, -1, width), (width,) if clients == 1 else (clients, 1, width)
    # Without affine terms, torch's CPU kernel takes twice as long.
    ones, zeros = x.new_ones(width), x.new_zeros(width)
    weight = ones if weight is None else weight.reshape(shape)
    bias = zeros if bias is None else bias.reshape(shape)
    if clients == 1:
        return torch.layer_norm(rows, [width], weight, bias, eps).view(x.shape)
    return bias.addcmul(torch.layer_norm(rows, [width], ones, zeros, eps), weight).view(x.shape)


class Standardise(torch.autograd.Function):
    """y = (x − mean)·scale along each row of a matrix, with scale = 1/√(variance + eps)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        # Without affine terms, torch's CPU kernel takes twice as long.
        terms = x.new_ones(x.shape[1:]), x.new_zeros(x.shape[1:])
        y, mean, scale = torch.native_layer_norm(x, x.shape[1:], *terms, eps)
        ctx.save_for_backward(x, mean, scale)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        return _StandardiseGradient.apply(g, *ctx.saved_tensors), None


class _StandardiseGradient(torch.autograd.Function):
    """J·g, where J = ∂y/∂x = scale·(I − (11ᵀ + yyᵀ)/m) for rows of length m."""

    @staticmethod
    def forward(ctx: Any, g: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        jg = _times_jacobian(g, x, mean, scale)
        ctx.save_for_backward(g, jg, x, mean, scale)
        return jg

    @staticmethod
    def backward(ctx: Any, u: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the engine's GroupNorm has two derivatives, not three")
        # J is symmetric, and ∂⟨u, Jg⟩/∂x = −scale·(⟨u, Jg⟩·y + ⟨g, y⟩·Ju + ⟨u, y⟩·Jg)/m.
        g, jg, x, mean, scale = ctx.saved_tensors
        ju = _times_jacobian(u, x, mean, scale)
        y = (x - mean).mul_(scale)
        a, b, c = ((p * q).mean(1, keepdim=True).mul_(-scale) for p, q in ((u, jg), (g, y), (u, y)))
        return ju, y.mul_(a).addcmul_(ju, b).addcmul_(jg, c), None, None


def _times_jacobian(g: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return torch.ops.aten.native_layer_norm_backward(
        g, x, x.shape[1:], mean, scale, None, None, (True, False, False)
    )[0]
