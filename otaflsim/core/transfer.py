"""Moves values to a device, or to another precision."""

from __future__ import annotations

import math
from typing import Any

from otaflsim.core.lazy import np, torch

_MAPPED_BYTES = 2**25


def to_device_of(like: torch.Tensor, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copy ``values`` from the CPU to the device of ``like``, in its type or in ``dtype``.

    A plain copy would wait for all the work that is queued on a GPU. This copy joins the queue
    instead.
    """
    values = torch.as_tensor(values, dtype=dtype or like.dtype)
    if like.is_cpu and values.is_cpu:
        return values
    staged = values.pin_memory() if like.is_cuda else values
    return staged.to(like.device, non_blocking=not like.is_cpu)


def empty(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Return an uninitialised tensor, as ``like.new_empty`` does.

    A large CPU tensor is allocated through numpy. The system maps a large array afresh each time,
    and numpy asks it for huge pages, which avoids most of the page faults.
    """
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or size < _MAPPED_BYTES:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(size, np.uint8)).view(like.dtype).view(shape)


def in_precision(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert ``values`` to the real ``dtype`` or its complex form. Integers stay as they are."""
    if values.is_complex():
        return values.to(dtype.to_complex())
    return values.to(dtype) if values.is_floating_point() else values
