"""Keeps a run's record on disk, and decides where the run resumes and when it is saved."""

import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import pandas as pd

from otaflsim.core.errors import InputError, warn
from otaflsim.core.settings import Table
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.store.checkpoint import CHECKPOINT, Checkpoint
from otaflsim.experiments.store.description import Description
from otaflsim.experiments.store.folder import METRICS, PARTICIPATION, PRIVATE, Folder, versions
from otaflsim.protocols.base import Step
from otaflsim.protocols.state import RunState

CHECKPOINT_SECONDS = 60
LEAST_SECONDS = 1.0
"""The shortest time between saves.

A small model would otherwise spend a tenth of its time saving.
"""
# A save writes the whole history. These constants space the saves out as the history grows, so that
# a run's time stays linear in its rounds.
_ROWS_PER_UNSAVED_ROW, _WORK_PER_SAVE = 32, 20


class Record:
    """Holds and saves the progress of one run. Without a folder, it is kept only in memory."""

    def __init__(self, experiment: Experiment, out: Path | None, identity: Table | None) -> None:
        self._experiment, self._folder = experiment, None if out is None else Folder(out)
        self._identity = identity or (experiment.identity if self._folder else {})
        self.trainer = experiment.trainer(None if out is None else out / PRIVATE)
        self.checkpoint = Checkpoint(self.trainer.start, self.trainer.new_history())
        """The present state of the run, which `save` writes."""
        self.assumed = ""
        """A line on what the link simulates and what is ideal. It is empty until a client sends."""
        self._device = self.trainer.start.server["weights"].device
        self._convolution: str | None = None
        self._saved, self._saved_rows = _without_tensors(self.trainer.start), 0
        self._may_save = 0.0
        self._save_due = time.monotonic() + CHECKPOINT_SECONDS

    def locked(self, *, wait: bool) -> AbstractContextManager[None]:
        """Lock the folder. If another process holds it, either ``wait`` or raise `InputError`."""
        return self._folder.locked(wait=wait) if self._folder else nullcontext()

    def resume(self) -> None:
        """Load the folder's checkpoint, if it has one, and mark the folder as running."""
        folder, experiment, timetable = self._folder, self._experiment, self._experiment.timetable
        if folder is None:
            return
        manifest = folder.check(self._identity, experiment)
        if (folder.path / CHECKPOINT).exists():
            self.checkpoint = folder.checkpoint(self._device)
            self.trainer.limit_chunks(self.checkpoint.chunk_sizes)
            self._saved = _without_tensors(self.checkpoint.state)
            self._convolution = manifest.get("convolution")
            self.assumed = manifest.get("assumed", "")
        elif manifest.get("round"):
            warn(f"{folder.path} has lost its {CHECKPOINT}, so it is trained afresh")
        history = self.checkpoint.history
        check_rounds(folder, history.round, timetable.rounds)
        timetable.refuse_passed_cost(folder.path, history)
        folder.complete_identity(self._identity)
        is_whole = history.rows and (folder.path / METRICS).exists()
        is_over = timetable.is_over(history) or timetable.early_stop_message(history)
        if is_whole and is_over and has_entries(manifest, {"status": "done"} | timetable.length):
            folder.metrics()  # refuses a damaged table
            self._folder = None  # write nothing, so that the recorded versions and device stay true
            return
        if history.round and manifest["versions"] != versions():
            warn(
                f"{folder.path} was begun with other versions, {manifest['versions']}; "
                "the result may differ from an unbroken run's"
            )
        self._write_manifest("running", "")
        folder.write_config(experiment.table)
        if encoding := experiment.federation.encoding:
            Description.of(encoding, experiment.module).save(folder.path)

    def note_round(self, before: RunState, step: Step) -> None:
        """Delete the files that a round has replaced, and note its convolution and assumptions."""
        self.trainer.discard_files(before, step.state, self._saved)
        if route := self.trainer.task.engine.convolution:
            # A run that was resumed elsewhere may have taken both routes.
            self._convolution = route if self._convolution in (None, route) else "both"
        if not self.assumed and step.snr_db is not None:
            self.assumed = self.trainer.parties.link.stated_assumptions(step.snr_db)
            # Write the assumptions now. A run that resumes from a later checkpoint would not repeat
            # this round.
            self._write_manifest("running", "")

    def save_if_due(self) -> None:
        rows, now = len(self.checkpoint.history.rows), time.monotonic()
        has_enough_rows = _ROWS_PER_UNSAVED_ROW * (rows - self._saved_rows) >= rows
        if (has_enough_rows and now >= self._may_save) or now > self._save_due:
            self.save()

    def save(self, status: str = "running", message: str = "") -> None:
        """Write the checkpoint and the tables, and then the manifest that counts their rounds."""
        started, checkpoint = time.monotonic(), self.checkpoint
        checkpoint.chunk_sizes = self.trainer.shrunk_chunks() or checkpoint.chunk_sizes
        if self._folder:
            checkpoint.save(self._folder.path / CHECKPOINT)
            self._folder.write_table(METRICS, checkpoint.history.table())
            if checkpoint.state.rounds_sent:
                rounds = pd.DataFrame({"rounds": checkpoint.state.rounds_sent})
                self._folder.write_table(PARTICIPATION, rounds.reset_index(names="client"))
        self._saved = _without_tensors(checkpoint.state)
        self._write_manifest(status, message)
        self.trainer.prune_files(checkpoint.state)
        now = time.monotonic()
        self._saved_rows = len(checkpoint.history.rows)
        self._may_save = now + LEAST_SECONDS
        self._save_due = now + max(CHECKPOINT_SECONDS, _WORK_PER_SAVE * (now - started))

    def draw_curve(self) -> None:
        if self._folder and self.checkpoint.history.rows:
            from otaflsim.figures import run_summary

            run_summary(self.checkpoint.history.table(), self._folder.path / "learning-curve.png")

    def _write_manifest(self, status: str, message: str) -> None:
        if self._folder:
            self._folder.write_manifest(
                self._identity,
                status=status,
                message=message,
                round=self._saved.round,
                **self._experiment.timetable.length,
                device=str(self._device),
                convolution=self._convolution,
                assumed=self.assumed,
                data_checksum=self._experiment.federation.checksum,
            )


def _without_tensors(state: RunState) -> RunState:
    return RunState({}, state.round, state.visits, link_visits=state.link_visits)


def has_entries(manifest: Table, entries: Table) -> bool:
    return all(manifest.get(key) == value for key, value in entries.items())


def check_rounds(folder: Folder, done: int, wanted: int) -> None:
    """Refuse to end a run before a round that it has already passed."""
    if done > wanted:
        raise InputError(
            f"rounds: {folder.path} already holds {done} rounds, more than {wanted}; ask for at "
            "least as many, or choose another output folder"
        )
