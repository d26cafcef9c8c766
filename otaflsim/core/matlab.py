"""Reads MATLAB's variables in the same form from every version of its files.

A variable that cannot be read raises an error only when it is asked for, so the others stay usable.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy.io import matlab
from scipy.sparse import csc_array, issparse

from otaflsim.core.errors import InputError
from otaflsim.core.variable import CheckSize, Index, Variable

_OBJECT = (
    "is a MATLAB object, such as a categorical, string or table; save it through cellstr, double "
    "or table2array"
)
_STRUCT = "is a struct within a cell; save its fields as cell arrays, or as a struct array"


def read_v5(path: Path, check_size: CheckSize) -> Iterator[Variable]:
    """Yield the variables of a file of v4 to v7, with a struct's fields as ``name/field``."""
    with path.open("rb") as file:
        # scipy lists no file that holds an object, and names every object "None".
        is_v4 = matlab.matfile_version(file)[0] == 0
        pieces = [file] if is_v4 else [one for name, one in matlab.varmats_from_mat(file) if name]
        for piece in pieces:
            listed = []
            with suppress(TypeError):  # an object has no shape
                listed = matlab.whosmat(piece)
            for _, shape, kind in listed:
                if kind != "sparse":
                    check_size(shape)
            for name, value in matlab.loadmat(piece).items():
                if not name.startswith("__"):
                    yield from _fields(name, value)
            piece.close()


def is_v73(node: Any) -> bool:
    """Return whether MATLAB stored one variable as this HDF5 data set or group."""
    if isinstance(node, h5py.Dataset):
        # The field of a struct array has no class of its own.
        in_struct = node.dtype == h5py.ref_dtype and "MATLAB_class" in node.parent.attrs
        return "MATLAB_class" in node.attrs or in_struct
    return "MATLAB_sparse" in node.attrs


def from_v73(name: str, node: Any) -> Variable:
    """Return the variable of a v7.3 node.

    MATLAB writes columns first, so HDF5 sees the axes reversed.
    """
    attributes = dict(node.attrs)
    if "MATLAB_object_decode" in attributes:
        return _refused(name, _OBJECT)
    if "MATLAB_sparse" in attributes:
        shape = int(attributes["MATLAB_sparse"]), len(node["jc"]) - 1
        return Variable(name, shape, lambda index: _sparse(node, shape)[index].toarray())
    if isinstance(node, h5py.Group):
        return _refused(name, _STRUCT)
    if attributes.get("MATLAB_empty"):  # its values are then its shape
        return Variable.of(name, np.empty((0, 0)))
    if attributes.get("MATLAB_class") == b"char":
        rows = np.atleast_2d(node[()].T)
        return Variable.of(name, np.array(["".join(map(chr, row)) for row in rows]))
    if node.dtype == h5py.ref_dtype:
        return _cell_array(
            name, node.shape[::-1], lambda: (node.file[at] for at in node[()].flat), from_v73
        )
    return Variable(name, node.shape[::-1], lambda index: joined(node[index[::-1]].T))


def joined(values: Any) -> np.ndarray:
    """Return ``values`` as an array, with (real, imag) records joined into complex numbers.

    HDF5 has no complex type, so it stores them as such records.
    """
    values = np.asarray(values)
    is_complex = values.dtype.names == ("real", "imag")
    return values["real"] + 1j * values["imag"] if is_complex else values


def _sparse(group: Any, shape: tuple[int, int]) -> csc_array:
    if "data" not in group:
        return csc_array(shape)
    return csc_array((joined(group["data"]), group["ir"][()], group["jc"][()]), shape)


def _fields(name: str, value: Any) -> Iterator[Variable]:
    if isinstance(value, matlab.MatlabOpaque):
        yield _from_v5(value.item(0)[0].decode() if name == "None" else name, value)
    elif isinstance(value, np.ndarray) and value.dtype.names:
        for field in value.dtype.names:
            # A field of a struct array is read like a cell array.
            own = value[field].item() if value.size == 1 else value[field]
            yield from _fields(f"{name}/{field}", own)
    else:
        yield _from_v5(name, value)


def _from_v5(name: str, value: Any) -> Variable:
    if issparse(value):
        return Variable(name, value.shape, lambda index: value.tocsr()[index].toarray())
    if isinstance(value, matlab.MatlabOpaque) or not isinstance(value, np.ndarray):
        return _refused(name, _OBJECT)
    if value.dtype.names:
        return _refused(name, _STRUCT)
    if value.dtype.kind == "O":
        return _cell_array(name, value.shape, lambda: value.T.flat, _from_v5)
    return Variable.of(name, value)


def _cell_array(
    name: str,
    shape: tuple[int, ...],
    contents: Callable[[], Iterator[Any]],
    convert: Callable[[str, Any], Variable],
) -> Variable:
    """Return the variable of a cell array.

    If its cells hold words or single numbers, it can also be read as a plain array.
    """

    def each() -> Iterator[Variable]:
        return (convert(f"{name}{{{at}}}", cell) for at, cell in enumerate(contents(), 1))

    def item(cell: Variable) -> Any:
        if 0 in cell.shape:
            raise InputError(f"{cell.name} is empty; fill it, or remove its sample")
        if math.prod(cell.shape) > 1:
            raise InputError(f"{name} is a cell array of arrays; join them in MATLAB with cat")
        return cell.whole(lambda shape: None).item()

    array = cache(lambda: np.array([item(cell) for cell in each()]).reshape(shape, order="F"))
    return Variable(name, shape, lambda index: array()[index], lambda: list(each()))


def _refused(name: str, problem: str) -> Variable:
    def read(index: Index) -> np.ndarray:
        raise InputError(f"{name} {problem}")

    return Variable(name, (), read)
