"""Holds the training loop, which calls the protocol, evaluates and saves."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from otaflsim.core.errors import Diverged, warn
from otaflsim.experiments.callbacks import Callback
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.lockstep import Turn
from otaflsim.experiments.model_tracker import ModelTracker
from otaflsim.experiments.mutation import MutationWatch
from otaflsim.experiments.record import Record
from otaflsim.experiments.store.history import History
from otaflsim.learning.runaway import RunawayWatch, runaway_warning
from otaflsim.links import costs

# Noise averages out over the rounds, so training tolerates a far larger NMSE than 1.
_RUINOUS_NMSE = 1e6


class Loop:
    """Trains a run from the state in its `Record` to its last round."""

    def __init__(
        self, experiment: Experiment, record: Record, callbacks: Sequence[Callback]
    ) -> None:
        self._record, self._trainer, self._checkpoint = record, record.trainer, record.checkpoint
        self._timetable, self._has_own_model = experiment.timetable, experiment.config.has_own_model
        self._plug_ins = MutationWatch(experiment.config)
        self._runaway = RunawayWatch(1 / (self._trainer.task.classes or 1))
        for row in self._checkpoint.history.rows:
            self._runaway.observe(row)
        self._is_changing = False
        self.models = ModelTracker(
            self._trainer,
            self._checkpoint,
            experiment.module,
            callbacks,
            is_own=self._has_own_model,
        )

    def run(
        self, show: Callable[[History], None]
    ) -> Generator[Turn, None, tuple[Literal["done", "diverged"], str]]:
        """Train to the end, and return the status with the reason for any early stop.

        This generator yields between rounds. It calls ``show`` after each round.
        """
        history, timetable = self._checkpoint.history, self._timetable
        try:
            while True:
                under_way, message = history.round, timetable.cost_reached(history)
                is_last = timetable.is_over(history)
                if not history.is_evaluated and (is_last or timetable.is_regular(history.round)):
                    self._evaluate()
                    if self._call_back() and not is_last:
                        message = f"stopped by a callback after round {history.round}"
                self._record.save_if_due()
                show(history)
                if (message := timetable.early_stop_message(history) or message) or is_last:
                    return "done", message
                under_way = history.round + 1
                self._step()
                yield Turn(self._trainer, self._checkpoint.state)
        except (KeyboardInterrupt, GeneratorExit):
            if not self._is_changing:
                self._record.save()
            raise
        except Diverged as error:
            remedy = error.remedy or _remedy(history)
            return "diverged", f"diverged in round {under_way}: {error}; {remedy}"

    def _step(self) -> None:
        before = self._checkpoint.state
        step = self._trainer.step(before)
        with self._changing():
            self._checkpoint.state = step.state
            self._checkpoint.history.add_round(step.metrics)
        self._record.note_round(before, step)
        self._plug_ins.after_round(is_last=self._timetable.is_over(self._checkpoint.history))

    def _evaluate(self) -> None:
        checkpoint, history = self._checkpoint, self._checkpoint.history
        parties, runaway = self._trainer.parties, self._runaway
        scores = self._trainer.evaluate(checkpoint.state)
        if self._has_own_model:
            parties.task.engine.check_leftovers()
        row = history.next_row(scores | costs.of_totals(history.totals, parties.link.epsilon))
        is_regular = self._timetable.is_regular(history.round)
        is_first_harm = runaway.harms(row) and not runaway.has_harmed
        row["runaway"] = runaway.observe(row) if is_regular else runaway.peek(row)
        with self._changing():
            history.add_row(row, regular=is_regular)
            self.models.note_scored()
            if is_regular and history.selected_round == history.round:
                checkpoint.select()
        if is_first_harm:
            warn(runaway_warning(history.round, parties.algorithm.runaway_advice))

    def _call_back(self) -> bool:
        with self._plug_ins.allowing_draws():
            try:
                return bool(self.models.callbacks) and self.models.call_back()
            except Exception:  # save first, so that a callback's error loses no rounds
                self._record.save()
                raise

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Mark the checkpoint as being changed, so that Ctrl-C does not save it half done."""
        self._is_changing = True
        yield
        self._is_changing = False


def _remedy(history: History) -> str:
    if (nmse := (history.latest | history.means).get("nmse", 0)) > _RUINOUS_NMSE:
        return f"the link's NMSE was {nmse:.1e}, so look at its noise and its deep fades first"
    return "try smaller step sizes or less noise"
