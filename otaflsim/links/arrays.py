"""Conversions between the caller's numpy arrays and the tensors that a link works with."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from otaflsim.core.devices import refuse_apple_gpu
from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np, torch
from otaflsim.links.reception import Reception


def as_rows(updates: Any) -> torch.Tensor:
    """Convert ``updates`` to a tensor [N, d], or raise `InputError`."""
    if not isinstance(updates, torch.Tensor):
        try:
            updates = torch.from_numpy(np.require(updates, requirements=["C", "W"]))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"updates: this {type(updates).__name__} does not make an array [clients, d]; "
                "stack rows of one length, or give aggregate a list with a state dict or a list "
                "of layers for each client"
            ) from None
    refuse_apple_gpu("updates", updates)
    if updates.ndim != 2 or 0 in updates.shape:
        raise InputError(
            f"updates: expected shape [clients, d], got {list(updates.shape)}; "
            "flatten each client's update into one row"
        )
    return updates


def as_arrays(reception: Reception) -> Reception:
    """Return ``reception`` with numpy arrays in place of its tensors."""
    signals = reception.signals
    if signals is not None:
        names = ["tx", "rx", "noise", "gains", "output", "precoder"]
        names += ["beams"] * (signals.beams is not None)
        signals = replace(signals, **{n: getattr(signals, n).numpy(force=True) for n in names})
    per_client = {name: values.numpy() for name, values in reception.per_client.items()}
    estimate = reception.estimate.numpy(force=True)
    return replace(reception, estimate=estimate, signals=signals, per_client=per_client)
