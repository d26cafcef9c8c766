"""Converts the sources that `plot` is given to a list of paths and tables."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.figures.cells import Source
from otaflsim.figures.results import STATUSES


class HasMetrics(Protocol):
    """One run, as `run` and `load` return it. Without a ``status`` it is taken to be done."""

    @property
    def metrics(self) -> pd.DataFrame: ...


Sources: TypeAlias = (
    Source | HasMetrics | Sequence[Source | HasMetrics] | Mapping[Any, Source | HasMetrics]
)


def unpack(sources: Sources) -> tuple[list[Source], list[str]]:
    """Return the sources as a list, and the names that the user gave them, if any."""
    if isinstance(sources, Mapping):
        names = [str(name) for name in sources]
        if len(set(names)) < len(names):
            raise InputError(f"sources: two are named {max(names, key=names.count)!r}; rename one")
        return [_source(one, f"sources[{name!r}]") for name, one in sources.items()], names
    if isinstance(sources, str | pd.DataFrame) or not isinstance(sources, Iterable):
        return [_source(sources, "sources")], []
    return [_source(one, f"sources[{index}]") for index, one in enumerate(sources)], []


def _source(given: object, place: str) -> Source:
    if isinstance(given, str | pd.DataFrame):
        return given
    if isinstance(given, os.PathLike):
        return Path(given)
    table = getattr(given, "metrics", None)
    if not isinstance(table, pd.DataFrame):
        is_group = isinstance(given, list | tuple)
        raise InputError(
            f"{place}: is a {type(given).__name__}; give one result, folder, CSV file or DataFrame"
            + ". To average seeds, give their sweep" * is_group
        )
    if "seed" in table or "status" in table:
        return table
    # The table alone would let a diverged run pass for a finished one.
    status = getattr(given, "status", "done")
    return table.assign(seed="", status=status if status in STATUSES else "pending")
