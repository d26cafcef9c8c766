"""Shows progress bars on standard error."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


class Bar:
    """A progress bar over ``total`` rounds.

    If the output is not a terminal, it prints a line whenever its note changes.
    """

    def __init__(self, total: int, *, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._display = Progress(
            TextColumn("round"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            speed_estimate_period=600,
            disable=not (shown and self._console.is_terminal),
        )
        self._task = self._display.add_task("", total=total)
        self._note: str | None = None

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._display.disable:
            self._display.stop()

    def show(self, done: int, note: str) -> None:
        if self._note is None:
            self._display.reset(self._task, completed=done)  # resumed rounds say nothing of speed
        self._display.update(self._task, completed=done, description=note)
        if self._display.disable and note != self._note:
            task = self._display.tasks[0]
            left = f"  {task.time_remaining:.0f} s left" if task.time_remaining else ""
            self._console.print(f"round {done}/{task.total}  {note}{left}")
        self._note = note
