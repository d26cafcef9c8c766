"""Heavy libraries, imported on first use, so that a config is checked without waiting for them.

A module that defines settings takes ``np`` and ``torch`` from here, starts with
``from __future__ import annotations``, and uses them inside functions only.

``lazy_loader.load`` does not serve here. It puts a stand-in into ``sys.modules``, which any walk
over the modules loads, and which other threads find half loaded on Python 3.11.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["np", "torch"]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        value = getattr(importlib.import_module(self._module), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import numpy as np
    import torch
else:
    np = _Deferred("numpy")
    torch = _Deferred("torch")
