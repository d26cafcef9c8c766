"""Combines the deliveries and models of several cells, and the metrics of several steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from otaflsim.core.lazy import torch
from otaflsim.learning.cohort import State
from otaflsim.links import costs
from otaflsim.links.transport import MAIN_STREAM
from otaflsim.protocols.collector import Delivery

Metrics = dict[str, float]


def pooled(deliveries: Sequence[Delivery], *, at_once: bool = False) -> Delivery:
    """Combine the cells' deliveries into the mean over all senders, and compute that mean's error.

    Cells that send ``at_once`` take as long as the slowest of them. A client sends in only one
    cell, so the privacy cost is that of the worst cell.
    """
    if len(deliveries) == 1:
        return deliveries[0]
    senders = [client for own in deliveries for client in own.senders]
    heard = [own for own in deliveries if own.means is not None]
    means = mean_state([own.means or {} for own in heard], [own.arrived for own in heard])
    # A cell weights its uploads by its own mean data size. Rescale them to the mean size over all
    # cells.
    usual = sum(own.wanted for own in deliveries) / max(len(senders), 1)
    each = [d.each * (d.wanted / len(d.senders) / usual) for d in deliveries if d.each is not None]
    longest = (costs.PRIVACY_COST, *["channel_uses", "airtime_seconds"] * at_once)
    counts = [len(own.senders) for own in deliveries]
    metrics = merged([own.metrics for own in deliveries], counts, longest)

    exact = [own for own in deliveries if own.exact is not None]
    if exact and MAIN_STREAM in means:
        states = [{"mean": own.exact} for own in exact if own.exact is not None]
        wanted = mean_state(states, [own.wanted for own in exact])["mean"].double()
        error, power = (means[MAIN_STREAM] - wanted).square().mean(), wanted.square().mean()
        metrics |= {"mse": float(error), "nmse": float(error / power) if error else 0.0}
    return replace(
        next((own for own in deliveries if own.snr_db is not None), deliveries[0]),
        senders=senders,
        heard=[client for own in deliveries for client in own.heard],
        means=means if heard else None,
        each=torch.cat(each) if each else None,
        metrics=metrics,
    )


def mean_state(states: Sequence[State], shares: Sequence[float]) -> State:
    """Return the weighted mean of each tensor, over the states that have a share."""
    counted = [(state, share) for state, share in zip(states, shares, strict=True) if share]
    if not counted:
        return dict(states[0]) if states else {}
    mean = {}
    for name in dict.fromkeys(name for state, _ in counted for name in state):
        own = [(state[name], share) for state, share in counted if name in state]
        mean[name], total = own[0][0], sum(share for _, share in own)
        if mean[name].is_floating_point() or mean[name].is_complex():
            # Differences leave a tensor that all have in common exactly as it is.
            mean[name] = mean[name] + sum((v - mean[name]) * (share / total) for v, share in own)
    return mean


def merged(
    rows: Sequence[Metrics], shares: Sequence[float], longest: Iterable[str] = ()
) -> Metrics:
    """Merge rows of metrics: add the costs, take the maximum of ``longest``, average the rest."""
    if len(rows) == 1:
        return rows[0]
    rules: dict[str, Callable[[list[float]], float]] = dict.fromkeys(costs.CUMULATIVE, sum)
    rules |= dict.fromkeys(longest, max)
    metrics = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        own = [
            (row[name], share or 1) for row, share in zip(rows, shares, strict=True) if name in row
        ]
        if name in rules:
            metrics[name] = rules[name]([value for value, _ in own])
        else:
            metrics[name] = sum(v * share for v, share in own) / sum(share for _, share in own)
    return metrics
