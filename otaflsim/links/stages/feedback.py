"""Error feedback: each client sends x + e, and keeps e ← x + e − (what it knows arrived)."""

from __future__ import annotations

from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of
from otaflsim.links.batch import Rows
from otaflsim.links.held import Held
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Stage, Transport

_ERROR = "error"


class ErrorFeedback(Stage):
    """The stage that adds each client's stored error to its upload, and stores the new error.

    Its batch must hold one round, since each round needs the errors of the last.
    """

    def __init__(self, waits: bool, inner: Transport, slot: Slot, memory: Memory) -> None:
        """Wrap ``inner``. Set ``waits`` if clients learn what was dropped only at the end."""
        super().__init__(slot, inner(slot, memory))
        self._memory, self._held = memory, Held() if waits else None

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        # An upload of another length holds other quantities, to which an old error does not belong.
        none = values.new_zeros(self.slot.size)
        kept = (own.get(_ERROR, none) for own in self._memory.clients.load(self.slot.ids(rows)))
        errors = [to_device_of(none, e) if e.shape == none.shape else none for e in kept]
        values = values + torch.stack(errors)
        self.inner.add(rows, values)
        if self._held:
            self._held.add(rows, values)
        else:
            self._remember(rows, values)

    def close(self, side_values: int) -> BatchReception:
        received = self.inner.close(side_values)
        for rows, values in self._held.release() if self._held else ():
            self._remember(rows, values)
        return received

    def _remember(self, rows: Rows, values: torch.Tensor) -> None:
        with torch.no_grad():
            [errors] = values - self.inner.carried(rows, values)
        self._memory.clients = self._memory.clients.saved(self.slot.ids(rows), {_ERROR: errors})
