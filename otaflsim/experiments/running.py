"""One experiment from start or checkpoint to finish."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
import torch

from otaflsim.core.errors import Diverged, InputError, warn
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.callbacks import (
    SCORED_MODEL,
    Callback,
    as_callbacks,
    asks_to_stop,
    content,
    is_same,
    keeping_copy,
    settings_of,
)
from otaflsim.experiments.checks import warn_of_unused_link
from otaflsim.experiments.config import Config, parse_run
from otaflsim.experiments.experiment import Clients, Experiment
from otaflsim.experiments.mutation import MutationWatch, leaving_unchanged
from otaflsim.experiments.progress import Bar
from otaflsim.experiments.stopping import orderly_termination
from otaflsim.experiments.store.checkpoint import CHECKPOINT, Checkpoint
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.description import Description
from otaflsim.experiments.store.folder import METRICS, PARTICIPATION, PRIVATE, Folder, versions
from otaflsim.experiments.store.history import History
from otaflsim.experiments.store.link_state import BOOKKEEPING, of_algorithm
from otaflsim.experiments.trainer import ROUNDS_SENT
from otaflsim.learning.cohort import State, Task
from otaflsim.learning.engine.modules import moved, placed
from otaflsim.learning.runaway import RunawayWatch, runaway_warning
from otaflsim.links import costs

CHECKPOINT_SECONDS = 60
# A save writes the whole history. These space the saves out as it grows, so a run stays linear.
_ROWS_PER_UNSAVED_ROW, _WORK_PER_SAVE = 32, 20
# Noise averages out over the rounds, so training tolerates a far larger NMSE than 1.
_RUINOUS_NMSE = 1e6
_CHANGED_MODEL = f"{BOOKKEEPING}changed_model"
"""The entry of the server's state that holds the `content` of a model that callbacks changed."""


@dataclass(frozen=True)
class Result:
    """What `run` returns."""

    metrics: pd.DataFrame
    """A row for each evaluation, as in ``metrics.csv``."""
    model: torch.nn.Module | None
    """The shared model: at the best validation score if there is validation data, else the
    last that was finite. It is None if the clients keep a part of it, as under ``fedper`` or
    ``local``; ``load(out).personalise(x, y)`` then gives a client's. It has the settings with which
    it was scored, and is None if callbacks have changed those beyond recall."""
    status: Literal["done", "diverged"]
    """``diverged`` if a value was not finite. A run that is stopped early is ``done``."""
    message: str
    """Why the run stopped early; empty if it did not."""
    assumed: str = ""
    """One line on the channel, the SNR and what was ideal; empty if nothing was sent."""
    server_model: torch.nn.Module | None = None
    """The network as the server holds it. Any part that clients keep is untrained here."""


def run(
    config: tables.Source = None,
    out: str | os.PathLike[str] | None = None,
    model: torch.nn.Module | None = None,
    clients: Clients | None = None,
    *,
    progress: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train one experiment.

    Args:
        config: the path of a TOML file, a dict of the same tables, or a `Config`.
        out: the run folder. A run found there is resumed, or extended to more rounds.
        model: any module that maps a batch to logits, predictions or (for MetaVers) embeddings,
            in place of ``[model]``. A copy is trained from its present weights, and returned on
            its device.
        clients: one ``(x_train, y_train, x_test, y_test)`` for each client, used as given, in
            place of ``[data]``.
        progress: show a progress bar.
        callbacks: functions ``f(row, model)``, called after each evaluation with copies of its
            metrics and of the present `Result.model`. One that returns True stops the run,
            which the same call can resume. One may change a setting of the ``model`` that was
            given, such as a dropout rate, and the later rounds follow it.

    Raises:
        InputError: the config, the data or the folder cannot be used. Nothing was changed.

    ```python
    import otaflsim

    result = otaflsim.run({"rounds": 20, "model": "mlp", "link": {"snr_db": 10}}, out="runs/mlp")
    result.metrics[["round", "accuracy", "nmse"]]
    ```
    """
    if out is not None:
        Folder(Path(out)).refuse_wrong()  # first, as its settings may be refused now
    if not isinstance(config, Config):
        config = parse_run(read_config(config))
    callbacks, folder = as_callbacks(callbacks), None if out is None else Path(out)
    experiment = Experiment.prepare(config, model, clients)
    result = train_with_bar(experiment, folder, shown=progress, callbacks=callbacks)
    if result.status == "diverged":
        warn(result.message)
    return result


def train_with_bar(
    experiment: Experiment, out: Path | None, *, shown: bool, callbacks: Sequence[Callback] = ()
) -> Result:
    """`train`, showing the round, the latest score and the time left."""
    warn_of_unused_link(experiment.config)
    with orderly_termination(), Bar(experiment.config.rounds, shown=shown) as bar:

        def show(history: History) -> None:
            bar.show(history.round, f"{history.headline} {history.latest[history.headline]:.3f}")

        return train(experiment, out, show, callbacks=callbacks)


def train(
    experiment: Experiment,
    out: Path | None,
    show: Callable[[History], None] = lambda _: None,
    *,
    in_sweep: bool = False,
    identity: Table | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train in the folder ``out``, or in memory alone. ``show`` is called after each round.

    A folder that another process holds is refused. A point ``in_sweep`` waits for it instead, and
    draws no learning curve.
    ``identity`` is the experiment's, as the sweep that named the folder found it.
    """
    session = _Session(experiment, None if out is None else Folder(out), identity)
    session.draws_curve = not in_sweep
    with session.folder.locked(wait=in_sweep) if session.folder else nullcontext():
        session.resume()
        with session.trainer.workers.torch_configured():
            return session.train(show, callbacks)


class _Session:
    """The progress of one run, and its record on disk."""

    def __init__(
        self, experiment: Experiment, folder: Folder | None, identity: Table | None
    ) -> None:
        self.experiment, self.config, self.folder = experiment, experiment.config, folder
        self.identity = identity or (experiment.identity if folder else {})
        self.trainer = experiment.trainer(None if folder is None else folder.path / PRIVATE)
        history = History(headline=self.config.objective.headline)
        self.state = Checkpoint(self.trainer.start(), history, {})
        self.device = self.state.server["weights"].device
        self.saved_rows, self.save_due = 0, time.monotonic() + CHECKPOINT_SECONDS
        self.saved_round, self.is_changing = 0, False
        self.runaway = RunawayWatch(1 / (self.trainer.task.classes or 1))
        self.convolution: str | None = None
        self.draws_curve = True
        self.assumed = ""
        self.settings = 0
        self.tasks: dict[int, Task] = {}
        """By their `settings_of`: the present task, and those whose rows may give the result."""

    def resume(self) -> None:
        if self.folder is None:
            return
        manifest = self.folder.check(self.identity, self.experiment)
        if (self.folder.path / CHECKPOINT).exists():
            self.state = self.folder.checkpoint(self.device)
            self.saved_round = self.state.history.round
            self.convolution = manifest.get("convolution")
            self.assumed = manifest.get("assumed", "")
            for row in self.state.history.rows:
                self.runaway.observe(row)
        elif manifest.get("round"):
            warn(f"{self.folder.path} has lost its {CHECKPOINT}, so it is trained afresh")
        check_rounds(self.folder, self.state.history.round, self.config.rounds)
        self.folder.complete_identity(self.identity)
        is_whole = self.state.history.rows and (self.folder.path / METRICS).exists()
        is_over = self.state.history.round == self.config.rounds or self._patience_lost()
        outcome = manifest.get("status"), manifest.get("rounds")
        if is_whole and is_over and outcome == ("done", self.config.rounds):
            self.folder.metrics()  # refuses a damaged table
            self.folder = None  # its record of versions and device stays true
            return
        if self.state.history.round and manifest["versions"] != versions():
            warn(
                f"{self.folder.path} was begun with other versions, {manifest['versions']}; "
                "the result may differ from an unbroken run's"
            )
        self._write_manifest("running", "")
        self.folder.write_config(self.experiment.table)
        if encoding := self.experiment.federation.encoding:
            Description.of(encoding, self.experiment.module).save(self.folder.path)

    def train(self, show: Callable[[History], None], callbacks: Sequence[Callback]) -> Result:
        history = self.state.history
        status: Literal["done", "diverged"] = "done"
        plug_ins = MutationWatch(self.config)
        if callbacks and self.config.has_own_model:
            self._note_settings()
        if _CHANGED_MODEL in self.state.server:
            self._repeat_changes(callbacks)
        try:
            while True:
                under_way, message = history.round, ""
                is_last = history.round == self.config.rounds
                if not history.is_evaluated and (is_last or self._is_regular()):
                    self._evaluate()
                    with plug_ins.allowing_draws():
                        stops = bool(callbacks) and self._call_back(callbacks)
                    if stops and not is_last:
                        message = f"stopped by a callback after round {history.round}"
                if self._should_save():
                    self._save()
                show(history)
                if (message := self._patience_lost() or message) or is_last:
                    break
                under_way = history.round + 1
                self._step()
                plug_ins.after_round(is_last=history.round == self.config.rounds)
        except KeyboardInterrupt:
            if not self.is_changing:
                self._save()
            raise
        except Diverged as error:
            status = "diverged"
            message = f"diverged in round {under_way}: {error}; {error.remedy or self._remedy()}"
        if history.round and not self.state.server.get(ROUNDS_SENT, torch.ones(1)).any():
            warn("link.scheduling: picked nobody in any round, so nothing was learnt; loosen it")
        self._finish(status, message)
        metrics = with_noise_noted(history.table(), self.experiment.table)
        task = self._scored_task()
        model = self._model(self.state.chosen, task)
        usable = model if task and self._has_usable_model() else None
        return Result(metrics, usable, status, message, self.assumed, model)

    def _scored_task(self) -> Task | None:
        """Return the task that scored the chosen weights, unless its settings are gone."""
        if SCORED_MODEL not in self.state.chosen:
            return self.trainer.task
        wanted = int(self.state.chosen[SCORED_MODEL])
        if (task := self.tasks.get(wanted)) and settings_of(task.engine) == wanted:
            return task
        warn(
            "callbacks: they changed the model after the result's round was scored, so "
            "result.model is None; give result.server_model the settings of that round"
        )
        return None

    def _call_back(self, callbacks: Sequence[Callback]) -> bool:
        given, is_own = self.experiment.module, self.config.has_own_model
        server, engine = self.state.server, self.trainer.engine
        try:
            model = self._model(server) if self._has_usable_model() else None
            before, weights = content(given) if is_own else None, engine.weights_of(given)
            with keeping_copy(model, engine):
                stops = asks_to_stop(callbacks, self.state.history.latest, model)
            if is_own and ((after := content(given)) is None or after != before):
                scored = {SCORED_MODEL: torch.tensor(self.settings)}
                self._adopt()
                if after is not None:
                    self.state.server = scored | server | {_CHANGED_MODEL: torch.tensor(after)}
                    self.state.selected = self.state.selected and scored | self.state.selected
            # Loading the trained weights into it is harmless.
            if not any(is_same(w, engine.weights_of(given)) for w in (weights, server["weights"])):
                raise InputError(
                    "callbacks: one changed the weights of the module given to run, which only "
                    "start the training; start a new run from result.model for that"
                )
            return stops
        except Exception:  # a slip in a callback costs no rounds
            self._save()
            raise

    def _adopt(self) -> None:
        dtype = self.state.server["weights"].dtype
        self.trainer.adopt(placed(self.experiment.module, self.device, dtype))
        self._note_settings()

    def _note_settings(self) -> None:
        states = self.state.server, self.state.selected
        wanted = {self.settings, *(int(s[SCORED_MODEL]) for s in states if SCORED_MODEL in s)}
        self.settings = settings_of(self.trainer.engine)
        self.tasks = {known: task for known, task in self.tasks.items() if known in wanted}
        self.tasks[self.settings] = self.trainer.task

    def _repeat_changes(self, callbacks: Sequence[Callback]) -> None:
        """A checkpoint holds no settings, so the callbacks see its last row once more."""
        server, wanted = self.state.server, int(self.state.server[_CHANGED_MODEL])
        model = self._model(server) if self._has_usable_model() else None
        asks_to_stop(callbacks, self.state.history.latest, model)
        if content(self.experiment.module) != wanted:
            raise InputError(
                "callbacks: they changed the model before this run stopped, and do not repeat that "
                "for its last row; compute each setting from row['round'], or train in a new folder"
            )
        self._adopt()

    def _step(self) -> None:
        before, history = self.state.server, self.state.history
        with leaving_unchanged(before):
            after, measured = self.trainer.step(before, history.round)
        with self._changing():
            self.state.server = after
            history.add_round(measured)
        for store in self.trainer.stores:
            store.discard(before, after, self.saved_round)
        self._note_convolution()
        if not self.assumed and self.trainer.snr_db is not None:
            self.assumed = self.config.link.stated_assumptions(self.trainer.snr_db)
            if self.folder:  # before any checkpoint from which this round could not be repeated
                self._write_manifest("running", "")

    def _note_convolution(self) -> None:
        """A run that was resumed elsewhere may have taken both routes."""
        if route := self.trainer.engine.convolution:
            self.convolution = route if self.convolution in (None, route) else "both"

    def _remedy(self) -> str:
        history = self.state.history
        if (nmse := (history.latest | history.means).get("nmse", 0)) > _RUINOUS_NMSE:
            return f"the link's NMSE was {nmse:.1e}, so look at its noise and its deep fades first"
        return "try smaller step sizes or less noise"

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Marks the state as half changed, and unfit to save, if Ctrl-C arrives within."""
        self.is_changing = True
        yield
        self.is_changing = False

    def _is_regular(self) -> bool:
        return self.state.history.round % self.config.eval_every == 0

    def _should_save(self) -> bool:
        rows = len(self.state.history.rows)
        has_enough_rows = _ROWS_PER_UNSAVED_ROW * (rows - self.saved_rows) >= rows
        return has_enough_rows or time.monotonic() > self.save_due

    def _evaluate(self) -> None:
        server, history = self.state.server, self.state.history
        with leaving_unchanged(server):
            evaluated = self.trainer.evaluate(server, history.round)
        if self.config.has_own_model:
            self.trainer.engine.check_leftovers()
        scored = {SCORED_MODEL: torch.tensor(self.settings)} if SCORED_MODEL in server else {}
        row = history.next_row(
            evaluated | costs.of_totals(history.totals, self.config.link.epsilon)
        )
        is_regular = self._is_regular()
        is_first_harm = self.runaway.harms(row) and not self.runaway.has_harmed
        row["runaway"] = self.runaway.observe(row) if is_regular else self.runaway.peek(row)
        with self._changing():
            history.add_row(row, regular=is_regular)
            self.state.server = server | scored
            if is_regular and history.selected_round == history.round:
                self.state.selected = {
                    name: server[name] for name in ("weights", "buffers")
                } | scored
        if is_first_harm:
            warn(runaway_warning(history.round, self.trainer.algorithm.runaway_advice))

    def _patience_lost(self) -> str:
        patience, history = self.config.patience, self.state.history
        if (
            patience
            and history.setbacks(drops_only=self.config.patience_counts == "drops") >= patience
        ):
            score, best = history.headline.removeprefix("test_"), history.selected_round
            return f"stopped early: no better validation {score} since round {best}"
        return ""

    def _model(self, server: State, task: Task | None = None) -> torch.nn.Module:
        module = self.trainer.algorithm.model(of_algorithm(server), task or self.trainer.task)
        return moved(module, next(self.experiment.module.parameters()).device)

    def _has_usable_model(self) -> bool:
        return self.trainer.algorithm.has_usable_model(self.trainer.task)

    def _save(self, status: str = "running", message: str = "") -> None:
        started = time.monotonic()
        if self.folder is not None:
            self.state.save(self.folder.path / CHECKPOINT)
            self.folder.write_table(METRICS, self.state.history.table())
            if ROUNDS_SENT in self.state.server:
                rounds = pd.DataFrame({"rounds": self.state.server[ROUNDS_SENT].tolist()})
                self.folder.write_table(PARTICIPATION, rounds.reset_index(names="client"))
        self.saved_round = self.state.history.round
        if self.folder is not None:
            self._write_manifest(status, message)
        for store in self.trainer.stores:
            store.prune(self.state.server)
        now = time.monotonic()
        self.saved_rows = len(self.state.history.rows)
        self.save_due = now + max(CHECKPOINT_SECONDS, _WORK_PER_SAVE * (now - started))

    def _finish(self, status: str, message: str) -> None:
        if self.folder is not None and self.state.history.rows and self.draws_curve:
            from otaflsim.figures import run_summary

            run_summary(self.state.history.table(), self.folder.path / "learning-curve.png")
        self._save(status, message)

    def _write_manifest(self, status: str, message: str) -> None:
        assert self.folder is not None
        self.folder.write_manifest(
            self.identity,
            status=status,
            message=message,
            round=self.saved_round,
            rounds=self.config.rounds,
            device=str(self.device),
            convolution=self.convolution,
            assumed=self.assumed,
            data_checksum=self.experiment.federation.checksum,
        )


def with_noise_noted(metrics: pd.DataFrame, table: Table) -> pd.DataFrame:
    """`plot` warns of the energy of a run whose config ``table`` fixes σ_g."""
    if tables.flatten(table).get("link.sigma_g") is not None:
        metrics.attrs["fixed_sigma_g"] = [""]
    return metrics


def check_rounds(folder: Folder, done: int, wanted: int) -> None:
    """Refuse to end a run before a round that it has already passed."""
    if done > wanted:
        raise InputError(
            f"rounds: {folder.path} already holds {done} rounds, more than {wanted}; "
            "ask for at least as many, or choose another output folder"
        )
