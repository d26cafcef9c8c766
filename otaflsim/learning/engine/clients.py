"""The weights, statistics and random keys of the clients in one pass through the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from otaflsim.core.keys import Key
from otaflsim.learning.engine.gradients import Outer


class Tap(NamedTuple):
    """One use of a dense layer by the clients from ``first`` on: y [n, r, O] from x [n, r, I]."""

    matrix: str
    first: int
    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Clients:
    """The parameters and running statistics of n clients, by name, each [n, *shape]."""

    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    keys: Sequence[Key]
    training: bool
    steps: dict[str, Outer] = field(default_factory=dict)
    """The low-rank gradient steps that are added to some of the matrices in ``weights``."""
    tape: list[Tap] | None = None
    """The list in which dense layers record their inputs and outputs, if their gradients are to be
    computed from those."""
    first: int = 0
    """The first client's place in the chunk."""
    generators: list[torch.Generator] = field(default_factory=list)
    """Each client's random stream in this pass, once a layer has opened it."""

    def __len__(self) -> int:
        return len(self.keys)

    def split(self, counts: list[int]) -> list["Clients"]:
        """Split the clients into consecutive groups of ``counts`` clients, as views."""
        if len(counts) == 1:
            return [self]
        weights = {name: split(value, counts) for name, value in self.weights.items()}
        buffers = {name: split(value, counts) for name, value in self.buffers.items()}
        groups, start = [], 0
        for i, count in enumerate(counts):
            own = slice(start, start + count)
            groups.append(
                Clients(
                    {name: parts[i] for name, parts in weights.items()},
                    {name: parts[i] for name, parts in buffers.items()},
                    self.keys[own],
                    self.training,
                    {
                        name: Outer(step.delta[own], step.x[own])
                        for name, step in self.steps.items()
                    },
                    self.tape,
                    self.first + start,
                )
            )
            start += count
        return groups


def split(tensor: Tensor, counts: list[int]) -> Sequence[Tensor]:
    """Split the first axis. A single part is the tensor itself, so its gradient is not copied."""
    return [tensor] if len(counts) == 1 else tensor.split_with_sizes(counts)


def join(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis, without copying a single part."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
