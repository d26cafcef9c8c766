"""Detects columns that reveal a row's position in its table, and so can leak its target."""

import numpy as np

from otaflsim.core.errors import InputError

_FEWEST_ROWS = 12  # fewer may be in order by chance
_LEAST_COLLISIONS = 20


def refuse_counters(x: np.ndarray, names: list[str], labels: np.ndarray | None) -> None:
    """Refuse a column of a table ``x`` [m, inputs] that counts the rows.

    Where the ``labels`` come in runs, a sorted column or a counter that restarts is refused too.
    """
    if not _may_hide_a_counter(x):
        return
    runs = None if labels is None else _runs(labels)
    for name, column in zip(names, x.T, strict=True):
        if _is_row_number(column) or (
            runs is not None and (_is_sorted(column) or _is_clock(column, runs))
        ):
            raise InputError(
                f"column {name!r} looks like a row number or a time, which can give the targets "
                "away; remove it, or list the input columns in data.x_key, "
                "which may include it"
            )


def refuse_sorted_features(x: np.ndarray, name: str, labels: np.ndarray) -> None:
    """Refuse a sorted feature of the array ``x`` [m, features], if the ``labels`` come in runs."""
    if _may_hide_a_counter(x) and _runs(labels) is not None:
        for feature in np.flatnonzero(_is_monotone(x)):
            if _is_sorted(x[:, feature]):
                raise InputError(
                    f"feature {feature} (from 0) of {name} is sorted and the labels come in runs, "
                    "so a row number or a time there would give them away; remove it or, if it is "
                    "a real input, set data.allow_sorted_inputs = true"
                )


def _may_hide_a_counter(x: np.ndarray) -> bool:
    """Return whether ``x`` is worth checking. A single input column is taken to be intended."""
    return x.ndim == 2 and len(x) >= _FEWEST_ROWS and x.shape[1] > 1


def _is_sorted(column: np.ndarray) -> bool:
    """Return whether a column only rises or only falls.

    A column that is constant for half the rows does not count, because it may be monotone by
    chance.
    """
    half = (len(column) - 1) // 2
    return bool(_is_monotone(column) and (column[half:] != column[:-half]).all())


def _is_monotone(x: np.ndarray) -> np.ndarray:
    return np.asarray((x[1:] >= x[:-1]).all(axis=0) | (x[1:] <= x[:-1]).all(axis=0))


def _is_row_number(column: np.ndarray) -> bool:
    """Return whether a column holds distinct integers, in order or too dense for chance."""
    if len(set(column[:_FEWEST_ROWS])) < _FEWEST_ROWS or (column % 1).any():
        return False
    steps, gaps = np.diff(column), np.diff(np.sort(column))
    if not gaps.all():
        return False
    is_dense = (gaps == 1).all() or len(column) ** 2 / 2 > _LEAST_COLLISIONS * gaps.sum()
    return bool(is_dense or (steps > 0).all() or (steps < 0).all())


def _is_clock(column: np.ndarray, runs: np.ndarray) -> bool:
    """Return whether a column looks like a time stamp.

    Nearly all its steps must be alike. Its mean must also differ between ``runs``, which rules out
    a repeated sweep.
    """
    steps = np.diff(column)
    usual = np.median(steps)
    means = np.bincount(runs, column) / np.bincount(runs)
    is_steady = np.mean(abs(steps - usual) < abs(usual) / 2) >= 0.9
    return bool(is_steady and means[runs].var() > 0.05 * column.var())


def _runs(labels: np.ndarray) -> np.ndarray | None:
    """Number the runs of equal labels, and return each row's run.

    Return None unless the label changes less than half as often as it would in shuffled rows.
    """
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    changes = labels[1:] != labels[:-1]
    return np.r_[0, changes.cumsum()] if changes.mean() < (1 - shares @ shares) / 2 else None
