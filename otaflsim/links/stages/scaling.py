"""Power scaling whose shared scale is not set by each round's largest upload.

Without these stages the largest upload sets it, as in COTAF (Sery, Shlezinger, Cohen and Eldar,
2021).
"""

from __future__ import annotations

import math
from dataclasses import replace
from numbers import Real
from typing import Annotated, Literal

from pydantic import BeforeValidator

from otaflsim.core.errors import warn
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.core.transfer import to_device_of
from otaflsim.links.batch import ByClient, Rows, take
from otaflsim.links.state import Memory
from otaflsim.links.transport import BatchReception, Slot, Stage, Transport

_NAMES = ("largest", "first-round")
_OWNER = "scale"


def _checked(value: object) -> object:
    if isinstance(value, Real) and 1e-30 <= float(value) <= 1e30:
        return float(value)
    if value in _NAMES:
        return value
    raise ValueError(
        f'should be "largest", "first-round" or an rms from 1e-30 to 1e30, got {value!r}'
    )


Scaling = Annotated[Literal["largest", "first-round"] | float, BeforeValidator(_checked)]


class Bounded(Stage):
    """Scales each upload down to an ``rms`` per entry, which then uses the whole power budget.

    The bound is on the uploads before they were weighted, so that it cannot undo the weights. The
    heaviest client then uses the whole budget.
    """

    def __init__(self, rms: float, inner: Transport, slot: Slot, memory: Memory) -> None:
        factors = _factors(slot)
        super().__init__(slot, inner(replace(slot, fixed_rms=rms * float(factors.max())), memory))
        self._longest = rms * math.sqrt(slot.size) * factors
        self.kept = ByClient()
        """The fraction [batch, N] of each client's amplitude that remains after the bound."""

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        shares = self._shares(rows, values)
        self.kept.add(rows, shares.detach())
        self.inner.add(rows, values * shares[..., None])

    def carried(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        return self.inner.carried(rows, values * self._shares(rows, values)[..., None])

    def _shares(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        longest = to_device_of(values, take(self._longest, rows))
        return longest / norms(values).maximum(longest)


class FixedScale(Bounded):
    """The stage of a fixed scale, which reports the extra ``scaled_down``.

    That is the mean fraction of a client's amplitude that the bound removed.
    """

    def close(self, side_values: int) -> BatchReception:
        received, kept = self.inner.close(side_values), self.kept.joined().cpu().double()
        if (kept.quantile(0.5, 1) < 1 / 2).any():
            warn(
                "link.scaling: most clients are scaled down to under half, which acts as a lower "
                'learning rate (see scaled_down); give a larger number, or "largest"'
            )
        return replace(received, extras=received.extras | {"scaled_down": 1 - kept.mean(1)})


class _RisingScale(Stage):
    """The scale is the largest rms of all rounds so far. A round of all zeros sets none."""

    def __init__(self, inner: Transport, slot: Slot, memory: Memory) -> None:
        self._kept = memory.of(_OWNER)
        least = float(self._kept.get(slot.stream, 0)) * float(_factors(slot).max())
        super().__init__(slot, inner(replace(slot, least_rms=least), memory))

    def close(self, side_values: int) -> BatchReception:
        received, stream = self.inner.close(side_values), self.slot.stream
        assert received.air
        if (largest := (received.air.levels.cpu() / _factors(self.slot)).max()) > 0:
            self._kept[stream] = largest.maximum(self._kept.get(stream, largest))
        return replace(received, extras=received.extras | {"scaled_down": 0.0})


def first_round_scale(has_backlog: bool, inner: Transport, slot: Slot, memory: Memory) -> Stage:
    """Open the stage that keeps the first round's scale.

    Accumulated errors would outgrow that scale, so with ``has_backlog`` it rises with them.
    """
    if (kept := memory.of(_OWNER).get(slot.stream)) is None or has_backlog:
        return _RisingScale(inner, slot, memory)
    return FixedScale(float(kept), inner, slot, memory)


def _factors(slot: Slot) -> torch.Tensor:
    ones = torch.ones(1, len(slot.senders), dtype=torch.float64)
    return ones if slot.factors is None else slot.factors.detach()[None]
