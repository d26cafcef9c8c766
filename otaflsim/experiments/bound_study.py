"""The import path of `otaflsim.papers.bound_study` in copies of release 0.1.0's study."""

import importlib


def __getattr__(name: str) -> object:
    if name not in ("Point", "run_study"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("otaflsim.papers.bound_study"), name)
