"""Weighted means. A sum in the air cannot be weighted afterwards, so the clients weight first."""

from __future__ import annotations

from dataclasses import replace

from otaflsim.core.lazy import torch
from otaflsim.links.batch import Rows, take
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Stage, Transport


class Weighting(Stage):
    """The stage in which client n sends N·w_n·x_n, so that the plain mean is Σ w_n·x_n."""

    def __init__(self, inner: Transport, slot: Slot, memory: Memory) -> None:
        super().__init__(slot, inner(slot, memory))
        assert slot.factors is not None
        self._factors = slot.factors[None]

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        self.inner.add(rows, values * take(self._factors, rows).to(values)[..., None])

    def close(self, side_values: int) -> BatchReception:
        received = self.inner.close(side_values)
        if self.delivered is None or self.slot.error_feedback:
            return received
        # After an outage, the weights that arrived stand in for all. Their total does not change.
        arrived = (self._factors * self.delivered).sum(1) / self.divisor
        gain = self._factors.mean() / torch.where(arrived > 0, arrived, 1)
        return replace(received, estimate=received.estimate * gain.to(received.estimate)[:, None])
