"""Rearranges stored arrays as [samples, channels, ...]."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.data.config import DataConfig

Shape = tuple[int, ...]

_MAX_CHANNELS = 4


def sample_axes(
    inputs: Sequence[Shape], targets: Sequence[Shape], given: int | None, found: str
) -> tuple[int, int]:
    """Return the axis of the inputs and the axis of the targets that run over the samples.

    ``inputs`` and ``targets`` list the shapes of the pieces in which each is stored. The pieces may
    differ only along the sample axis. ``given`` is the user's ``data.sample_axis``. ``found``
    describes the shapes for an error message.
    """
    last, last_target = len(inputs[0]) - 1, len(targets[0]) - 1
    pairs = fitting_axes(inputs, targets)
    axes = sorted({axis for axis, _ in pairs})
    chosen = [axis for axis in axes if given in (None, axis, axis - last - 1)]
    if not axes:
        raise InputError(
            f"{found}, so no axis runs over the samples of both; give one target for each sample"
        )
    if len(chosen) != 1:
        problem = "fit along several axes" if given is None else f"do not fit along axis {given}"
        raise InputError(
            f"{found}, which {problem}; give one target for each sample, and set data.sample_axis "
            f"to {' or '.join(map(str, axes))} (axes count from 0), the inputs' axis of samples"
        )
    owns = [own for axis, own in pairs if axis == chosen[0]]
    # Square targets keep their samples where the inputs do.
    alike = last_target if 0 < chosen[0] == last else chosen[0]
    if len(owns) > 1 and alike not in owns:
        raise InputError(f"{found}, which fit in several ways; store the samples first in both")
    own = alike if alike in owns else owns[0]
    if given is None and len(set(targets)) == 1 and targets[0][own] < max(targets[0]):
        # This happens when a row is missing and both arrays have equally many columns.
        raise InputError(
            f"{found}, which leaves only {targets[0][own]} samples; give one target for each "
            f"sample or, if that is right, set data.sample_axis to {chosen[0]}"
        )
    return chosen[0], own


def fitting_axes(inputs: Sequence[Shape], targets: Sequence[Shape]) -> list[tuple[int, int]]:
    """Return every pair of axes that `sample_axes` could choose."""
    return [
        (axis, own)
        for axis, own in itertools.product(_free_axes(inputs), _free_axes(targets))
        if all(x[axis] == y[own] for x, y in zip(inputs, targets, strict=True))
    ]


def _free_axes(shapes: Sequence[Shape]) -> list[int]:
    """Return the axes along which arrays of these ``shapes`` can be concatenated."""
    return [
        axis
        for axis in range(len(shapes[0]))
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1
    ]


def channels_first(x: np.ndarray, config: DataConfig) -> np.ndarray:
    """Rearrange ``x`` [m, ...] as [m, features] or [m, channels, ...].

    Complex values become an I and a Q channel.
    """
    if x.dtype.kind not in "biufc":
        raise InputError(f"the inputs are of type {x.dtype}; store them as one array of numbers")
    if config.shape is not None:
        if math.prod(config.shape) != math.prod(x.shape[1:]):
            raise InputError(
                f"data.shape = {list(config.shape)} does not fit samples of shape "
                f"{list(x.shape[1:])}; correct it"
            )
        x = x.reshape(len(x), *config.shape)
    if x.ndim == 1:
        x = x[:, None]
    axis = _channel_axis(x.shape[1:], config.channel_axis)
    if axis is not None:
        x = np.moveaxis(x, axis + 1, 1)
    elif x.ndim > 2 or np.iscomplexobj(x):
        x = x[:, None]
    return np.concatenate([x.real, x.imag], axis=1) if np.iscomplexobj(x) else x


def _channel_axis(shape: Shape, given: int | None) -> int | None:
    """Return the channel axis of one sample, or None for a vector or a grey image."""
    if given is not None:
        if not -len(shape) <= given < len(shape):
            raise InputError(
                f"samples of shape {list(shape)} have no axis {given}; correct data.channel_axis"
            )
        return given % len(shape)
    short = [axis for axis in (0, len(shape) - 1) if shape[axis] <= _MAX_CHANNELS]
    if len(shape) == 1 or (len(shape) == 2 and not short):
        return None
    if len(short) != 1:
        raise InputError(
            f"it is unclear where samples of shape {list(shape)} keep their channels; "
            "set data.channel_axis to 0 for the first axis or -1 for the last"
        )
    return short[0]
