"""Scales stored values into the tensors that a model sees."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from otaflsim.core.errors import InputError
from otaflsim.data.samples import Samples
from otaflsim.data.source import Source, blocks


@dataclass(frozen=True)
class Scaling:
    """Subtracts ``mean`` [channels] and divides by ``deviation`` [channels]."""

    mean: np.ndarray
    deviation: np.ndarray
    tokens: bool = False
    """Whether the inputs are ids, which stay as they are, in int64. Others become float32."""

    @classmethod
    def none(cls, *, tokens: bool = False) -> Scaling:
        return cls(np.zeros(1), np.ones(1), tokens)

    @classmethod
    def standard(cls, source: Source, rows: np.ndarray) -> Scaling:
        """Return the scaling that gives each channel of ``rows`` mean 0 and variance 1.

        A constant channel becomes 0.
        """
        means, variances = (moment[rows] for moment in source.moments)
        mean = means.mean(0, dtype=np.float64)
        deviation = np.sqrt(means.var(0, dtype=np.float64) + variances.mean(0))
        # Rounding leaves a constant channel with a tiny deviation, not with none.
        return cls(mean, np.where(deviation > 1e-11 * np.abs(mean), deviation, 1))

    def apply(self, stored: np.ndarray) -> np.ndarray:
        """Scale the ``stored`` inputs [m, channels, ...] to those that a model sees."""
        if self.tokens:
            if (stored % 1).any() or stored.min() < 0:
                raise InputError(
                    'data.scaling: "tokens" needs whole numbers from 0, and these inputs are not; '
                    'use "standard" or "none"'
                )
            return stored.astype(np.int64)
        precision = np.result_type(stored.dtype, np.float32)
        shape = (-1, *[1] * (stored.ndim - 2))
        values = stored.astype(precision)
        values -= self.mean.astype(precision).reshape(shape)
        values /= self.deviation.astype(precision).reshape(shape)
        return values.astype(np.float32, copy=False)

    def take(self, source: Source, groups: list[np.ndarray]) -> list[Samples]:
        """Return the scaled samples of each group of rows, as slices of one new tensor."""
        if not groups:
            return []
        rows = np.concatenate(groups)
        x = np.empty((len(rows), *source.x.shape[1:]), np.int64 if self.tokens else np.float32)
        for block in blocks(len(x), x[0].size):
            x[block] = self.apply(source.x[rows[block]])
        sizes = [len(group) for group in groups]
        inputs, targets = (torch.from_numpy(a).split(sizes) for a in (x, source.targets[rows]))
        return list(map(Samples, inputs, targets))
