"""Reports the progress of a sweep's jobs, and warns about their outcomes."""

from collections.abc import Callable, Iterable
from pathlib import Path

from otaflsim.core.errors import warn
from otaflsim.experiments.progress import Bar
from otaflsim.experiments.sweeps.jobs import Job
from otaflsim.experiments.sweeps.tuning import Search, shortfall


class BarMonitor:
    """Shows one bar over the rounds of all jobs, and calls ``between`` after each but the last.

    The warnings of a tuning candidate are kept in ``held``, by its folder, because they matter only
    if it wins.
    """

    def __init__(
        self,
        bar: Bar,
        share: list[Job],
        todo: list[Job],
        between: Callable[[], None],
        held: dict[Path, list[str]],
    ) -> None:
        self._between, self._held = between, held
        self._bar, self._points, self._left = bar, len(share), len(todo)
        self._rounds = {job.folder.path: job.rounds_done() for job in todo}
        self._done = sum(self._rounds.get(job.folder.path, job.rounds) for job in share)
        self._show()

    def advanced(self, job: Job, rounds: int) -> None:
        self._done += rounds - self._rounds[job.folder.path]
        self._rounds[job.folder.path] = rounds
        self._show()

    def finished(self, job: Job, warned: Iterable[str]) -> None:
        self._left -= 1
        self.advanced(job, job.rounds)
        self._held[job.folder.path] = warned = list(warned)
        for message in () if job.point.choice else warned:
            _warn(job.point, message)
        if self._left:
            self._between()

    def _show(self) -> None:
        self._bar.show(self._done, f"{self._points - self._left} of {self._points} points")


def warn_of_outcome(search: Search, held: dict[Path, list[str]]) -> None:
    """Warn of what went wrong at a point. ``held`` is what a `BarMonitor` kept back."""
    status, chosen = search.status(), search.chosen()
    if search.is_tuned and chosen:
        for message in held.get(chosen.folder.path, ()):
            _warn(chosen.point, message)
        # Such a candidate spent less than its rivals, and may have lost for that reason alone.
        for job in search.jobs:
            if job is not chosen and (message := shortfall(job)):
                _warn(job.point, f"{message}, since this candidate might then win")
        for key, value in search.left_at_edge().items():
            problem = f"the best value, {value:g}, is still at the edge of the extended grid"
            _warn(search.crossing, f"tune.{key}: {problem}; move the grid that way")
    elif status == "diverged" and search.is_tuned:
        _warn(search.crossing, "every candidate diverged; give [tune] smaller step sizes")
    else:
        for job in search.jobs:
            if (own := job.status()) == "failed" or own == status == "diverged":
                message = job.folder.manifest()["message"]
                _warn(job.point, message if message.startswith(own) else f"{own}: {message}")


def _warn(point: object, message: str) -> None:
    warn(f"point {point}: {message}" if str(point) else message)
