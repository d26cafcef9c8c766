"""Numbers labels and client ids from 0, whichever common form they are stored in."""

from collections.abc import Sequence

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.spelling import check_spelling
from otaflsim.data.limits import MAX_CLASSES, MAX_CLIENTS

# What a missing value becomes as text, in numpy, pandas and MATLAB.
_MISSING = ["", "nan", "NaN", "<NA>", "<undefined>", "<missing>"]
FOR_VALUES = 'to predict values, set objective = "regression"'


def is_vector(shape: Sequence[int]) -> bool:
    """Return whether at most one axis has several entries."""
    return sum(length > 1 for length in shape) <= 1


def as_vector(labels: np.ndarray, name: str, noun: str = "label") -> np.ndarray:
    """Return the labels [m] of a vector, a row, a column, or a one-hot matrix or its transpose."""
    if is_vector(labels.shape):
        return labels.reshape(-1)
    if labels.ndim == 2 and labels.dtype.kind in "biuf" and ((labels == 0) | (labels == 1)).all():
        for axis in (1, 0):
            if (labels.sum(axis) == 1).all():
                return labels.argmax(axis)
    raise InputError(
        f"{name} has shape {list(labels.shape)} and is not one-hot; give one {noun} for each sample"
        + (f" or, {FOR_VALUES}" if noun == "label" else "")
    )


def number_classes(parts: list[np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """Return the labels of all sets as int64 from 0, in sorted order, and each class's name."""
    if any(map(np.iscomplexobj, parts)):
        raise InputError(f"the labels are complex; number the classes or, {FOR_VALUES}")
    y, names = _number(parts, "label")
    if len(names) < 2:
        raise InputError(f"every label is {names[0]!r}; give at least two classes")
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"the labels have {len(names):,} values, over the limit of {MAX_CLASSES:,} classes; "
            f"check that they are the labels or, {FOR_VALUES}"
        )
    return y, names


def match_classes(labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the number [m] that each of the ``labels`` has among the known classes ``names``."""
    places, given = _number([as_vector(labels, "it")], "label", any_values=True)
    exact = {name: number for number, name in enumerate(names)}
    by_value = {name_value(name): number for name, number in exact.items()}
    numbers = [exact.get(name, by_value.get(name_value(name))) for name in given]
    if None in numbers:
        known = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
        raise InputError(f"{given[numbers.index(None)]!r} is no class of this run; use {known}")
    return np.array(numbers, np.int64)[places]


def number_clients(parts: list[np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """Return all sets' client ids as int64 from 0, in sorted order, and each client's name."""
    client, names = _number(parts, "client id")
    if len(names) > MAX_CLIENTS:
        raise InputError(
            f"there are {len(names):,} client ids, over the limit of {MAX_CLIENTS:,}; merge some"
        )
    return client, names


def number_groups(groups: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the groups as int64 from 0, in sorted order, and each group's name."""
    return _number([groups], "group", any_values=True)


def name_value(name: str) -> float | str:
    """Return the number that a name spells, or else the name.

    So ``1`` and ``1.0`` are one class.
    """
    try:
        return float(name)
    except ValueError:
        return name


def _number(
    parts: list[np.ndarray], noun: str, *, any_values: bool = False
) -> tuple[np.ndarray, list[str]]:
    if len({part.dtype.kind in "biuf" for part in parts}) > 1:
        raise InputError(f"{noun}s are numbers in one set and text in another; make them alike")
    values = np.concatenate(parts)
    if values.dtype.kind in "biuf":
        missing = ~np.isfinite(values)
    elif values.dtype.kind in "OSUT":
        text = [v.decode() if isinstance(v, bytes) else str(v) for v in values.tolist()]
        missing = np.array([v is None or v != v for v in values.tolist()])
        values = np.char.strip(text)
        missing |= np.isin(values, _MISSING)
    else:
        raise InputError(f"{noun}s of type {values.dtype} cannot be read; use numbers or text")
    if missing.any():
        raise InputError(f"sample {missing.argmax()} (from 0) has no {noun}; give it one")
    distinct, numbers = np.unique(values, return_inverse=True)
    seldom_repeat = not any_values and 2 * len(distinct) > len(values)
    if values.dtype.kind == "f" and (distinct % 1).any() and seldom_repeat:
        raise InputError(
            f"the {noun}s, such as {distinct[distinct % 1 != 0][0]:g}, look like measurements; "
            + (f"group them into classes or, {FOR_VALUES}" if noun == "label" else "number them")
        )
    names = [str(value) for value in distinct.tolist()]
    if values.dtype.kind == "U":
        check_spelling(names, noun)
        if all(name.isdecimal() for name in names):
            order = sorted(range(len(names)), key=lambda place: int(names[place]))
            numbers, names = np.argsort(order)[numbers], [names[place] for place in order]
    return numbers.astype(np.int64), names
