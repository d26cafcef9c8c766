"""Columns that tell a row's place in its table, and so can give its target away."""

import numpy as np

from otaflsim.core.errors import InputError

_FEWEST_ROWS = 12  # fewer may be in order by chance
_LEAST_COLLISIONS = 20


def refuse_counters(x: np.ndarray, names: tuple[str, ...], labels: np.ndarray | None) -> None:
    """Refuse a column of ``x`` [m, inputs] that counts the rows.

    Where the ``labels`` come in runs, a clock or a counter that restarts is refused too.
    """
    if len(x) < _FEWEST_ROWS:
        return
    in_runs = labels is not None and _come_in_runs(labels)
    for name, column in zip(names, x.T, strict=True):
        if _is_row_number(column) or (in_runs and _is_clock(column)):
            raise InputError(
                f"column {name!r} looks like a row number or a time, which can give the targets "
                "away; remove it, or list the input columns in data.x_key, "
                "which may include it"
            )


def _is_row_number(column: np.ndarray) -> bool:
    """Whether whole numbers are in order, or lie too densely to be distinct by chance."""
    if len(set(column[:_FEWEST_ROWS])) < _FEWEST_ROWS or (column % 1).any():
        return False
    steps, gaps = np.diff(column), np.diff(np.sort(column))
    if not gaps.all():
        return False
    is_dense = (gaps == 1).all() or len(column) ** 2 / 2 > _LEAST_COLLISIONS * gaps.sum()
    return bool(is_dense or (steps > 0).all() or (steps < 0).all())


def _is_clock(column: np.ndarray) -> bool:
    """Whether nearly all steps are alike. Those of a sorted measurement are not."""
    steps = np.diff(column)
    usual = np.median(steps)
    return bool(np.mean(abs(steps - usual) < abs(usual) / 2) >= 0.9)


def _come_in_runs(labels: np.ndarray) -> bool:
    """Whether the label changes less than half as often as it would in shuffled rows."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return bool(np.mean(labels[1:] != labels[:-1]) < (1 - shares @ shares) / 2)
