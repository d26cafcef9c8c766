"""A sequence of known layers, for many clients at a time."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, pairwise, starmap
from typing import Self

from torch import Tensor, nn

from otaflsim.learning.engine.clients import Clients, join, split
from otaflsim.learning.engine.layers import Layer, PooledConvolution, layer_type

# The most samples that pass through the layers together.
_CPU_TILE = 256
_ACCELERATOR_TILE = 8192


class Batched:
    """Runs neighbouring clients of equal size together, and large clients in pieces."""

    def __init__(self, layers: list[Layer], *, suits_kernel: bool) -> None:
        self._layers, self.suits_kernel = layers, suits_kernel
        self._grouped = any(layer.grouped for layer in layers)
        self._needs_whole_batch = any(layer.needs_whole_batch for layer in layers)

    @classmethod
    def of(cls, model: nn.Module, *, compiled: bool) -> Self | None:
        """The batched form of ``model``, or None if any part of it is unknown."""
        if any(map(_is_customised, model.modules())):
            return None
        names = {id(t): name for name, t in chain(model.named_parameters(), model.named_buffers())}
        modules = _relu_last(list(_unnested(model)))
        suits_kernel = any(starmap(PooledConvolution.covers, pairwise(modules)))
        layers: list[Layer] = []
        while modules:
            module = modules.pop(0)
            kind = layer_type(module)
            if kind is None:
                return None
            if compiled and modules and PooledConvolution.covers(module, modules[0]):
                kind = PooledConvolution
                del modules[0]
            layers.append(kind(module, names, len(modules)))
        return cls(layers, suits_kernel=suits_kernel)

    def kernel_use(self) -> set[bool]:
        """Whether the kernel computed it, for each fused layer that has run."""
        fused = (layer for layer in self._layers if isinstance(layer, PooledConvolution))
        return {layer.used_kernel for layer in fused if layer.used_kernel is not None}

    def __call__(self, clients: Clients, x: Tensor, sizes: Sequence[int]) -> Tensor:
        tile = _CPU_TILE if x.is_cpu else _ACCELERATOR_TILE
        blocks = list(_blocks(sizes, 1 if x.is_cpu and self._grouped else tile))
        groups = clients.split([count for count, _ in blocks])
        inputs = split(x, [count * size for count, size in blocks])
        whole = clients.training and self._needs_whole_batch
        outputs = []
        for group, samples in zip(groups, inputs, strict=True):
            if whole or len(samples) <= tile:
                pieces = [samples]
            else:
                pieces = list(samples.tensor_split(-(-len(samples) // tile)))
            outputs += [self._through(group, piece) for piece in pieces if len(piece)]
        return join(outputs).contiguous()

    def _through(self, clients: Clients, x: Tensor) -> Tensor:
        for layer in self._layers:
            x = layer(x, clients)
        return x


def _blocks(sizes: Sequence[int], tile: int) -> Iterator[tuple[int, int]]:
    """Runs of (clients, samples each). Only a run of one client may exceed ``tile`` samples."""
    for size, run in groupby(sizes):
        count, most = len(list(run)), max(1, tile // max(1, size))
        for start in range(0, count, most):
            yield min(most, count - start), size


def _unnested(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _unnested(child)
    else:
        yield module


def _relu_last(modules: list[nn.Module]) -> list[nn.Module]:
    """Move ReLU past pooling and flattening: the same function, on less and tidier memory."""
    for i in range(len(modules) - 1):
        if type(modules[i]) is nn.ReLU and type(modules[i + 1]) in (nn.MaxPool2d, nn.Flatten):
            modules[i], modules[i + 1] = modules[i + 1], modules[i]
    return modules


def _is_customised(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
    )
