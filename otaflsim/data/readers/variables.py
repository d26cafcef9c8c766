"""Reads samples from named arrays: finds the role of each array, and the rows to read."""

import math
import re
from functools import partial
from pathlib import Path

import numpy as np

from otaflsim.core.arrays import open_variables
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.variable import Variable
from otaflsim.data.config import DataConfig
from otaflsim.data.labels import FOR_VALUES, as_vector, is_vector
from otaflsim.data.layout import channels_first, sample_axes
from otaflsim.data.limits import check_size
from otaflsim.data.readers.cells import has_client_cells, join_cells
from otaflsim.data.readers.counters import refuse_sorted_features
from otaflsim.data.readers.names import USUAL, Role, choose, is_usual
from otaflsim.data.source import Part, Parts, Stored, blocks

_TEST_NAME = re.compile(r"(?<!la)test|^[xy]_?(te|ts|tst)$", re.IGNORECASE)
_NOUNS = {"y": "label", "client": "client id", "group": "group", "snr": "SNR"}


def read_variables(path: Path, config: DataConfig, *, classes: bool = True) -> Parts:
    """Read the samples of an .npz, MATLAB or HDF5 file."""
    remedy = "save it as HDF5, which MATLAB's -v7.3 is, and set data.max_samples"
    with open_variables(path, partial(check_size, remedy=remedy)) as variables:
        return from_variables(variables, config, classes=classes)


def from_variables(variables: list[Variable], config: DataConfig, *, classes: bool = True) -> Parts:
    """Read the training set and, if there is one, the test set.

    With ``classes=False`` the targets are continuous values.
    """
    roles: list[Role] = ["x", "y"]
    if config.partition == "natural":
        roles.append("client")
    if config.min_snr_db is not None:
        roles.append("snr")
    parts: Parts = {}
    unread = {variable.name for variable in variables if variable.shape not in ((), (1,), (1, 1))}
    is_autoencoder = False
    for part in ("train", "test"):
        is_grouped = part == "train" and config.group_key is not None
        found: dict[Role, Variable | None] = {
            role: _find(variables, role, part, config) for role in roles if role != "y"
        }
        if part == "test" and is_autoencoder and config.y_test_key is None:
            found["y"] = found["x"]
        else:
            found["y"] = _find(variables, "y", part, config)
        found["group"] = _find(variables, "group", part, config) if is_grouped else None
        chosen = {role: variable for role, variable in found.items() if variable is not None}
        if part == "test" and not chosen:
            _refuse_unread_test_set(unread, config)
            continue
        unread -= {variable.name for variable in chosen.values()}
        in_cells = has_client_cells(chosen, config)
        needed = [role for role in roles if not (in_cells and role == "client")]
        if missing := [role for role in needed if role not in chosen]:
            raise InputError(_missing(variables, missing[0], part, config))
        if part == "train":
            is_autoencoder = chosen["x"] is chosen["y"]
        if is_autoencoder and classes:
            raise InputError(
                f"{chosen['x'].name} has two roles, as inputs and as labels; correct the keys or, "
                f"{FOR_VALUES}"
            )
        distinct = [
            role for role in chosen if role in roles and not (is_autoencoder and role == "y")
        ]
        if len({chosen[role].name for role in distinct}) < len(distinct):
            raise InputError(f"one variable has two roles in the {part} set; correct the keys")
        if in_cells:
            parts[part] = _read(join_cells(chosen, config), config, classes, axis=0)
        else:
            parts[part] = _read(chosen, config, classes, config.sample_axis)
    return parts


def seeks_test_set(config: DataConfig) -> bool:
    """Return whether the user may expect to be scored on a test set that the file holds."""
    return config.test_fraction is None and not config.novel_classes


def _refuse_unread_test_set(unread: set[str], config: DataConfig) -> None:
    names = sorted(filter(_TEST_NAME.search, unread))
    if names and seeks_test_set(config):
        takes_keys = not (config.loader or config.name)
        remedy = "set data.x_test_key and y_test_key" if takes_keys else "name it x_test and y_test"
        otherwise = "remove it" if config.name else "set data.test_fraction to draw one"
        raise InputError(
            f"{', '.join(names[:4])} may be a test set, but would not be read; if it is one, "
            f"{remedy}; if not, {otherwise}"
        )


def _key(role: Role, part: Part) -> str:
    return f"{role}_key" if part == "train" else f"{role}_test_key"


def _find(variables: list[Variable], role: Role, part: Part, config: DataConfig) -> Variable | None:
    names = [variable.name for variable in variables]
    given = getattr(config, _key(role, part), None)
    if isinstance(given, tuple) and len(given) == 1:
        given = given[0]
    if isinstance(given, tuple) or (isinstance(given, int) and str(given) not in names):
        raise InputError(
            f"data.{_key(role, part)} lists or numbers columns, which only a table has; name one "
            f"whole variable, of {', '.join(names[:12])}"
        )
    index = choose(names, role, part, given, _key(role, part))
    if index is None:
        return None
    for_training = getattr(config, _key(role, "train"), None)
    if given is None and for_training is not None and not is_usual(for_training, role, "train"):
        raise InputError(
            f"it is unclear whether {names[index]} goes with {for_training}; "
            f"set data.{_key(role, part)}"
        )
    return variables[index]


def _missing(variables: list[Variable], role: Role, part: Part, config: DataConfig) -> str:
    name = USUAL[role][0] + ("" if part == "train" else "_test")
    present = ", ".join(f"{v.name} {list(v.shape)}" for v in variables[:12]) or "nothing"
    if role == "snr":
        remedy = "remove data.min_snr_db"
    elif config.loader or config.name:
        remedy = "give it that name"
    else:
        remedy = f"set data.{_key(role, part)} to its name"
    return f"has no variable {name}, but {present}; {remedy}"


def _read(
    chosen: dict[Role, Variable], config: DataConfig, classes: bool, axis: int | None
) -> Stored:
    """Read one set from its variables. ``axis`` is the inputs' sample axis, or None if unknown."""
    x = chosen["x"]
    if not x.shape:
        x.whole(check_size)  # an object has no shape, and reading it says why
    columns = {
        role: as_vector(variable.whole(check_size), variable.name, _NOUNS[role])
        for role, variable in chosen.items()
        if role != "x" and (classes or role != "y")
    }
    if not classes:
        axis, columns["y"] = _values(x, chosen["y"], config, axis)
    samples = len(columns["y"])
    for role, column in columns.items():
        if len(column) != samples:
            raise InputError(
                f"{chosen[role].name} has {len(column)} entries but {chosen['y'].name} {samples}; "
                "give one for each sample"
            )
    found = f"{x.name} has shape {list(x.shape)} and there are {samples} labels"
    axis, _ = sample_axes([x.shape], [(samples,)], axis, found)
    keep = np.ones(samples, bool) if "snr" not in columns else columns["snr"] >= config.min_snr_db
    if samples and not keep.any():
        raise InputError(f"the highest SNR is {columns['snr'].max():g} dB; lower data.min_snr_db")
    if config.max_samples is not None:
        rows = Key(0).child("max_samples").numpy().permutation(np.flatnonzero(keep))
        keep[rows[config.max_samples :]] = False
    kept = {role: column[keep] for role, column in columns.items()}
    inputs = channels_first(_read_rows(x, axis, keep), config)
    if classes and config.name is None and not config.allow_sorted_inputs:
        refuse_sorted_features(inputs, x.name, kept["y"])
    return Stored(inputs, kept["y"], kept.get("client"), group=kept.get("group"))


def _values(
    x: Variable, y: Variable, config: DataConfig, given: int | None
) -> tuple[int, np.ndarray]:
    """Return the axis of ``x`` that runs over the samples, and the targets [m, ...]."""
    values = y.whole(check_size)
    found = f"{x.name} has shape {list(x.shape)} and {y.name} {list(y.shape)}"
    # MATLAB's users keep samples in rows or in columns, and its vectors have two axes.
    if config.path is not None and config.path.suffix.lower() == ".mat":
        values = values.reshape(-1, 1) if is_vector(values.shape) else values
    elif given is None:
        given = 0
    axis, own = sample_axes([x.shape], [values.shape], given, found)
    return axis, np.moveaxis(values, own, 0)


def _read_rows(x: Variable, axis: int, keep: np.ndarray) -> np.ndarray:
    """Read the samples that ``keep`` marks, with the sample axis first.

    Only those samples have to fit in memory.
    """
    sample = x.shape[:axis] + x.shape[axis + 1 :]
    check_size((int(keep.sum()), *sample), "set data.max_samples")
    if keep.all():
        return np.moveaxis(x.whole(check_size), axis, 0)
    pieces = []
    for block in blocks(len(keep), math.prod(sample)):
        if keep[block].any():
            index = tuple(block if each == axis else slice(None) for each in range(len(x.shape)))
            pieces.append(np.moveaxis(x.read(index), axis, 0)[keep[block]])
    return np.concatenate(pieces)
