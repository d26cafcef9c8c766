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

# A client's Gram matrix pays within about a hundred rounds if it has no more samples than this.
_GRAM_SAMPLES = 512


def keeps_grams(sizes: Sequence[int], inputs: int) -> bool:
    """Return whether clients of these ``sizes`` keep Gram matrices.

    They do so only if those take no more memory than the samples.
    """
    entries = sum(size**2 for size in sizes)
    return entries <= min(_GRAM_SAMPLES**2 * len(sizes), inputs * sum(sizes))


class Pool:
    """All clients' samples as the rows of one matrix."""

    def __init__(self, clients: Sequence[Samples]) -> None:
        self.sizes = sizes = np.array([len(own) for own in clients])
        self.starts, self.gram_starts = (each.cumsum() - each for each in (sizes, sizes**2))
        self.x = _joined([own.x for own in clients]).flatten(1)
        self.y = torch.cat([own.y for own in clients])

    @cached_property
    def grams(self) -> Tensor | None:
        """Each client's Gram matrix XXᵀ + 1, flattened, if it `keeps_grams`."""
        sizes = self.sizes.tolist()
        if not keeps_grams(sizes, self.x.shape[1]):
            return None
        return torch.cat([(x @ x.T).flatten() for x in self.x.split(sizes)]).add_(1)


class Rows:
    """Some samples of n clients, which all S runs share.

    The first layer's products use the samples without padding. For the small products that follow,
    each client is padded to r rows with repeated samples, which have no weight in the loss.
    """

    def __init__(self, pool: Pool, clients: Sequence[int], chosen: Sequence[np.ndarray]) -> None:
        """Select the samples at the rows ``chosen`` of each client's own data."""
        self._pool, self._clients = pool, list(clients)
        sizes, local = np.array([len(own) for own in chosen]), np.concatenate(chosen)
        self.count, self.rank = len(sizes), int(sizes.max())
        """The number n of clients, and the number r of rows that each is padded to."""
        self._samples = local + self._pool.starts[self._clients].repeat(sizes)
        places, self._counts = np.arange(self.rank), sizes[:, None]
        ends = self._counts.cumsum(0)
        self._source = np.minimum(ends - self._counts + places, ends - 1).clip(0)
        """The index [n, r] of the sample that fills each row."""
        self._local, self._index = local[self._source], self._samples[self._source]
        self._is_padded = len(local) < self._source.size
        self._grams: dict[Rows | None, Tensor] = {}

    @cached_property
    def x(self) -> Tensor:
        """The inputs [samples, I], with no padding."""
        return _taken(self._pool.x, self._samples)

    @cached_property
    def y(self) -> Tensor:
        """The targets [n·r, ...]."""
        return _taken(self._pool.y, self._index.ravel())

    @cached_property
    def share(self) -> Tensor:
        """The weight [n, r] of each row in its client's mean."""
        return to_device_of(self._pool.x, (np.arange(self.rank) < self._counts) / self._counts)

    def padded(self, runs: int = 1) -> Tensor:
        """Return the samples as [S·n, r, I]."""
        x = _taken(self._pool.x, self._index.ravel())
        return _repeated(x.view(self.count, self.rank, -1), runs)

    def unpadded(self, values: Tensor) -> Tensor:
        """Turn ``values`` [m·n, r, O] into [m, samples, O]."""
        values = values.reshape(-1, self._index.size, values.shape[-1])
        real = np.flatnonzero(np.arange(self.rank) < self._counts)
        return _taken(values, real, 1) if self._is_padded else values

    def affine(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Compute xWᵀ + b as [S·n, r, O], for W [S, O, I] and b [S, O]."""
        return self.affine_of_all([self], weight, bias)[0]

    @staticmethod
    def affine_of_all(batches: Sequence["Rows"], weight: Tensor, bias: Tensor) -> list[Tensor]:
        """Apply `affine` to ``batches`` of one pool, in one product that takes each sample once."""
        used = np.unique(np.concatenate([rows._samples for rows in batches]))
        z = times_transposed(_taken(batches[0]._pool.x, used), weight.flatten(0, 1))
        z = z.add_(bias.flatten()).unflatten(1, bias.shape).transpose(0, 1)
        each = (_taken(z, used.searchsorted(rows._index.ravel()), 1) for rows in batches)
        return [own.reshape(-1, batches[0].rank, bias.shape[1]) for own in each]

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
        """Return the padded samples [n, r, I], which are the same in every run."""
        return self.padded()

    def _gram(self, other: Self) -> Tensor:
        pool = self._pool
        if other._pool is not pool or pool.grams is None:
            return self.padded().bmm(other.padded().mT).add_(1)
        starts, sizes = (each[self._clients, None] for each in (pool.gram_starts, pool.sizes))
        places = (starts + self._local * sizes)[:, :, None] + other._local[:, None]
        return _taken(pool.grams, places.ravel()).view(places.shape)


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
    return values if len(runs) == len(values) else _taken(values, np.array(runs))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate ``parts``. The clients of a data file are slices of one tensor already."""
    whole, rows = parts[0]._base, sum(map(len, parts))
    if whole is not None and whole.shape == (rows, *parts[0].shape[1:]):
        pairs = zip(parts, whole.split([len(part) for part in parts]), strict=True)
        if whole.is_cpu and all(part.is_set_to(place) for part, place in pairs):
            return whole
    return torch.cat(list(parts))


def _taken(values: Tensor, index: np.ndarray, dim: int = 0) -> Tensor:
    """Select along ``dim``. Consecutive places need no copy."""
    if index[-1] - index[0] == len(index) - 1 and (np.diff(index) == 1).all():
        return values.narrow(dim, int(index[0]), len(index))
    return values.index_select(dim, to_device_of(values, index, torch.int64))


def _repeated(values: Tensor, runs: int) -> Tensor:
    return values if runs == 1 else values.repeat(runs, 1, 1)
