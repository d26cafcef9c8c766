"""MATLAB cell arrays in which ``X{k}`` and ``Y{k}`` hold the samples of client k."""

import math
from bisect import bisect_left

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.variable import Variable
from otaflsim.data.config import DataConfig
from otaflsim.data.labels import is_vector
from otaflsim.data.layout import Shape, fitting_axes, sample_axes
from otaflsim.data.limits import check_size
from otaflsim.data.readers.names import Role


def has_client_cells(chosen: dict[Role, Variable], config: DataConfig) -> bool:
    """Return whether the inputs and the targets are both cell arrays of arrays."""
    if not all(role in chosen and _holds_arrays(chosen[role]) for role in ("x", "y")):
        return False
    if config.partition != "natural":
        # MATLAB keeps a sequence in each cell, too.
        raise InputError(
            f"{chosen['x'].name} is a cell array of arrays; if each is a client's samples, set "
            'data.partition = "natural", and otherwise join them in MATLAB with cat'
        )
    return True


def join_cells(chosen: dict[Role, Variable], config: DataConfig) -> dict[Role, Variable]:
    """Join the cells of each variable into one array [m, ...], and add each sample's client id.

    Clients are numbered from 1, as their cells are, unless ``chosen`` has an id for each cell.
    """
    x, y = chosen["x"], chosen["y"]
    inputs, targets = x.cells(), y.cells()
    if len(inputs) != len(targets) or not (is_vector(x.shape) and is_vector(y.shape)):
        raise InputError(
            f"{x.name} has {list(x.shape)} cells and {y.name} {list(y.shape)}; give each a row of "
            "cells, one for each client"
        )
    check_size([sum(math.prod(cell.shape) for cell in inputs)])
    xs, ys = _arrays(inputs), _arrays(targets)
    if all(is_vector(own.shape) for own in ys):
        ys = [own.reshape(-1, 1) for own in ys]
    shapes = [own.shape for own in xs], [own.shape for own in ys]
    found = ", ".join(
        f"{cell.name} is {list(cell.shape)}"
        for at in sorted({0, _first_misfit(*shapes)})
        for cell in (inputs[at], targets[at])
    )
    axis, own_axis = sample_axes(*shapes, config.sample_axis, found)
    ids = np.arange(1, len(xs) + 1)
    if "client" in chosen and len(ids := chosen["client"].whole(check_size).ravel()) != len(xs):
        raise InputError(
            f"{chosen['client'].name} has {len(ids)} entries but {x.name} {len(xs)} cells; give "
            "an id for each cell, or none"
        )
    joined: dict[Role, Variable] = {
        **chosen,
        "x": Variable.of(x.name, np.concatenate([np.moveaxis(a, axis, 0) for a in xs])),
        "y": Variable.of(y.name, np.concatenate([np.moveaxis(a, own_axis, 0) for a in ys])),
        "client": Variable.of("client", np.repeat(ids, [own.shape[axis] for own in xs])),
    }
    for role in ("snr", "group"):
        if role in chosen and (cells := chosen[role].cells()):
            column = np.concatenate([own.ravel() for own in _arrays(cells)])
            joined[role] = Variable.of(chosen[role].name, column)
    return joined


def _holds_arrays(variable: Variable) -> bool:
    return any(math.prod(cell.shape) > 1 for cell in variable.cells())


def _arrays(cells: list[Variable]) -> list[np.ndarray]:
    """Read the cells as arrays with equally many axes. MATLAB drops a last axis of length one."""
    arrays = [cell.whole(check_size) for cell in cells]
    for cell, array in zip(cells, arrays, strict=True):
        if not array.size:
            raise InputError(f"{cell.name} is empty; give that client samples, or remove its cells")
        if (array.dtype.kind == "U") != (arrays[0].dtype.kind == "U"):
            raise InputError(f"{cell.name} and {cells[0].name} mix text and numbers; use one")
    axes = max(array.ndim for array in arrays)
    return [array.reshape(array.shape + (1,) * (axes - array.ndim)) for array in arrays]


def _first_misfit(inputs: list[Shape], targets: list[Shape]) -> int:
    """Return the index of the first cell whose shape does not fit the earlier ones, or 0."""
    counts = range(1, len(inputs) + 1)
    odd = bisect_left(counts, True, key=lambda n: not fitting_axes(inputs[:n], targets[:n]))
    return odd % len(inputs)
