"""One round's uploads, kept so that they can be sent again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from otaflsim.core.lazy import torch
from otaflsim.links.link import Link
from otaflsim.links.reception import Reception
from otaflsim.links.state import LinkState, Memory
from otaflsim.links.transport import Slot, Transport
from otaflsim.links.uplink import Uplink


class Resent(NamedTuple):
    reception: Reception
    exact_mean: torch.Tensor
    """[d]: what the reception's error is measured against."""


@dataclass(frozen=True)
class SentRound:
    """All that the main stream's estimate depends on. Sending it again changes none of it."""

    link: Link
    slot: Slot
    chunks: Sequence[tuple[Sequence[int], torch.Tensor]]
    """The ids of some senders, and their uploads [n, d] on the CPU."""
    state: LinkState
    """The link's state before the round, held in memory."""
    device: torch.device

    def through(self, transport: Transport, slot: Slot | None = None) -> Resent:
        """Send the uploads through ``transport``, in the round's own slot or in another."""
        link, memory = self.link, Memory(self.state)
        with torch.no_grad():
            transmission = transport(slot or self.slot, memory)
            uplink = Uplink(transmission, memory, link.bandwidth_hz, link.link_budget.watts)
            for clients, uploads in self.chunks:
                uplink.add(clients, uploads.to(self.device))
            return Resent(uplink.close(), uplink.exact_mean[0])

    def again(self, physical: Transport | None = None, *, capture: bool = False) -> Resent:
        """Send them through the link's stages, and its own ``physical`` layer or another.

        With ``capture`` the reception has its signals, if the link `has_signals`.
        """
        slot = replace(self.slot, capture=capture and has_signals(self.link))
        return self.through(self.link.transport(slot, physical), slot)


def has_signals(link: Link) -> bool:
    """Whether a round is one waveform at each antenna."""
    return link.makes_samples and not link.groups
