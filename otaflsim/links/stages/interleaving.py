"""A permutation and signs that all clients share, which make any upload look like noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import to_device_of
from otaflsim.links.batch import Rows, cache_sized_parts, stacked, unbatch
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Stage, Transport


class Interleaver:
    """A random permutation of the entries and their signs, drawn from each round's key."""

    def __init__(self, keys: Sequence[Key], size: int) -> None:
        generators = [key.numpy() for key in keys]
        self._order = torch.from_numpy(np.stack([rng.permutation(size) for rng in generators]))
        flips = np.stack([rng.integers(0, 2, size, "int8") for rng in generators])
        self._signs = torch.from_numpy(2 * flips - 1)[:, None]

    def interleave(self, values: torch.Tensor) -> torch.Tensor:
        """Shuffle the entries of ``values`` [batch, n, size]."""
        self._move_to(values)
        pairs = zip(unbatch(values, len(self._order)), self._order, strict=True)
        return stacked([own.index_select(-1, order) for own, order in pairs]).mul_(self._signs)

    def deinterleave(self, values: torch.Tensor) -> torch.Tensor:
        self._move_to(values)
        signed = values * self._signs
        return torch.empty_like(signed).scatter(-1, self._order[:, None].expand_as(signed), signed)

    def _move_to(self, like: torch.Tensor) -> None:
        if self._signs.device != like.device or not self._signs.is_floating_point():
            self._order = to_device_of(like, self._order, torch.int64)
            self._signs = to_device_of(like, self._signs)


class Interleaving(Stage):
    def __init__(self, inner: Transport, slot: Slot, memory: Memory) -> None:
        super().__init__(slot, inner(slot, memory))
        self._interleaver = Interleaver(slot.shared_keys("interleave"), slot.size)

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        for part, own in cache_sized_parts(rows, values, len(self.slot.rounds) * self.slot.size):
            self.inner.add(part, self._interleaver.interleave(own))

    def carried(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        carried = self.inner.carried(rows, self._interleaver.interleave(values))
        return self._interleaver.deinterleave(carried)

    def close(self, side_values: int) -> BatchReception:
        received = self.inner.close(side_values)
        estimate = self._interleaver.deinterleave(received.estimate[:, None])[:, 0]
        if (signals := received.signals) and signals.receiver:
            signals = replace(signals, receiver=replace(signals.receiver, is_interleaved=True))
        return replace(received, estimate=estimate, signals=signals)
