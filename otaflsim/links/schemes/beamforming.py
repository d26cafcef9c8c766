"""Receive beamforming with uniform forcing."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from otaflsim.channels.superposition import combine
from otaflsim.core.lazy import torch
from otaflsim.links.batch import compact, take
from otaflsim.links.plan import Csi, Plan
from otaflsim.links.scheme import ArrayScheme
from otaflsim.links.schemes.beam_search import BLOCKED, max_min_beam, power
from otaflsim.links.schemes.inversion import truncated


class Beamforming(ArrayScheme):
    """The server beamforms towards the weakest client, and all clients invert to that one's gain.

    A client whose channel is blocked on a bin stays silent there, and the others are averaged.
    """

    takes_batches: ClassVar[bool] = True
    defers_silent_bins: ClassVar[bool] = True

    iterations: int = Field(100, ge=1, le=10_000)
    """The number of iterations of the search for the beam on each bin. The problem is not convex,
    so the search may miss the optimum."""

    def server_beam(self, csi: Csi) -> torch.Tensor:
        # The search magnifies the rounding of its sums, so the clients always enter in one order.
        rows = range(csi.response.shape[-3]) if csi.ids is None else csi.ids.argsort().tolist()
        return max_min_beam(take(csi.response, compact(list(rows)), -3), self.iterations)

    def plan(self, csi: Csi) -> Plan:
        beam = self.server_beam(csi)
        gain = combine(csi.response, beam)
        received = power(gain)
        active = received > BLOCKED
        weakest = torch.where(active, received, torch.inf).amin(-2, keepdim=True).sqrt()
        senders = (
            gain.shape[-2] if csi.error_feedback else active.sum(-2, keepdim=True).clamp_min(1)
        )
        precoder = torch.where(active, weakest / gain, 0)
        return Plan(precoder, beam * (1 / (senders * weakest)), truncated(active))
