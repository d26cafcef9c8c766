"""Finding the samples that have identical inputs."""

from collections.abc import Iterable

import numpy as np

from otaflsim.core.keys import Key

_FEW = 0.02  # of the samples; so few cannot move a score much
_MOST_COPIES = 10
_MOST_DISPUTED = 0.1
_LEAST_CHANCE = 1e-3  # low, because related features coincide more often than independent ones


def first_copies(x: np.ndarray, blocks: Iterable[slice], precision: np.dtype) -> np.ndarray:
    """Return, for each row of ``x`` [m, ...], the first row that is equal to it in ``precision``.

    Rows are hashed in ``blocks``, and only those with equal hashes are compared.
    """
    flat, blocks = x.reshape(len(x), -1), list(blocks)

    def words(rows: slice | np.ndarray) -> np.ndarray:
        values = flat[rows].astype(precision, copy=False)
        if precision.kind == "f":
            values = values + precision.type(0)  # -0.0 becomes 0.0
        width = np.gcd(values.shape[1] * values.itemsize, 4)
        return values.view(f"u{width}")

    count = words(slice(1)).size
    factors = Key(0).child("copies").numpy().integers(2**64, size=count, dtype=np.uint64)
    hashes = np.concatenate([words(block) @ factors for block in blocks])
    _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
    first = firsts[places]
    later = np.flatnonzero(first != np.arange(len(x)))
    for block in blocks:
        if len(rows := later[block]):
            unlike = rows[(words(rows) != words(first[rows])).any(axis=1)]
            first[unlike] = unlike
    return first


def may_repeat_by_nature(x: np.ndarray, y: np.ndarray, first: np.ndarray) -> bool:
    """Whether many rows of ``x`` repeat, and could be independent samples all the same.

    They could if most inputs occur very often, or one such as a blank; if the labels ``y`` of
    repeats disagree; or if the features are coarse enough to coincide by chance. ``first`` is from
    `first_copies`.
    """
    distinct, counts = np.unique(first, return_counts=True)
    if counts[counts > 1].sum() <= _FEW * len(x):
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
