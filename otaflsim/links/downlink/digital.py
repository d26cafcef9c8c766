"""The digital multicast: quantised values, at a rate that all who listen can decode.

With differences, the server and its clients hold one copy ŵ, and all add Q(w − ŵ) to it, so errors
do not add up. A client that lacks the copy is sent it exactly.
"""

from __future__ import annotations

from collections.abc import Sequence

from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.links.codes.capacity import AtCapacity
from otaflsim.links.costs import SIDE_BITS
from otaflsim.links.downlink.audience import Audience, rows_of, weakest
from otaflsim.links.downlink.cast import Cast
from otaflsim.links.downlink.keys import Downlink
from otaflsim.links.quantisers.uniform import Uniform
from otaflsim.links.state import Tensors


def flat_snr(snr: torch.Tensor) -> torch.Tensor:
    """Return the SNR [n] at which a flat channel has the capacity of these bins [n, K]."""
    return snr.log1p().mean(-1).expm1()


def cast(
    keys: Downlink,
    audience: Audience,
    key: Key,
    values: torch.Tensor,
    state: Tensors,
    side_values: int,
    receiver: int,
) -> Cast:
    """Multicast ``values`` [d], or send each client in turn a row shaped like ``values`` [1, d]."""
    d, in_turns = values.shape[-1], values.ndim == 2
    rounded = Uniform().message_bits(d, keys.entry_bits) + side_values * SIDE_BITS
    whole = (d + side_values) * SIDE_BITS if keys.sends_differences else rounded
    hears = AtCapacity(audience.snr[:, None], max(whole, rounded), keys.rate).arrives
    ids, snr = audience.ids[hears], audience.snr[hears]
    record, kept = {"clients": ids, "receiver": torch.tensor([receiver])}, {}
    follows = torch.zeros(len(ids), dtype=torch.bool)
    if state and state["copy"].shape == values.shape:
        follows = rows_of(ids, state["clients"]) >= 0
    if keys.sends_differences:
        copy = values.detach().clone()
        if follows.any():
            held, draws = state["copy"].to(values), _draws(key, audience.grid.round, receiver)
            copy = held + Uniform().quantise((copy - held)[None], keys.entry_bits, draws)[0]
        record["copy"], kept = copy, {"clients": ids.clone(), "copy": copy.clone()}

    packets = [(snr[follows], rounded), (snr[~follows], whole)]
    if not len(ids):
        packets = [(snr.new_tensor([10 ** (audience.snr_db / 10)]), whole)]
    uses = sum(
        float(AtCapacity(weakest(own, in_turns=in_turns)[:, None], 0, keys.rate).uses(bits).sum())
        for own, bits in packets
    )
    frame = audience.frame
    samples = uses * frame.duration(frame.period) / (frame.period * frame.symbols)
    return Cast(ids.tolist(), samples / audience.grid.bandwidth_hz, record, kept)


def received(
    keys: Downlink,
    key: Key,
    round: int,
    clients: Sequence[int],
    values: torch.Tensor,
    record: Tensors,
) -> torch.Tensor:
    """Return what was decoded: [d] for all of a multicast's clients, and otherwise [n, d]."""
    if keys.sends_differences:
        return record["copy"].to(values, copy=True)
    draws = _draws(key, round, int(record["receiver"]))
    draws = draws.for_clients(clients) if values.ndim == 2 else draws
    return Uniform().quantise(values.detach()[None], keys.entry_bits, draws)[0]


def _draws(key: Key, round: int, receiver: int) -> Draws:
    return Draws(key.child("downlink", "rounding", receiver), range(round, round + 1))
