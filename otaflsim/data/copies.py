"""Finds the samples that have identical inputs."""

import hashlib
from collections.abc import Iterable

import numpy as np

# Repeats in this fraction of the samples cannot move a score much.
_NEGLIGIBLE_SHARE = 0.02
_MOST_COPIES = 10
_MOST_DISPUTED = 0.1
_LEAST_CHANCE = 1e-3  # low, because related features coincide more often than independent ones


def first_copies(x: np.ndarray, blocks: Iterable[slice], precision: np.dtype) -> np.ndarray:
    """Return, for each row of ``x`` [m, ...], the first row that equals it in ``precision``."""
    seen: dict[bytes, int] = {}
    # Adding zero turns -0.0 into 0.0.
    rows = (row for block in blocks for row in x[block].astype(precision) + precision.type(0))
    return np.array(
        [seen.setdefault(hashlib.sha256(row).digest(), at) for at, row in enumerate(rows)]
    )


def may_repeat_by_nature(x: np.ndarray, y: np.ndarray, first: np.ndarray) -> bool:
    """Return whether many rows of ``x`` repeat but could still be independent samples.

    That is so if most inputs occur very often, or if one input (such as a blank) does. It is also
    so if the labels ``y`` of the repeats disagree, or if the features are coarse enough to coincide
    by chance. ``first`` is the result of `first_copies`.
    """
    distinct, counts = np.unique(first, return_counts=True)
    if counts[counts > 1].sum() <= _NEGLIGIBLE_SHARE * len(x):
        return False
    disputed = np.sum(y != y[first]) / (len(x) - len(distinct))
    second, most = np.sort(np.r_[0, counts])[-2:]
    is_common = np.median(counts) > _MOST_COPIES or most > _MOST_COPIES * second
    if is_common or disputed > _MOST_DISPUTED:
        return True
    chance, rows = float(len(distinct)), distinct[:: len(distinct) // 5000 + 1]
    for column in x.reshape(len(x), -1).T:
        values, ties = np.unique(column[rows].astype(float), return_counts=True)
        # Neighbours on a grid count too, since distinct rows never tie in their only feature.
        gaps = np.diff(values)
        neighbours = np.sum(np.sort(gaps)[2:] < 1.001 * gaps.min(initial=np.inf))
        chance *= (ties @ (ties - 1) + neighbours) / (len(rows) * (len(rows) - 1))
        if chance < _LEAST_CHANCE:
            return False
    return True
