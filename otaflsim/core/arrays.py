"""Opens the named arrays of .npz, MATLAB and HDF5 files, and reads each only on demand."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.variable import CheckSize, Variable


@contextmanager
def open_variables(path: Path, check_size: CheckSize) -> Iterator[list[Variable]]:
    """Open a file and yield its arrays. Those in groups or structs have names like ``train/x``."""
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            yield [_npy(archive, member, check_size) for member in members]
        return
    import h5py

    from otaflsim.core.matlab import read_v5

    if path.suffix.lower() == ".mat" and not h5py.is_hdf5(path):
        yield list(read_v5(path, check_size))
    else:
        with h5py.File(path, "r") as file:
            names: list[str] = []
            file.visit(names.append)
            visible = (name for name in names if not name.startswith("#"))
            yield [variable for name in visible if (variable := _hdf5(name, file[name]))]


def _npy(archive: zipfile.ZipFile, member: str, check_size: CheckSize) -> Variable:
    name, npy = member.removesuffix(".npy"), np.lib.format
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)

    @cache
    def array() -> np.ndarray:
        if dtype.hasobject:
            raise InputError(
                f"{name} holds Python objects, which are never unpickled; save it as numbers, or "
                "as text with .astype(str)"
            )
        check_size((*shape, dtype.itemsize // 16) if dtype.itemsize > 16 else shape)
        with archive.open(member) as file:
            return npy.read_array(file)

    return Variable(name, shape, lambda index: array()[index])


def _hdf5(name: str, node: Any) -> Variable | None:
    """Return the array of an HDF5 node, or None for a group or a part of a sparse matrix."""
    import h5py

    from otaflsim.core.matlab import from_v73, is_v73, joined

    if is_v73(node):
        return from_v73(name, node)
    if not isinstance(node, h5py.Dataset) or is_v73(node.parent):
        return None
    return Variable(name, node.shape or (), lambda index: joined(node[index]))
