"""Chooses linear or logarithmic axes from the numbers that they show, and sets their limits."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatterSciNotation, MaxNLocator
from numpy.typing import ArrayLike

from otaflsim.core.errors import InputError
from otaflsim.figures.display import Limits


def finite(values: ArrayLike) -> np.ndarray:
    """Return the finite entries of ``values``, flattened."""
    array = np.asarray(values, dtype=float).ravel()
    return array[np.isfinite(array)]


def is_wide(values: ArrayLike, ratio: float = 50) -> bool:
    """Return whether no value is negative, and the positive ones span more than ``ratio``."""
    array = finite(values)
    positive = array[array > 0]
    return len(positive) > 1 and array.min() >= 0 and positive.max() / ratio > positive.min()


def is_log(log: str, axis: str, values: ArrayLike, *, automatic: bool) -> bool:
    """Return whether ``axis`` ("x" or "y") is logarithmic. ``automatic`` decides under "auto"."""
    if log == "auto":
        return automatic
    array = finite(values)
    if axis in log and ((array < 0).any() or not (array > 0).any()):
        raise InputError(f"--log {log}: the {axis} values are not positive; use --log none")
    return axis in log


def set_limits(ax: Axes, axis: str, limits: Limits | None, values: ArrayLike) -> None:
    """Give the ``"x"`` or ``"y"`` axis the limits that a user asked for."""
    if limits is not None:
        is_log = getattr(ax, f"get_{axis}scale")() == "log"
        check_limits(f"--{axis}lim", limits, values, is_log=is_log)
        getattr(ax, f"set_{axis}lim")(*limits)


def check_limits(option: str, limits: Limits, values: ArrayLike, *, is_log: bool) -> None:
    """Refuse limits that a logarithm cannot take, or that leave nothing to see."""
    array, (low, high) = finite(values), limits
    if is_log and any(end is not None and end <= 0 for end in limits):
        raise InputError(f"{option}: this axis is logarithmic; give limits over 0, or --log none")
    if len(array) and (
        (low is not None and low > array.max()) or (high is not None and high < array.min())
    ):
        raise InputError(
            f"{option}: these limits leave out all the numbers, which run from {array.min():.3g} "
            f"to {array.max():.3g}; give limits in the unit that is shown"
        )


def set_log(ax: Axes, axis: str, values: ArrayLike) -> None:
    """Make an axis logarithmic. If zero is among the values, it gets a linear stretch."""
    array = finite(values)
    set_scale = ax.set_xscale if axis == "x" else ax.set_yscale
    if (array > 0).all():
        set_scale("log")
        thin_labels(ax, axis)
    else:
        decade = 10 ** np.floor(np.log10(array[array > 0].min()))
        set_scale("symlog", linthresh=decade, linscale=0.7)


def thin_labels(ax: Axes, axis: str) -> None:
    """Keep the labels of a short logarithmic x axis from running into each other."""
    if axis == "x":
        ax.xaxis.set_minor_formatter(LogFormatterSciNotation(minor_thresholds=(0, 0.4)))


def label_swept_values(ax: Axes, values: ArrayLike) -> None:
    """Label a logarithmic x axis at its values, if it passes too few powers of ten to be read."""
    swept = np.unique(finite(values))
    if len(swept) < 2 or swept[0] <= 0:
        return
    decades = np.log10(swept)
    if np.floor(decades[-1]) <= np.ceil(decades[0]):
        is_roomy = np.diff(decades).min() > np.ptp(decades) / 8
        ticks = swept if is_roomy else swept[[0, -1]]
        ax.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
        ax.set_xticks([], minor=True)


def whole_numbers() -> MaxNLocator:
    """Return a tick locator that uses only whole numbers."""
    return MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
