"""Reads samples from a user's function."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.family import load_reference
from otaflsim.core.lazy import torch
from otaflsim.core.variable import Variable
from otaflsim.data.config import DataConfig
from otaflsim.data.readers.variables import from_variables
from otaflsim.data.source import Parts

_ORDERS = {2: ("x", "y"), 4: ("x_train", "y_train", "x_test", "y_test")}
_FORMS = "return (x, y), (x_train, y_train, x_test, y_test) or a dict of arrays"


def call_loader(reference: str, config: DataConfig, *, classes: bool = True) -> Parts:
    """Call the function that ``reference`` names, and read its arrays like those of a file."""
    function = load_reference(reference)
    try:
        arrays = function()
    except Exception as error:  # a user's function can raise anything
        problem = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"calling {reference} failed ({problem}); correct the function") from error
    if isinstance(arrays, tuple | list) and len(arrays) in _ORDERS:
        arrays = dict(zip(_ORDERS[len(arrays)], arrays, strict=True))
    if not isinstance(arrays, Mapping):
        raise InputError(f"{reference} returned a {type(arrays).__name__}; {_FORMS}")
    variables = [_variable(str(name), value) for name, value in arrays.items()]
    return from_variables(variables, config, classes=classes)


def _variable(name: str, value: Any) -> Variable:
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} is not one array; {_FORMS}") from None
    return Variable.of(name, array)
