"""The decomposition of a round's error into its causes.

The round is sent again several times, each time with one more effect of the link switched on. The
estimates run from the exact mean g_0 to the real estimate g_K. The k-th part of the error is the
vector g_k − g_(k−1), so the parts add up to the error on any link, linear or not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from otaflsim.core.lazy import torch
from otaflsim.links import probes
from otaflsim.links.air_link import AirLink
from otaflsim.links.digital import Digital
from otaflsim.links.ideal import ExactMean, Ideal
from otaflsim.links.link import Link
from otaflsim.links.over_the_air import OverTheAir
from otaflsim.links.radio.radio import Radio
from otaflsim.links.resending import Resent, SentRound
from otaflsim.links.state import Memory
from otaflsim.links.transport import Slot, Transmission, Transport

Removal = Callable[[Radio], Radio]
_Step = tuple[str, Callable[[], Resent]]


def error_parts(sent: SentRound, real: Resent) -> dict[str, torch.Tensor]:
    """Split the error of the ``real`` estimate into named vectors [d], as doubles on the CPU.

    A link has only the parts that it can cause, in the order in which an upload meets them.
    """
    steps = [*_stage_steps(sent), *_physical_layer_steps(sent)]
    parts, before = {}, real.exact_mean.to("cpu", torch.float64)
    for index, (name, send) in enumerate(steps):
        resent = real if index == len(steps) - 1 else send()
        estimate = resent.reception.estimate.to("cpu", torch.float64)
        parts[name], before = estimate - before, estimate
    return parts


def has_own_physical_layer(link: Link) -> bool:
    """Return whether a plug-in has replaced the physical layer, whose effects are then unknown."""
    return all(
        type(link).physical_layer is not kind.physical_layer for kind in (AirLink, Digital, Ideal)
    )


def pilots_meet_hardware(link: AirLink) -> bool:
    """Return whether the pilots pass through the front ends.

    The plan then depends on the front ends, so their effect cannot be removed by itself.
    """
    return bool(link.pilots and link.hardware.keys_that_need_samples)


def _stage_steps(sent: SentRound) -> Iterator[_Step]:
    link = sent.link
    if link.attack or link.groups:
        slot = replace(sent.slot, error_feedback=False)
        transport = link.model_copy(update={"compressor": None}).transport(slot, ExactMean)
        yield "attack" if link.attack else "rule", partial(sent.through, transport, slot)
    if link.compressor or sent.slot.error_feedback:
        exact: Transport = ExactMean
        if isinstance(link, Digital) and link.slot_uses:
            exact = partial(_exact_within_slot, link.physical_layer(sent.slot))
        yield "compression" if link.compressor else "feedback", partial(sent.again, exact)


def _exact_within_slot(physical: Transport, slot: Slot, memory: Memory) -> Transmission:
    """Open an error-free transmission that has only as much room as the fixed digital slot.

    The entries that do not fit then count as compression error.
    """
    exact = ExactMean(slot, memory)
    exact.room_for = physical(slot, memory).room_for
    return exact


def _physical_layer_steps(sent: SentRound) -> Iterator[_Step]:
    link = sent.link
    if has_own_physical_layer(link):
        yield "distortion", sent.again
    elif isinstance(link, Digital):
        if link.loses_packets:
            unrounded = partial(probes.ExactMeanOfDelivered, link.physical_layer(sent.slot))
            yield "outage", partial(sent.again, unrounded)
        yield "quantisation", sent.again
    elif isinstance(link, AirLink):
        yield from _over_the_air(sent, link)


def _over_the_air(sent: SentRound, link: AirLink) -> Iterator[_Step]:
    def through(air: Transport) -> Callable[[], Resent]:
        return partial(sent.again, link.with_air_stages(sent.slot, air))

    if link.privacy or link.fixes_scale or link.median_clip:
        yield "clipping", through(partial(probes.ExactMeanOfDelivered, partial(_air, link, ())))
    is_split, effects = link.is_linear and not pilots_meet_hardware(link), {}
    if is_split and (link.impairments.keys_that_need_samples or link.transmitter):
        effects["transmitter"] = probes.without_transmitter
    if link.neighbours:
        effects["interference"] = probes.without_neighbours
    effects["noise"] = probes.without_noise
    if is_split and link.receiver:
        effects["receiver"] = probes.without_receiver
    # Each part's estimate lacks all the effects that come after it.
    removals = list(effects.values())
    for index, name in enumerate(["misalignment" if is_split else "distortion", *effects]):
        yield name, through(partial(_air, link, removals[index:]))


def _air(link: AirLink, removals: Sequence[Removal], slot: Slot, memory: Memory) -> Transmission:
    planner, radio = link.planner(slot), link.radio(slot)
    for remove in removals:
        radio = remove(radio)
    return OverTheAir(planner, radio, link.cell_radio, memory, on_samples=link.makes_samples)
