"""The functions that `torch.func.vmap` would compute slowly or wrongly, written for n clients.

A rule has the arguments of torch's function, and each of its tensors has the clients on a new first
axis. It returns ``NotImplemented`` for the options that it leaves to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import _add_batch_dim, _unwrap_batched, current_level
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from otaflsim.learning.engine.clients import Clients
from otaflsim.learning.engine.functions import affine, layer_norm
from otaflsim.learning.engine.layers import StreamDropout

# On rows that do not fill a vector register, torch's softmax is up to nine times slower.
_VECTOR_WIDTH = 16


class Rules(TorchFunctionMode):
    """Applies the rules inside the vmap over ``clients`` in which it is made."""

    def __init__(self, clients: Clients) -> None:
        super().__init__()
        self._clients, self._level = clients, current_level()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (rule := _RULES.get(func)) is None:
            return func(*args, **kwargs)
        if current_level() != self._level:
            raise NotImplementedError("it uses torch.func itself")
        unwrap = partial(self._unwrapped, {})
        given, named = list(map(unwrap, args)), {k: unwrap(v) for k, v in kwargs.items()}
        with temporarily_pop_interpreter_stack():
            result = rule(self._clients, *given, **named)
        if result is NotImplemented:
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
                return func(*args, **kwargs)
        return tuple(map(self._wrapped, result)) if type(result) is tuple else self._wrapped(result)

    def _unwrapped(self, known: dict[int, Tensor], value: Any) -> Any:
        """Return ``value`` for all clients.

        The same tensor gives the same result, because self-attention is recognised by that
        identity.
        """
        if not isinstance(value, Tensor):
            return value
        if id(value) not in known:
            rows, axis = _unwrap_batched(value, self._level)
            if axis is None:
                rows = rows.expand(len(self._clients), *rows.shape)
            known[id(value)] = rows.movedim(axis, 0) if axis else rows
        return known[id(value)]

    def _wrapped(self, value: Tensor | None) -> Tensor | None:
        return None if value is None else _add_batch_dim(value, 0, self._level)


def _linear(_: Clients, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 3 or (bias is not None and bias.shape != weight.shape[:2]):
        return NotImplemented
    rows = input.reshape(input.shape[0], -1, input.shape[-1])
    return affine(rows, weight, bias).view(*input.shape[:-1], -1)


def _layer_norm(
    _: Clients,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return layer_norm(input, len(input), math.prod(normalized_shape), weight, bias, eps)


def _embedding(_: Clients, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Look up each client's embeddings in its own table.

    vmap joins the clients' tables, and would honour ``padding_idx`` only in the first.
    """
    if options["max_norm"] is not None:
        raise NotImplementedError("its embedding rescales its own weights")
    return torch.stack(list(map(partial(functional.embedding, **options), input, weight)))


def _refuse_embedding(*_: Any, **__: Any) -> None:
    raise NotImplementedError("it calls torch.embedding, and not torch.nn.functional's")


def _dropout(
    clients: Clients,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    channel_axes: int = 0,
) -> Any:
    """Apply dropout. With ``channel_axes``, drop whole channels that have that many axes."""
    if channel_axes and input.ndim != channel_axes + 3:
        return NotImplemented
    if not training or p == 0:
        return input
    drop = StreamDropout(p, by_channel=bool(channel_axes))
    y = drop(input.flatten(0, 1) if input.ndim > 1 else input, clients).view(input.shape)
    return input.copy_(y) if inplace else y


def _attention(
    clients: Clients,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa or not query.ndim == key.ndim == value.ndim:
        return NotImplemented
    if is_causal:
        attn_mask = _causal_mask(query, key)
    if attn_mask is not None:
        attn_mask = attn_mask[:, *[None] * (query.ndim - attn_mask.ndim)]
    return _attention_weights(clients, query, key, attn_mask, dropout_p, scale) @ value


def _multi_head_attention(
    clients: Clients,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    _bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    is_causal: bool,
    average_attn_weights: bool,
    **others: Any,
) -> Any:
    """Compute attention on inputs [n, length, B, E], without the many copies of torch's own."""
    is_unusual = add_zero_attn or any(isinstance(t, Tensor) for t in (bias_k, *others.values()))
    if is_unusual or in_weight is None or query.ndim != 4:
        return NotImplemented
    n, length, samples, _ = query.shape
    # The dense layers take the rows in the order in which they lie in memory.
    is_batch_first = query.stride(1) < query.stride(2)
    order = (0, 2, 1, 3) if is_batch_first else (0, 1, 2, 3)
    to_heads = (0, 1, 3, 2, 4) if is_batch_first else (0, 2, 3, 1, 4)
    if query is key is value:
        packed = _linear(clients, query.permute(order), in_weight, in_bias)
        parts = packed.unflatten(-1, (3, heads, -1)).unbind(3)
    else:
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3, 1)
        operands = zip((query, key, value), in_weight.chunk(3, 1), biases, strict=True)
        parts = [_linear(clients, x.permute(order), w, b) for x, w, b in operands]
        parts = [part.unflatten(-1, (heads, -1)) for part in parts]
    q, k, v = (part.permute(to_heads).contiguous() for part in parts)

    if is_causal and key_padding_mask is None and not need_weights:
        attn_mask = _causal_mask(q, k)
    masks = []
    if attn_mask is not None:
        shape = (1, 1) if attn_mask.ndim == 3 else (samples, heads)
        masks.append(attn_mask.reshape(n, *shape, length, -1))
    if key_padding_mask is not None:
        masks.append(key_padding_mask[:, :, None, None])
    if any(mask.dtype == torch.bool for mask in masks):  # the module has made them additive
        return NotImplemented
    mask = sum(masks[1:], masks[0]) if masks else None
    weights = _attention_weights(clients, q, k, mask, dropout_p * training, safe=not need_weights)

    joined = (weights @ v).movedim([0, 1, 2, 3, 4], to_heads).flatten(3)
    y = _linear(clients, joined, out_weight, out_bias).permute(order)
    if not need_weights:
        return y, None
    return y, weights.mean(2) if average_attn_weights else weights


def _attention_weights(
    clients: Clients,
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    scale: float | None = None,
    *,
    safe: bool = True,
) -> Tensor:
    """Return softmax(scale·qkᵀ + mask). If ``safe``, a query that may see no key gets zeros."""
    scores = (q @ k.mT).mul_(q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    softmax, keys = torch._safe_softmax if safe and mask is not None else torch.softmax, k.shape[-2]
    if scores.is_cpu and keys < _VECTOR_WIDTH:
        scores = functional.pad(scores, (0, _VECTOR_WIDTH - keys), value=-math.inf)
    weights = softmax(scores, -1)[..., :keys]
    return _dropout(clients, weights, dropout_p) if dropout_p else weights


def _causal_mask(q: Tensor, k: Tensor) -> Tensor:
    return q.new_full((q.shape[-2], k.shape[-2]), -math.inf).triu(1).expand(len(q), -1, -1)


_RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.linear: _linear,
    functional.layer_norm: _layer_norm,
    functional.embedding: _embedding,
    torch.embedding: _refuse_embedding,
    functional.dropout: _dropout,
    functional.dropout1d: partial(_dropout, channel_axes=1),
    functional.dropout2d: partial(_dropout, channel_axes=2),
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head_attention,
}
