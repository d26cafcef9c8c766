"""The base class of recipes. A recipe runs one of a paper's experiments, and draws its result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from otaflsim.core.errors import InputError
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
        """Train the runs that are not yet finished, and write the figure or table."""

    def refuse_cells(self, request: Request) -> None:
        if request.rows or request.columns:
            raise InputError(f"--row and --column choose a table's cells, but {self.name} has none")
