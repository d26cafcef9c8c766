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
    """The exact mean [d], against which the reception's error is measured."""


@dataclass(frozen=True)
class SentRound:
    """A record of all that the main stream's estimate depends on, so that it can be sent again.

    Sending it again does not change the record.
    """

    link: Link
    slot: Slot
    chunks: Sequence[tuple[Sequence[int], torch.Tensor]]
    """The uploads in chunks. Each chunk holds some senders' ids and their uploads [n, d] on the
    CPU."""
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
        """Send the uploads through the link's stages, over its own physical layer or ``physical``.

        With ``capture``, the reception includes its signals if the link `has_signals`.
        """
        slot = replace(self.slot, capture=capture and has_signals(self.link))
        return self.through(self.link.transport(slot, physical), slot)


def has_signals(link: Link) -> bool:
    """Return whether a round on this link gives one waveform at each antenna, to be captured."""
    return link.makes_samples and not link.groups
