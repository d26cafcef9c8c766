"""Helpers for tensors [batch, clients, ...] that are filled a chunk of clients at a time.

The batch axis holds independent transmissions. If it has length 1, its values apply to all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of

Rows: TypeAlias = Sequence[int]
"""The positions of some clients among a slot's senders. Selecting a range needs no copy."""

# The number of values to process at once: what fits a CPU's cache, and what keeps a GPU busy.
_AT_ONCE_CPU, _AT_ONCE_GPU = 2**19, 2**25


def take(values: torch.Tensor, rows: Rows, dim: int = 1) -> torch.Tensor:
    """Select ``rows`` along the clients' axis."""
    if isinstance(rows, range):
        return values if len(rows) == values.shape[dim] else values.narrow(dim, rows[0], len(rows))
    return values.index_select(dim, to_device_of(values, rows, torch.int64))


def compact(rows: list[int]) -> Rows:
    """Return ``rows`` as a range if they are consecutive, and unchanged otherwise."""
    run = range(rows[0], rows[0] + len(rows))
    return run if rows == list(run) else rows


def by_value(numbers: torch.Tensor) -> Iterator[tuple[int, Rows]]:
    """Yield each distinct value of the integers ``numbers`` [n], with its positions."""
    places: dict[int, list[int]] = {}
    for place, number in enumerate(numbers.tolist()):
        places.setdefault(number, []).append(place)
    return ((number, compact(own)) for number, own in places.items())


def cache_sized_parts(
    rows: Rows, values: torch.Tensor, each: int
) -> Iterator[tuple[Rows, torch.Tensor]]:
    """Split a chunk of clients into parts that fit the cache.

    ``each`` is the number of values that one client's row grows to while it is processed.
    """
    step = max(1, (_AT_ONCE_CPU if values.is_cpu else _AT_ONCE_GPU) // each)
    for start in range(0, len(rows), step):
        yield rows[start : start + step], values[:, start : start + step]


def unbatch(values: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """Split the batch axis into its ``count`` members."""
    return values.unbind() * (count // len(values))


def stacked(each: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack tensors along a new batch axis. A single tensor is not copied."""
    return each[0][None] if len(each) == 1 else torch.stack(list(each))


class ByClient:
    """A tensor [batch, N, ...] that is collected from chunks of clients, in any order."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._chunks: list[torch.Tensor] = []

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        self._rows += rows
        self._chunks.append(values)

    def joined(self) -> torch.Tensor:
        chunks, rows = self._chunks, self._rows
        size = max(map(len, chunks))
        chunks = [c if len(c) == size else c.expand(size, *c.shape[1:]) for c in chunks]
        whole = chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)
        return take(whole, compact(sorted(range(len(rows)), key=rows.__getitem__)))


class RunningSum:
    """A sum that is accumulated in place.

    It takes ownership of its first term, and overwrites it.
    """

    def __init__(self) -> None:
        self._value: torch.Tensor | None = None

    def add(self, term: torch.Tensor) -> None:
        if self._value is None:
            self._value = term
        elif self._value.requires_grad or len(term) > len(self._value):
            self._value = self._value + term
        else:
            self._value += term

    def add_times(self, values: torch.Tensor, factors: torch.Tensor) -> None:
        """Add ``values`` times ``factors``, entry by entry, with no temporary."""
        total = self._value
        if total is None or total.requires_grad or len(total) < max(len(values), len(factors)):
            self.add(values * factors)
        else:
            total.addcmul_(values, factors)

    def add_rows(self, values: torch.Tensor) -> None:
        """Add the sum over the clients of ``values`` [batch, n, d], with no temporary."""
        total = self._value
        if total is not None and len(total) == len(values) == 1:
            total[0].addmv_(values[0].to(total).T, total.new_ones(values.shape[1]))
        else:
            self.add(values.sum(1))

    def add_product(self, weights: torch.Tensor, values: torch.Tensor) -> None:
        """Add ``weights`` [batch, m, n] times ``values`` [batch, n, d], with no temporary."""
        size, total = max(len(weights), len(values)), self._value
        if total is not None and len(total) == size == 1:
            total[0].addmm_(weights[0].to(total), values[0].to(total))
        else:
            self.add(weights @ (values[0] if len(values) == 1 else values))

    @property
    def value(self) -> torch.Tensor:
        assert self._value is not None
        return self._value
