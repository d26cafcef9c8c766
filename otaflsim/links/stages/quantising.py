"""Rounding to a grid that all clients share, so that their integers can be added in the air."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.links.batch import ByClient, Rows, cache_sized_parts
from otaflsim.links.held import Held
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Stage, Transport


@dataclass(frozen=True)
class SharedGrid:
    """A quantisation grid of evenly spaced ``points`` from −span to span, shared by all clients.

    The upload that needs the largest span sets it.
    """

    points: int
    clip: float | None = None
    """The span as a multiple of an upload's rms. If it is None, the span is its largest
    magnitude."""
    is_stochastic: bool = False

    def spans(self, values: torch.Tensor) -> torch.Tensor:
        """Compute the span [..., n] that each upload of ``values`` [..., n, d] asks for."""
        if self.clip is None:
            return values.abs().amax(-1)
        return norms(values) * (self.clip / math.sqrt(values.shape[-1]))

    def rounded(self, values: torch.Tensor, span: torch.Tensor, draws: Draws) -> torch.Tensor:
        """Round ``values`` [batch, n, d], and give them in units of their ``span`` [batch]."""
        half, unit = (self.points - 1) / 2, span.where(span != 0, 1)[:, None, None]
        place = (values / unit).clamp(-1, 1) * half + half
        below, chances = place.floor(), draws.uniform(values.shape[-1], values)
        rest = place - below
        if not self.is_stochastic:
            # Zero lies midway on a grid of even size, so ties must not all go one way.
            chances = chances.where(rest == 0.5, 0.5)
        return (below + (chances < rest) - half) / half


class Quantising(Stage):
    """The stage that rounds all uploads to a `SharedGrid`.

    Each client reports its span, and is charged for that. The uploads are held until the largest
    span is known.
    """

    def __init__(self, grid: SharedGrid, inner: Transport, slot: Slot, memory: Memory) -> None:
        super().__init__(slot, inner(slot, memory))
        self._grid, self._held, self._spans = grid, Held(), ByClient()

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        self._spans.add(rows, self._grid.spans(values))
        self._held.add(rows, values)

    def close(self, side_values: int) -> BatchReception:
        slot, span = self.slot, self._spans.joined().amax(1)
        for rows, values in self._held.release():
            for part, own in cache_sized_parts(rows, values, len(slot.rounds) * slot.size):
                draws = slot.draws("rounding").for_clients(slot.ids(part))
                self.inner.add(part, self._grid.rounded(own, span, draws))
        received = self.inner.close(side_values + 1)
        if (signals := received.signals) and signals.receiver:
            receiver = replace(signals.receiver, span=float(span.detach()))
            signals = replace(signals, receiver=receiver)
        return replace(received, estimate=received.estimate * span[:, None], signals=signals)
