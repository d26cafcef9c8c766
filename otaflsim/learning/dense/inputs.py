"""What a dense layer acts on: the clients' samples, or the outputs of the layer before."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from otaflsim.core.transfer import to_device_of
from otaflsim.data import Samples
from otaflsim.learning.engine.functions import Affine, times_transposed


class Pool:
    """All clients' samples as the rows of one matrix, with the clients in a given ``order``."""

    def __init__(self, clients: Sequence[Samples], order: Sequence[int]) -> None:
        self.sizes = np.array([len(own) for own in clients])
        self.starts = _starts(self.sizes, order)
        self.gram_starts, self._order = _starts(self.sizes**2, order), order
        self.x = torch.cat([clients[client].x.flatten(1) for client in order])
        self.y = torch.cat([clients[client].y for client in order])

    @cached_property
    def grams(self) -> Tensor | None:
        """Each client's Gram matrix XXᵀ + 1, flattened, unless they would outgrow the samples."""
        if (self.sizes**2).sum() > self.x.numel():
            return None
        each = self.x.split(self.sizes[self._order].tolist())
        return torch.cat([(x @ x.T).flatten() for x in each]).add_(1)


class Rows:
    """Some samples of n clients, which all S runs share.

    The first layer's products pass over the samples themselves. For the small products that
    follow, each client is padded to r rows with repeats that have no share in the loss.
    """

    def __init__(self, pool: Pool, clients: Sequence[int], chosen: Sequence[np.ndarray]) -> None:
        """``chosen`` says where each client's samples lie in its own data."""
        self._pool, self._clients = pool, list(clients)
        sizes, local = np.array([len(own) for own in chosen]), np.concatenate(chosen)
        self.rank = int(sizes.max())
        """r."""
        index = local + self._pool.starts[self._clients].repeat(sizes)
        is_run = np.array_equal(index, np.arange(index[0], index[0] + len(index)))
        self.x = pool.x[index[0] : index[-1] + 1] if is_run else _taken(pool.x, index)
        """[samples, I], with no padding."""
        places, counts = np.arange(self.rank), sizes[:, None]
        source = (counts.cumsum(0) - counts + np.minimum(places, counts - 1)).clip(0)
        self._local, self._index, self._counts = local[source], index[source], counts
        self._source = self._real = None
        if len(local) < source.size:
            self._source = to_device_of(self.x, source.ravel(), torch.int64)
            self._real = to_device_of(self.x, np.flatnonzero(places < counts), torch.int64)
        self._grams: dict[Rows | None, Tensor] = {}

    @cached_property
    def y(self) -> Tensor:
        """The targets [n·r, ...]."""
        return _taken(self._pool.y, self._index.ravel())

    @cached_property
    def share(self) -> Tensor:
        """[n, r]: the weight of each row in its client's mean."""
        return to_device_of(self.x, (np.arange(self.rank) < self._counts) / self._counts)

    def padded(self, runs: int = 1) -> Tensor:
        """Return the samples as [S·n, r, I]."""
        return _repeated(self._pad(self.x[None]), runs)

    def unpadded(self, values: Tensor) -> Tensor:
        """Turn ``values`` [m·n, r, O] into [m, samples, O]."""
        values = values.reshape(-1, self._index.size, values.shape[-1])
        return values if self._real is None else values.index_select(1, self._real)

    def affine(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Compute xWᵀ + b as [S·n, r, O] in one product, for W [S, O, I] and b [S, O]."""
        z = times_transposed(self.x, weight.flatten(0, 1)).add_(bias.flatten())
        return self._pad(z.unflatten(1, bias.shape).transpose(0, 1))

    def gram(self, other: Self, runs: int) -> Tensor:
        """Return xx′ᵀ + 1 as [S·n, r, r′], where x′ are the ``other`` rows of these clients."""
        key = None if other is self else other  # a cycle would keep the samples alive
        if key not in self._grams:
            self._grams[key] = self._gram(other)
        return _repeated(self._grams[key], runs)

    def summed(self, delta: Tensor, runs: Sequence[int]) -> Tensor:
        """Compute Σ_n δ_nᵀx_n as [runs, m, O, I], for ``delta`` [runs, m, n, r, O]."""
        outputs = self.unpadded(delta).transpose(0, 1).flatten(1)
        return times_transposed(outputs.T, self.x.T).unflatten(0, (*delta.shape[:2], -1))

    def of_run(self, run: int) -> Tensor:
        """Return [n, r, I]."""
        return self.padded()

    def _gram(self, other: Self) -> Tensor:
        pool = self._pool
        if other._pool is not pool or pool.grams is None:
            return self.padded().bmm(other.padded().mT).add_(1)
        starts, sizes = (each[self._clients, None] for each in (pool.gram_starts, pool.sizes))
        places = (starts + self._local * sizes)[:, :, None] + other._local[:, None]
        return _taken(pool.grams, places.ravel()).view(places.shape)

    def _pad(self, values: Tensor) -> Tensor:
        """Turn [m, samples, O] into [m·n, r, O]."""
        values = values if self._source is None else values.index_select(1, self._source)
        return values.reshape(-1, self.rank, values.shape[-1])


class Hidden:
    """The outputs [S·n, r, I] of a layer's activation. It has the methods of `Rows`."""

    def __init__(self, values: Tensor, runs: int) -> None:
        self._values, self._runs, self.rank = values, runs, values.shape[1]

    def padded(self, runs: int = 1) -> Tensor:
        return self._values

    def affine(self, weight: Tensor, bias: Tensor) -> Tensor:
        each = zip(self._values.chunk(self._runs), weight, bias, strict=True)
        parts = [Affine.apply(x, w.expand(len(x), -1, -1), b[None]) for x, w, b in each]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def gram(self, other: Self, runs: int) -> Tensor:
        return self._values.bmm(other._values.detach().mT) + 1

    def summed(self, delta: Tensor, runs: Sequence[int]) -> Tensor:
        x = of_runs(self._values.detach().reshape(self._runs, -1, self._values.shape[2]), runs)
        outputs = delta.flatten(2, 3).mT
        return outputs.flatten(1, 2).bmm(x).unflatten(1, outputs.shape[1:3])

    def of_run(self, run: int) -> Tensor:
        return self._values.detach().chunk(self._runs)[run]


def of_runs(values: Tensor, runs: Sequence[int]) -> Tensor:
    """Select ``runs``, which are in ascending order, from ``values`` [S, ...]."""
    if len(runs) == len(values):
        return values
    is_range = runs[-1] - runs[0] < len(runs)
    return values[runs[0] : runs[-1] + 1] if is_range else _taken(values, np.array(runs))


def _starts(lengths: np.ndarray, order: Sequence[int]) -> np.ndarray:
    starts = np.empty_like(lengths)
    starts[order] = lengths[order].cumsum() - lengths[order]
    return starts


def _taken(values: Tensor, index: np.ndarray) -> Tensor:
    return values.index_select(0, to_device_of(values, index, torch.int64))


def _repeated(values: Tensor, runs: int) -> Tensor:
    return values if runs == 1 else values.repeat(runs, 1, 1)
