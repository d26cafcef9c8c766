"""Finding the samples that have identical inputs."""

from collections.abc import Iterable

import numpy as np

from otaflsim.core.keys import Key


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
