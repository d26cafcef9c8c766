"""What a recipe is, and the commonest kind: plots of one sweep."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.papers.request import Request


@dataclass(frozen=True)
class Outcome:
    files: list[Path]
    is_complete: bool = True
    """False if a run failed or diverged."""


@dataclass(frozen=True)
class Recipe(ABC):
    name: str
    description: str

    @abstractmethod
    def make(self, request: Request) -> Outcome:
        """Run what is not yet finished, and write the figure or table."""

    def refuse_cells(self, request: Request) -> None:
        if request.rows or request.columns:
            raise InputError(f"--row and --column choose a table's cells, but {self.name} has none")


@dataclass(frozen=True)
class Plots(Recipe):
    config: Table
    quick: Table
    plots: Mapping[str, Mapping[str, Any]]
    """The options of `otaflsim.figures.plot`, by the ending of each figure's name."""

    def make(self, request: Request) -> Outcome:
        from otaflsim.figures import plot

        self.refuse_cells(request)
        # A timing must not come from a run that was made under other conditions.
        is_timed = any("train_seconds" in options.values() for options in self.plots.values())
        flat = request.adapt(self.config, self.quick)
        results = request.sweep(self.name, flat, shares_runs=not is_timed).results()
        files = []
        for ending, options in self.plots.items():
            for suffix in (".png", ".pdf"):
                files.append(request.out / (request.stem(self.name + ending) + suffix))
                plot(results, out=files[-1], **options)
        return Outcome(files, bool((results["status"] == "done").all()))
