"""Chooses the best of a crossing's candidates, by their validation scores alone."""

import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.config import Config
from otaflsim.experiments.store.history import History
from otaflsim.experiments.sweeps.grids import MOST_STEPS
from otaflsim.experiments.sweeps.jobs import InvalidPoint, Job
from otaflsim.experiments.sweeps.points import Crossing, Point
from otaflsim.experiments.timetable import Timetable
from otaflsim.learning.objectives import merit

Planner = Callable[[list[Point]], list[Job]]


class Search:
    """The search among the candidates of one crossing. Without tuning, there is one candidate.

    A search stores nothing on disk. Its choice follows from the candidates' folders, so a resumed
    sweep or another shard makes the same choice.
    """

    def __init__(self, crossing: Crossing, jobs: list[Job]) -> None:
        self.crossing = crossing
        self.given = tuple(jobs)
        """The candidates of the grids as the user gave them."""
        self.jobs = list(jobs)
        """The given candidates, followed by those that were added beyond the grids' edges."""
        self._values = [list(grid.values) for grid in crossing.grids]
        self._closed: set[tuple[int, int]] = set()
        self._scores: dict[Path, float] = {}

    @property
    def is_tuned(self) -> bool:
        return bool(self.crossing.grids)

    def status(self) -> str:
        """Return the crossing's status.

        It fails if any candidate failed, as that might have won.
        """
        statuses = {job.status() for job in self.jobs}
        return next(s for s in ("pending", "failed", "done", "diverged") if s in statuses)

    def chosen(self) -> Job | None:
        """Return the winning job, or None if there is none yet. In a tie, the first wins."""
        if not self.is_tuned:
            return self.jobs[0]
        return max(self.jobs, key=self._merit) if self.status() == "done" else None

    def score(self, job: Job) -> float:
        """Return the validation score of a candidate, or NaN unless it is done."""
        if job.folder.path not in self._scores and job.status() == "done":
            self._scores[job.folder.path] = validation_score(job)
        return self._scores.get(job.folder.path, math.nan)

    def tried(self) -> dict[str, list[object]]:
        """Return the values of each grid, including those that were added."""
        pairs = zip(self.crossing.grids, self._values, strict=True)
        return {grid.key: sorted(values) if grid.has_edges else values for grid, values in pairs}

    def extend(self, plan: Planner) -> None:
        """Add candidates beyond the edges at which the best one lies, until some have to run."""
        while edges := [edge for edge in self._edges_of_best() if self._steps(*edge) < MOST_STEPS]:
            for index, side in edges:
                self._extend(index, side, plan)

    def left_at_edge(self) -> Table:
        """Return the best values that lie at an edge, although their keys allow more."""
        grids, values = self.crossing.grids, self._values
        edges = self._edges_of_best()
        return {grids[index].key: _edge(values[index], side) for index, side in edges}

    def _merit(self, job: Job) -> float:
        score = self.score(job)
        return -math.inf if math.isnan(score) else merit(headline_of(job), score)

    def _edges_of_best(self) -> Iterator[tuple[int, int]]:
        """Yield (grid index, side) for each extendable edge at which the best value lies."""
        if not self.is_tuned or not (best := self.chosen()):
            return
        for index, grid in enumerate(self.crossing.grids):
            for side in (-1, 1) if grid.has_edges else ():
                is_at_edge = best.point.choice[index] == _edge(self._values[index], side)
                if is_at_edge and (index, side) not in self._closed:
                    yield index, side

    def _steps(self, index: int, side: int) -> int:
        given = _edge(list(self.crossing.grids[index].values), side)
        return sum(side * (value - given) > 0 for value in self._values[index])

    def _extend(self, index: int, side: int, plan: Planner) -> None:
        grid, edge = self.crossing.grids[index], _edge(self._values[index], side)
        is_whole = isinstance(tables.read(self.jobs[0].point.config).get(grid.key), int)
        for value in grid.beyond(edge, side, self._steps(index, side) + 1, is_whole=is_whole):
            new = [[value] if place == index else own for place, own in enumerate(self._values)]
            with warnings.catch_warnings(action="ignore"):  # the given candidates have warned
                jobs = self._planned(new, plan)
            if jobs:
                self._values[index].append(value)
                self.jobs += jobs
                return
        self._closed.add((index, side))

    def _planned(self, values: list[list[Any]], plan: Planner) -> list[Job]:
        """Return the jobs of these values, or an empty list if the config refuses them."""
        try:
            points = list(self.crossing.points(values))
        except InputError:
            return []
        try:
            return plan(points)
        except InvalidPoint:
            return []


def _edge(values: list[Any], side: int) -> Any:
    return max(values) if side > 0 else min(values)


def headline_of(job: Job) -> str:
    assert isinstance(job.point.config, Config)
    return job.point.config.objective.headline


def validation_score(job: Job) -> float:
    """Return the validation score of a finished run, at the point where its test score is read.

    That is the last round, or the best round if ``patience`` is set. With ``stop_at``, the score is
    interpolated to the cost limit. The last round overshoots that limit, and a method with more
    expensive rounds would otherwise gain from it.
    """
    config, rows, headline = job.point.config, job.folder.metrics(), headline_of(job)
    assert isinstance(config, Config)
    scores = rows[f"{headline}_validation"].to_numpy(float)
    if config.patience:
        return float(max(scores, key=lambda score: merit(headline, score)))
    limits = config.stop_at.to_table() if config.stop_at else {}
    # Each limit was reached at this fraction of the way between the last two evaluations.
    shares = [np.interp(limit, rows[cost].iloc[-2:], [0, 1]) for cost, limit in limits.items()]
    return float(np.interp(min(shares, default=1), [0, 1], scores[-2:]))


def shortfall(job: Job) -> str:
    """Return a warning if a finished candidate ran out of rounds before the cost of ``stop_at``."""
    config = job.point.config
    if not isinstance(config, Config) or not config.stop_at or job.status() != "done":
        return ""
    last = job.folder.metrics().iloc[-1]
    history = History(int(last["round"]), totals=last.to_dict())
    return Timetable.of(config).shortfall(history, may_be_free=True)
