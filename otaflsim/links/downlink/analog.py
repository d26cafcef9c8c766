"""The uncoded broadcast. The server sends v/s in ⌈d/2⌉ channel uses, where s is the rms of v.

A client equalises without bias, which leaves noise of variance s²/SNR on each entry. Only the
standard deviations of that noise are stored. The noise itself is drawn again from its random keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from otaflsim.core import draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.core.transfer import to_device_of
from otaflsim.links.costs import Control
from otaflsim.links.downlink.audience import Audience, rows_of, weakest
from otaflsim.links.downlink.cast import Cast
from otaflsim.links.downlink.keys import Downlink
from otaflsim.links.state import Tensors


def flat_snr(snr: torch.Tensor) -> torch.Tensor:
    """Return the SNR [n] after an unbiased MMSE equaliser, for the bins' SNRs [n, K].

    It is 1/mean(1/(1 + SNR)) − 1, as each entry is spread over the band. Zero forcing on each bin
    would give an error with no finite mean.
    """
    return (snr / (1 + snr)).mean(-1) / (1 / (1 + snr)).mean(-1)


def cast(
    keys: Downlink,
    audience: Audience,
    key: Key,
    values: torch.Tensor,
    state: Tensors,
    side_values: int,
    receiver: int,
) -> Cast:
    """Broadcast ``values`` [d], or send each client in turn a row shaped like ``values`` [1, d].

    The record holds ``deviations`` [heard, k], the standard deviations of the noise from each of k
    ``rounds``. For rows they are relative to the row's rms.
    """
    round, in_turns, hears = audience.grid.round, values.ndim == 2, audience.snr > 0
    ids, noise = audience.ids[hears], audience.snr[hears].rsqrt()[:, None]
    rounds, deviations = torch.tensor([round]), noise if in_turns else noise * float(rms(values))
    follows = torch.zeros(len(ids), dtype=torch.bool)
    if state and state["values"].shape == values.shape:
        rows = rows_of(ids, state["clients"])
        follows = (rows >= 0) & (round - int(state["rounds"][0]) < keys.period)
        if follows.any():
            change = float(rms(values - state["values"].to(values)))
            earlier = state["deviations"].cpu()[rows] * follows[:, None]
            latest = torch.where(follows[:, None], noise * change, deviations)
            rounds = torch.cat([state["rounds"].cpu(), rounds])
            deviations = torch.cat([earlier, latest], 1)
    record = {"clients": ids, "rounds": rounds, "deviations": deviations}
    kept = record | {"values": values.detach()} if keys.sends_differences else {}

    powers = audience.mean_power[hears]
    served = torch.cat([weakest(powers[own], in_turns=in_turns) for own in (follows, ~follows)])
    seconds = _seconds(audience, served, values.shape[-1], side_values)
    return Cast(ids.tolist(), seconds, record, {name: own.clone() for name, own in kept.items()})


def received(
    keys: Downlink,
    key: Key,
    round: int,
    clients: Sequence[int],
    values: torch.Tensor,
    record: Tensors,
) -> torch.Tensor:
    """Add to ``values`` [d] or [n, d] each client's downlink noise, which gives [n, d].

    The noise is all that has accumulated since the client last received the values in full.
    """
    deviations = record["deviations"].cpu()[rows_of(clients, record["clients"])]
    deviations = to_device_of(values, deviations)
    if values.ndim == 2:
        deviations = deviations * rms(values)[:, None]
    for sent_in, deviation in zip(record["rounds"].tolist(), deviations.unbind(1), strict=True):
        values = values + deviation[:, None] * _noise(key, sent_in, clients, values)
    return values


def unfaded(
    snr_db: float, key: Key, round: int, clients: Sequence[int], values: torch.Tensor
) -> torch.Tensor:
    """Return ``values`` [d] or [n, d] with noise at exactly ``snr_db``, as without a scheme."""
    level = rms(values.reshape(-1, values.shape[-1]))[:, None]
    return values + _noise(key, round, clients, values) * level / 10 ** (snr_db / 20)


def rms(values: torch.Tensor) -> torch.Tensor:
    return norms(values) / math.sqrt(values.shape[-1])


def _noise(key: Key, round: int, clients: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    addresses = [key.child("downlink", round, client) for client in clients]
    return draws.normal(addresses, like.shape[-1], like)


def _seconds(audience: Audience, served: torch.Tensor, d: int, side_values: int) -> float:
    """Return the seconds for one transmission to each mean gain in ``served``, at least one."""
    served = served if len(served) else served.new_ones(1)
    uses, grid = math.ceil(d / 2), audience.grid
    frame = audience.bank.fitted(audience.frame, uses)
    # The scale s is also sent, as one exact value.
    exact = Control(audience.snr_db, grid.occupied).side_values(served, 1 + side_values)
    payload = len(served) * frame.duration(frame.blocks(uses))
    return (payload + float(exact.duration)) / grid.bandwidth_hz
