"""The weights of a weighted mean, and the check that a link can apply them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np, torch


def as_weights(weights: Any, count: int) -> torch.Tensor:
    """Check ``weights``, and return them as doubles [count] on the CPU, with a maximum of 1.

    If ``weights`` is None, all are 1.
    """
    if weights is None:
        return torch.ones(count, dtype=torch.float64)
    try:
        values = weights if torch.is_tensor(weights) else torch.tensor(np.array(weights))
    except (TypeError, ValueError, RuntimeError):
        values = None
    if values is None or values.is_complex() or values.shape != (count,):
        raise InputError(f"weights: give a list of {count} real numbers, one for each update")
    values = values.cpu().double()
    for row, weight in enumerate(values.tolist()):
        if not 0 <= weight < float("inf"):
            raise InputError(f"weights[{row}]: is {weight:g}; give a finite weight of 0 or more")
    if not values.any():
        raise InputError("weights: all are zero, so there is no mean; give one that is positive")
    return values / values.max()


def mean_weights(
    weights: Any, count: int, damping: Sequence[float] | None = None
) -> torch.Tensor | None:
    """Scale ``weights`` [count] to a sum of 1, then multiply each by its ``damping``.

    Return None if the result is the plain mean.
    """
    if damping is not None and any(factor != 1 for factor in damping):
        shares = as_weights(weights, count)
        return shares / shares.sum() * shares.new_tensor(damping)
    if weights is None:
        return None
    values = as_weights(weights, count)
    if not values.all():
        raise InputError("weights: one is zero; leave that client out of the uplink")
    is_equal = bool(values.min() == 1) and not values.requires_grad
    return None if is_equal else values / values.sum()


def check_weighable(link: Any, key: str = "weights", remedy: str = "leave them out") -> None:
    """Raise `InputError` if ``link`` may discard an upload's magnitude, and with it its weight."""
    if not link.carries_weights:
        raise InputError(
            f"{key}: {link.scheme or 'this scheme'} does not send the values as they are (a vote "
            f"sends signs), so it would lose the weights; {remedy}, or use a scheme such as cotaf"
        )
    if link.groups and link.groups.rule.name != "mean":
        raise InputError(
            f"{key}: link.groups would mistake a group with large weights for an outlier; "
            f"{remedy}, or remove the groups"
        )
