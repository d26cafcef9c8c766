"""Measurements of each client's channel gain, transmit power and effective weight in one round."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from otaflsim.links.air_link import AirLink
from otaflsim.links.error_parts import has_own_physical_layer
from otaflsim.links.link import Link
from otaflsim.links.probes import Metered, MeteredAir, Readings
from otaflsim.links.radio_link import RadioLink
from otaflsim.links.resending import Resent, SentRound
from otaflsim.links.state import Memory
from otaflsim.links.transport import Slot, Transmission


def metered(sent: SentRound) -> tuple[Resent, Readings]:
    """Send a round again as it was, with its signals, and measure each sender."""
    link, readings = sent.link, Readings()
    physical = link.physical_layer(sent.slot)
    if isinstance(link, AirLink) and not has_own_physical_layer(link):
        physical = link.with_air_stages(sent.slot, partial(_metered_air, link, readings))
    return sent.again(partial(Metered, readings, physical), capture=True), readings


def wanted_weights(sent: SentRound) -> list[float]:
    """Return each sender's coefficient in the exact mean."""
    count, weights = len(sent.slot.senders), sent.slot.weights
    return [1 / count] * count if weights is None else weights.tolist()


def why_no_true_weights(link: Link) -> str:
    """Return why the estimate is not a weighted sum of the uploads, or an empty string if it is."""
    if has_own_physical_layer(link):
        return "the link has a transport of its own"
    if link.groups:
        return "each group has its own sum, and the rule combines those"
    if not link.is_linear:
        return "the scheme does not send the values as they are"
    if isinstance(link, AirLink) and (link.receiver or link.median_clip):
        cause = "front ends act" if link.receiver else "median clip acts"
        return f"the server's {cause} on the sum, and not on each client's term"
    return ""


def true_weights(sent: SentRound, resent: Resent, readings: Readings) -> list[float]:
    """Return each sender's coefficient in the estimate, provided `why_no_true_weights` is empty.

    Over the air it is w·⟨y, v⟩/‖v‖². Here v holds the values that the client hands to the radio, y
    is its term of the estimate, and w is its wanted weight divided by 1/N. It is NaN if v is zero.
    """
    wanted = wanted_weights(sent)
    if isinstance(sent.link, AirLink):
        pairs = zip(sent.slot.senders, wanted, strict=True)
        return [
            weight * len(wanted) * readings.arrived[client] / (readings.length[client] or 1)
            for client, weight in pairs
        ]
    delivered = resent.reception.per_client["sent"].tolist()
    arrived = [weight * share for weight, share in zip(wanted, delivered, strict=True)]
    total = 1 if sent.slot.error_feedback else sum(arrived) / sum(wanted) or 1
    return [weight / total for weight in arrived]


def idle_gains(link: Link, slot: Slot, clients: Sequence[int], at_once: int) -> dict[int, float]:
    """Draw |H|², relative to the population's mean, for ``clients`` that did not send in ``slot``.

    The result is empty under a reconfigurable surface, whose phases are set for the senders.
    """
    if not isinstance(link, RadioLink) or link.ris:
        return {}
    gains: dict[int, float] = {}
    for start in range(0, len(clients), at_once):
        ids = tuple(clients[start : start + at_once])
        fading = link.cell_radio(replace(slot, senders=ids, weights=None)).fading
        gains.update(zip(ids, fading.gain[0].tolist(), strict=True))
    return gains


def _metered_air(link: AirLink, readings: Readings, slot: Slot, memory: Memory) -> Transmission:
    parts = link.planner(slot), link.radio(slot), link.cell_radio, memory
    return MeteredAir(readings, *parts, on_samples=link.makes_samples)
