"""The import path that release 0.1.0 gave to `otaflsim.validation`."""

import importlib


def __getattr__(name: str) -> object:
    if name not in ("Report", "validate"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("otaflsim.validation"), name)
