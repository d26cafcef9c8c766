"""Measure a configured link against what theory predicts for it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otaflsim.validation.report import Report, validate

__all__ = ["Report", "validate"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.report"), name)
