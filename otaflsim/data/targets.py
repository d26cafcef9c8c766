"""Handles targets that are continuous values, as in regression, and not class labels."""

import numpy as np

from otaflsim.core.errors import InputError

_BINS = 10


def as_values(targets: np.ndarray) -> np.ndarray:
    """Return finite real or complex ``targets`` [m, ...] in double precision.

    Targets [m] become [m, 1].
    """
    if targets.dtype.kind not in "biufc":
        raise InputError(
            'the targets are not numbers; for class labels, use objective = "classification"'
        )
    values = targets.astype(np.result_type(targets.dtype, np.float64))
    values = values[:, None] if values.ndim == 1 else values
    usable = (abs(values) <= np.finfo(np.float32).max).all(tuple(range(1, values.ndim)))
    if not usable.all():
        raise InputError(
            f"the target of sample {usable.argmin()} (from 0) is NaN, or infinite as float32; "
            "remove or fill it"
        )
    return values


def deciles(targets: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return each sample's bin [m], and the bins' names.

    The bins stand in for classes when samples are split and partitioned. They are the deciles,
    among the rows ``train``, of the real part of the first target.
    """
    first = targets.reshape(len(targets), -1)[:, 0].real
    shares = np.arange(1, _BINS + 1) / _BINS
    tops = np.unique(np.quantile(first[train], shares, method="inverted_cdf"))
    return np.searchsorted(tops[:-1], first), [f"targets up to {top:g}" for top in tops]
