"""Tracks the run's model, whose settings a user's callbacks may change between rounds."""

from collections.abc import Sequence

import torch

from otaflsim.core.errors import InputError, warn
from otaflsim.experiments.callbacks import (
    Callback,
    asks_to_stop,
    content,
    is_same,
    refusing_changes_to_copy,
    settings_hash,
)
from otaflsim.experiments.store.checkpoint import Checkpoint
from otaflsim.experiments.trainer import Trainer
from otaflsim.learning.cohort import State, Task
from otaflsim.learning.engine import Engine
from otaflsim.learning.engine.modules import moved, placed


class ModelTracker:
    """Calls the callbacks, and passes their changes to the model on to the trainer.

    It also remembers with which settings each row of metrics was scored.
    """

    def __init__(
        self,
        trainer: Trainer,
        checkpoint: Checkpoint,
        given: torch.nn.Module,
        callbacks: Sequence[Callback],
        *,
        is_own: bool,
    ) -> None:
        """Track the initial model ``given``.

        Callbacks can reach it only if it is the user's own.
        """
        self._trainer, self._checkpoint, self._given = trainer, checkpoint, given
        self.callbacks, self._is_own = callbacks, is_own
        self._settings = 0
        self._tasks: dict[int, Task] = {}
        """The present task, and those that scored a possible result, keyed by `settings_hash`."""
        if callbacks and is_own:
            self._note_settings()
        if checkpoint.changed_model is not None:
            self._repeat_changes()

    def call_back(self) -> bool:
        """Show the latest row to the callbacks, and return whether one asks to stop."""
        checkpoint, given, engine = self._checkpoint, self._given, self._trainer.task.engine
        model = self._copy_for_callbacks()
        before, weights = content(given) if self._is_own else None, engine.weights_of(given)
        with refusing_changes_to_copy(model, engine):
            stops = asks_to_stop(self.callbacks, checkpoint.history.latest, model)
        if self._is_own and ((after := content(given)) is None or after != before):
            scored = self._settings
            self._adopt()
            if after is not None:
                if checkpoint.scored_model is None:
                    checkpoint.scored_model = scored
                if checkpoint.selected and checkpoint.selected_model is None:
                    checkpoint.selected_model = scored
                checkpoint.changed_model = after
        # A callback may load the trained weights into the given module, which is harmless.
        harmless = weights, checkpoint.state.server["weights"]
        if not any(is_same(w, engine.weights_of(given)) for w in harmless):
            raise InputError(
                "callbacks: a callback changed the weights of the module given to run, but those "
                "are only the initial weights; to train on from other weights, start a new run "
                "from result.model"
            )
        return stops

    def note_scored(self) -> None:
        """Record that the present settings scored the latest row, if they have ever changed."""
        if self._checkpoint.scored_model is not None:
            self._checkpoint.scored_model = self._settings

    def results(self) -> tuple[torch.nn.Module | None, torch.nn.Module]:
        """Return `Result.model` and `Result.server_model`."""
        task = self._scored_task()
        model = self._model(self._checkpoint.chosen, task or self._trainer.task)
        return model if task and self._is_usable() else None, model

    def _scored_task(self) -> Task | None:
        """Return the task that scored the chosen weights, or None if its settings are lost."""
        if (wanted := self._checkpoint.chosen_model) is None:
            return self._trainer.task
        if (task := self._tasks.get(wanted)) and settings_hash(task.engine) == wanted:
            return task
        warn(
            "callbacks: the callbacks changed the model after the result's round was scored, so "
            "result.model is None; to use the weights, give result.server_model the settings of "
            "that round"
        )
        return None

    def _repeat_changes(self) -> None:
        """Restore the model's settings on resuming, by showing the callbacks the last row again.

        A checkpoint does not store the settings themselves.
        """
        asks_to_stop(self.callbacks, self._checkpoint.history.latest, self._copy_for_callbacks())
        if content(self._given) != self._checkpoint.changed_model:
            raise InputError(
                "callbacks: the callbacks changed the model before this run stopped, and they do "
                "not repeat that change when they see its last row again; compute each setting "
                "from row['round'], or train in a new folder"
            )
        self._adopt()

    def _adopt(self) -> None:
        task, weights = self._trainer.task, self._checkpoint.state.server["weights"]
        module, old = placed(self._given, weights.device, weights.dtype), task.engine
        new = Engine(module, compiled=old.compiled, sample=task.train[0].x[:2])
        if (new.layout, new.buffer_layout) != (old.layout, old.buffer_layout):
            raise InputError(
                "callbacks: a callback changed which weights train or which buffers the model "
                "keeps, and a run cannot follow that; start a new run from result.model instead"
            )
        self._trainer.adopt(new)
        self._note_settings()

    def _note_settings(self) -> None:
        wanted = self._settings, self._checkpoint.scored_model, self._checkpoint.selected_model
        self._settings = settings_hash(self._trainer.task.engine)
        self._tasks = {known: task for known, task in self._tasks.items() if known in wanted}
        self._tasks[self._settings] = self._trainer.task

    def _copy_for_callbacks(self) -> torch.nn.Module | None:
        server = self._checkpoint.state.server
        return self._model(server, self._trainer.task) if self._is_usable() else None

    def _model(self, server: State, task: Task) -> torch.nn.Module:
        module = self._trainer.parties.algorithm.model(dict(server), task)
        return moved(module, next(self._given.parameters()).device)

    def _is_usable(self) -> bool:
        return self._trainer.parties.algorithm.has_usable_model(self._trainer.task)
