"""Common layers for n clients at once.

Activations are [n·B, ...]: client 0's B samples, then client 1's. Images are channels-last.
"""

import copy
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from otaflsim.core.native import Unavailable
from otaflsim.learning.engine.clients import Clients, Tap
from otaflsim.learning.engine.conv_pool import Kernel, kernel_for
from otaflsim.learning.engine.convolution import Grouped
from otaflsim.learning.engine.functions import Standardise, affine, layer_norm

_PER_SAMPLE = {
    *(nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus),
    *(nn.Sigmoid, nn.Tanh, nn.ZeroPad2d),
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d),
}


class Layer:
    """A module without parameters that treats each sample alone, and the base of the others."""

    grouped = False
    """Whether clients become channel groups, which pays on an accelerator only."""
    needs_whole_batch = False
    """Whether cutting a client's training batch into pieces would change the result."""
    draws = False

    def __init__(self, module: Any, names: Mapping[int, str], position: int) -> None:
        """Wrap ``module``. ``names`` maps the id of each of the model's tensors to its name."""
        self.module = copy.copy(module)
        if hasattr(self.module, "inplace"):
            self.module.inplace = False
        self._names = names
        self._position = position

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        return self.module.forward(x)

    def tensor(self, attribute: str, clients: Clients) -> Any:
        """Return each client's value [n, *shape] of one of the module's tensors, or None."""
        own = getattr(self.module, attribute)
        if own is None:
            return None
        name = self._names[id(own)]
        value = clients.weights.get(name, clients.buffers.get(name))
        return own.expand(len(clients), *own.shape) if value is None else value

    @cached_property
    def is_frozen(self) -> bool:
        """Whether all clients have the same weights here, which then need no copy for each."""
        return not any(parameter.requires_grad for parameter in self.module.parameters())

    def stacked(self, attribute: str, clients: Clients) -> Any:
        """Return the result of `tensor`, with the clients merged into the first axis."""
        value = self.tensor(attribute, clients)
        return None if value is None else value.flatten(0, 1)


class Linear(Layer):
    @cached_property
    def matrix(self) -> str:
        return self._names[id(self.module.weight)]

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        if self.is_frozen:
            return self.module.forward(x)
        weight, bias = self.tensor("weight", clients), self.tensor("bias", clients)
        rows = x.reshape(len(clients), -1, x.shape[-1])
        y = affine(rows, weight, bias)
        if step := clients.steps.get(self.matrix):
            y = step.applied(rows, plus=y)
        if clients.tape is not None and self.matrix in clients.weights:
            y = y if y.requires_grad else y.detach().requires_grad_()
            clients.tape.append(Tap(self.matrix, clients.first, rows.detach(), y))
        return y.view(*x.shape[:-1], -1)


class Convolution(Layer):
    grouped = True

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        if self.is_frozen:
            return self.module.forward(x)
        weight, bias = self.tensor("weight", clients), self.tensor("bias", clients)
        return _from_groups(_convolve(self.module, x, weight, bias), len(clients))


class PooledConvolution(Layer):
    """A convolution and the 2×2 max-pooling after it, by the compiled kernel where it can be."""

    used_kernel: bool | None = None
    """Whether the latest pass used the compiled kernel. It is None before the first pass."""

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        weight, bias = self.tensor("weight", clients), self.tensor("bias", clients)
        return self._pooled(x, weight, bias, clients)

    def _pooled(self, x: Tensor, weight: Tensor, bias: Tensor | None, clients: Clients) -> Tensor:
        kernel = None
        if x.ndim == 4 and x.is_cpu and weight.is_cpu and x.dtype == weight.dtype == torch.float32:
            last = x.movedim(1, -1)
            kernel = kernel_for(last.shape[1:], weight.shape[1:], self.module.padding)
        self.used_kernel = isinstance(kernel, Kernel)
        # The checks before a run evaluate on this CPU, even if it will train on a GPU or a cluster.
        if isinstance(kernel, Unavailable) and clients.training:
            kernel.report("convolution", ", or set compiled = false")
        if not isinstance(kernel, Kernel):
            y = functional.max_pool2d(_convolve(self.module, x, weight, bias), 2)
            return _from_groups(y, len(clients))
        return kernel(last, weight, bias).movedim(-1, 1)

    @staticmethod
    def covers(conv: nn.Module, pool: nn.Module) -> bool:
        """Return whether the compiled kernel can compute these two modules."""
        return (
            type(conv) is nn.Conv2d
            and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
            and not isinstance(conv.padding, str)
            and type(pool) is nn.MaxPool2d
            and all(size in (2, (2, 2)) for size in (pool.kernel_size, pool.stride))
            and (pool.padding, pool.dilation, pool.ceil_mode) == (0, 1, False)
        )


class BatchNorm(Layer):
    grouped = True
    needs_whole_batch = True

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        norm, n = self.module, len(clients)
        rows = [self.tensor(name, clients) for name in ("running_mean", "running_var")]
        # Copies, since autograd keeps them and a later pass may update the rows.
        mean, variance = (row.flatten().clone() for row in rows)
        weight, bias = self.stacked("weight", clients), self.stacked("bias", clients)
        y = functional.batch_norm(
            _to_groups(x, n),
            mean,
            variance,
            weight,
            bias,
            clients.training,
            norm.momentum,
            norm.eps,
        )
        if clients.training:
            for row, updated in zip(rows, (mean, variance), strict=True):
                row.copy_(updated.view_as(row))
        return _from_groups(y, n)


class GroupNorm(Layer):
    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        norm = self.module
        # One group spans the whole sample in any order, so the channels can stay last.
        axis = -1 if norm.num_groups == 1 else 1
        ordered = x.movedim(1, axis)
        rows = ordered.reshape(len(x) * norm.num_groups, -1)
        y = Standardise.apply(rows, norm.eps).view(ordered.shape).movedim(axis, 1)
        shape = (len(clients), 1, -1, *[1] * (x.ndim - 2))
        for name, apply in (("weight", torch.mul), ("bias", torch.add)):
            if (term := self.tensor(name, clients)) is not None:
                y = apply(y.unflatten(0, (len(clients), -1)), term.view(shape)).flatten(0, 1)
        return y


class LayerNorm(Layer):
    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        weight, bias = self.tensor("weight", clients), self.tensor("bias", clients)
        width = math.prod(self.module.normalized_shape)
        return layer_norm(x, len(clients), width, weight, bias, self.module.eps)


class Dropout(Layer):
    needs_whole_batch = draws = True

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        if not clients.training:
            return x
        keep = 1 - self.module.p
        mask = x.new_empty(x.shape)
        for rows, key in zip(mask.chunk(len(clients)), clients.keys, strict=True):
            rows.bernoulli_(keep, generator=key.child("dropout", self._position).torch(x.device))
        return x * (mask / keep if keep else mask)


class StreamDropout(Layer):
    """Dropout in a traced model, with the masks that the module itself would draw on a CPU."""

    needs_whole_batch = draws = True

    def __init__(self, p: float, *, by_channel: bool) -> None:
        self._keep, self._by_channel = 1 - p, by_channel

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        if self._keep in (0, 1):
            return x * self._keep
        if not clients.generators:
            clients.generators.extend(key.torch(x.device) for key in clients.keys)
        mask = x.new_empty((*x.shape[:2], *[1] * (x.ndim - 2)) if self._by_channel else x.shape)
        for rows, generator in zip(mask.chunk(len(clients)), clients.generators, strict=True):
            rows.bernoulli_(self._keep, generator=generator)
        return x * mask.div_(self._keep)


def layer_type(module: Any) -> type[Layer] | None:
    """Return the batched form of ``module``, or None.

    A subclass may do anything, so it has none.
    """
    kind = type(module)
    if kind in _PER_SAMPLE or (kind is nn.Flatten and module.start_dim > 0):
        return Layer
    if kind in (nn.Conv1d, nn.Conv2d) and module.padding_mode == "zeros":
        return Convolution
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d):
        return BatchNorm if module.track_running_stats and module.momentum is not None else None
    norms = {nn.GroupNorm: GroupNorm, nn.LayerNorm: LayerNorm}
    return {nn.Linear: Linear, nn.Dropout: Dropout, **norms}.get(kind)


def _convolve(conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve ``x`` [n·B, C, ...] to [B, n·O, ...], with each client's ``weight`` and ``bias``."""
    n = len(weight)
    x, weight = _to_groups(x, n), weight.flatten(0, 1)
    bias = None if bias is None else bias.flatten()
    if n == 1 and _is_one_window(conv, x):
        # The filter's other taps meet only padding, as 8 in 9 do at the end of a ResNet.
        axes = zip(conv.padding, x.shape[2:], conv.kernel_size, strict=True)
        cuts = [(-pad, pad + size - taps) for pad, size, taps in axes]
        window = functional.pad(weight, [cut for ends in reversed(cuts) for cut in ends])
        y = functional.linear(x.flatten(1), window.flatten(1), bias)
        return y.view(*y.shape, *[1] * len(conv.padding))
    if n == 1 and x.is_cpu and type(conv) is nn.Conv1d and x.ndim == 3:
        # As an image of one row it can be channels-last, in which pooling is many times faster.
        row = x.unsqueeze(2).contiguous(memory_format=torch.channels_last)
        padding = conv.padding if isinstance(conv.padding, str) else (0, *conv.padding)
        settings: Any = (1, *conv.stride), padding, (1, *conv.dilation), conv.groups
        return functional.conv2d(row, weight.unsqueeze(2), bias, *settings).squeeze(2)
    convolve = functional.conv2d if type(conv) is nn.Conv2d else functional.conv1d
    if type(conv) is nn.Conv2d:
        # The filters follow the images' layout, which does not pay where they are the larger.
        is_last = 2 * x.numel() > weight.numel()
        x = x.to(memory_format=torch.channels_last if is_last else torch.contiguous_format)
    if n > 1 and (grouped := Grouped.of(conv, x, weight, n)):
        return grouped(x, weight, bias)
    return convolve(x, weight, bias, conv.stride, conv.padding, conv.dilation, n * conv.groups)


def _is_one_window(conv: Any, x: Tensor) -> bool:
    """Return whether the filter has only one position, at which it covers all of ``x``."""
    if isinstance(conv.padding, str) or conv.groups > 1 or max(conv.dilation) > 1:
        return False
    axes = zip(x.shape[2:], conv.kernel_size, conv.padding, conv.stride, strict=False)
    return x.ndim == conv.weight.ndim and all(
        size + pad <= taps <= size + 2 * pad < taps + stride for size, taps, pad, stride in axes
    )


def _to_groups(x: Tensor, n: int) -> Tensor:
    """Rearrange [n·B, C, ...] as [B, n·C, ...]."""
    return x if n == 1 else x.unflatten(0, (n, -1)).transpose(0, 1).flatten(1, 2)


def _from_groups(x: Tensor, n: int) -> Tensor:
    """Rearrange [B, n·C, ...] as [n·B, C, ...]."""
    return x if n == 1 else x.unflatten(1, (n, -1)).transpose(0, 1).flatten(0, 1)
