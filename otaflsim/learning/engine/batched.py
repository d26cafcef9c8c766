"""Runs a model of known layers and functions for many clients at a time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from otaflsim.core.transfer import to_device_of
from otaflsim.learning.engine.clients import Clients, join, split
from otaflsim.learning.engine.layers import Linear, PooledConvolution
from otaflsim.learning.engine.modules import by_sample
from otaflsim.learning.engine.programs import Graph, Layers, sequence_in
from otaflsim.learning.engine.tracing import Unbatchable, trace

# The most samples that pass through the layers together.
_CPU_TILE = 256
_DENSE_TILE = 2048
_ACCELERATOR_TILE = 8192
# On a CPU, padding may add this fraction of samples, in return for the passes that it saves.
_CPU_PADDING = 0.05


class Batched:
    """Runs neighbouring clients of equal size together, and large clients in pieces."""

    def __init__(self, training: Layers | Graph, testing: Layers | Graph) -> None:
        self.programs = {True: training, False: testing}
        self.is_traced = isinstance(training, Graph)
        self.suits_kernel = training.suits_kernel
        self.taped = {layer.matrix for layer in training.layers if isinstance(layer, Linear)}
        """The names of the matrices whose layers write to `Clients.tape`."""
        self._grouped = any(layer.grouped for layer in training.layers)
        self._needs_whole_batch = any(layer.needs_whole_batch for layer in training.layers)
        self._cpu_tile = _CPU_TILE if self._grouped or self.suits_kernel else _DENSE_TILE

    @classmethod
    def of_sequence(cls, model: nn.Module, *, compiled: bool) -> Self | None:
        """Return the batched form of a plain ``nn.Sequential`` of known layers, or else None."""
        if (modules := sequence_in(model)) is None:
            return None
        return cls(*[Layers(modules, model, compiled=compiled)] * 2)

    @classmethod
    def traced(cls, model: nn.Module, *, compiled: bool) -> Self:
        """Trace the model into its batched form. Raise `Unbatchable` if it has none."""
        graphs = (trace(model, training=training) for training in (True, False))
        training, testing = (Graph(graph, model, compiled=compiled) for graph in graphs)
        if any(layer.draws for layer in testing.layers):
            raise Unbatchable("it drops out in tests too")
        return cls(training, testing)

    @property
    def chain(self) -> list[nn.Module]:
        """The model's modules in sequence, if training and tests run exactly those.

        Otherwise empty.
        """
        training, testing = (program.chain for program in self.programs.values())
        forms = [[(repr(m), *map(id, m.parameters())) for m in run] for run in (training, testing)]
        return training if forms[0] == forms[1] else []

    def kernel_use(self) -> set[bool]:
        """Return whether the compiled kernel was used, for each fused layer that has run."""
        layers = (layer for program in self.programs.values() for layer in program.layers)
        fused = (layer for layer in layers if isinstance(layer, PooledConvolution))
        return {layer.used_kernel for layer in fused if layer.used_kernel is not None}

    def __call__(self, clients: Clients, x: Tensor, sizes: Sequence[int]) -> Tensor:
        whole = clients.training and self._needs_whole_batch
        is_cheap = not self._grouped and max(sizes) * len(sizes) <= (1 + _CPU_PADDING) * len(x)
        if len(set(sizes)) > 1 and not whole and (is_cheap or not x.is_cpu):
            return self._padded(clients, x, sizes)
        tile = self._cpu_tile if x.is_cpu else _ACCELERATOR_TILE
        blocks = list(_blocks(sizes, 1 if x.is_cpu and self._grouped else tile))
        groups = clients.split([count for count, _ in blocks])
        inputs = split(x, [count * size for count, size in blocks])
        through, outputs = self.programs[clients.training], []
        for group, samples in zip(groups, inputs, strict=True):
            if whole or len(samples) <= tile:
                pieces = [samples]
            else:
                pieces = list(samples.tensor_split(-(-len(samples) // tile)))
            outputs += [by_sample(through(own, group), len(own)) for own in pieces if len(own)]
        return join(outputs).contiguous()

    def _padded(self, clients: Clients, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Run clients of unequal size in one pass.

        Each is padded with its last sample, and the outputs of the padding are dropped.
        """
        places, counts = np.arange(max(sizes)), np.array(sizes)[:, None]
        ends = np.array(list(accumulate(sizes)))[:, None]
        rows = np.minimum(ends - counts + places, ends - 1).clip(0).ravel()
        taken, kept = (
            to_device_of(x, index, torch.int64) for index in (rows, np.flatnonzero(places < counts))
        )
        outputs = self(clients, x.index_select(0, taken), [len(places)] * len(sizes))
        return outputs.index_select(0, kept)


def _blocks(sizes: Sequence[int], tile: int) -> Iterator[tuple[int, int]]:
    """Yield blocks as (clients, samples each). Only a block of one client may exceed ``tile``."""
    for size, run in groupby(sizes):
        count, most = len(list(run)), max(1, tile // max(1, size))
        for start in range(0, count, most):
            yield min(most, count - start), size
