"""A stored array, which is read only when asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Index = tuple[slice, ...]
CheckSize = Callable[[Sequence[int]], None]
"""Raises an `InputError` for the shape of an array that is too large to read."""


@dataclass(frozen=True)
class Variable:
    """A stored array, with its axes in the order that its author saw.

    ``read`` takes one slice for each axis.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]
    cells: Callable[[], list[Variable]] = list
    """The contents of a MATLAB cell array, in MATLAB's order; empty for any other array."""

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> Variable:
        return cls(name, array.shape, array.__getitem__)

    def whole(self, check_size: CheckSize) -> np.ndarray:
        check_size(self.shape)
        return np.asarray(self.read((slice(None),) * len(self.shape)))
