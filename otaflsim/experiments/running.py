"""Runs one experiment from start to finish: it parses, checks, prepares, trains and stores."""

import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
import torch

from otaflsim.core.errors import warn
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.callbacks import Callback, as_callbacks
from otaflsim.experiments.checks import warn_of_unused_link
from otaflsim.experiments.config import Config, parse_run
from otaflsim.experiments.experiment import Clients, Experiment
from otaflsim.experiments.lockstep import Turn, Turns, in_lockstep
from otaflsim.experiments.loop import Loop
from otaflsim.experiments.progress import Bar
from otaflsim.experiments.record import Record
from otaflsim.experiments.stopping import orderly_termination
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.store.history import History

_NOBODY = (
    "link.scheduling: the scheduler picked nobody in any round, so nothing was learnt; make "
    "it less strict"
)
_NOBODY_IN_TIME = (
    "no client sent in any round, so nothing was learnt; loosen whichever of "
    "protocol.deadline_seconds, devices.battery_joules, link.downlink and link.scheduling is set"
)


@dataclass(frozen=True)
class Result:
    """The metrics and the trained model of one experiment, which `run` returns."""

    metrics: pd.DataFrame
    """The metrics, with one row for each evaluation, as in ``metrics.csv``."""
    model: torch.nn.Module | None
    """The trained model that the clients share.

    With validation data, it is the model with the best validation score. Otherwise it is the last
    model that was finite. It has the settings with which it was scored.

    It is None if the clients keep a part of the model to themselves, as under ``fedper`` or
    ``local``. ``load(out).personalise(x, y)`` then gives a client's model. It is also None if
    callbacks have changed the model's settings and the earlier ones cannot be restored.
    """
    status: Literal["done", "diverged"]
    """``diverged`` if a value was not finite, and otherwise ``done``, even after an early stop."""
    message: str
    """The reason why the run stopped early. It is empty if the run did not."""
    assumed: str = ""
    """One line that states the channel, the SNR and what was ideal.

    It is empty if no client sent.
    """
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
    """Train one experiment, and return its metrics and its model.

    Args:
        config: the path of a TOML file, a dict of the same tables, or a `Config`.
        out: the folder for the results. If it holds this run already, the run is resumed, or
            extended to more rounds.
        model: a network to use in place of ``[model]``. It can be any module that maps a batch to
            logits, to predictions or (for MetaVers) to embeddings. A copy is trained from its
            present weights, and is returned on the module's device.
        clients: data to use in place of ``[data]``, as one ``(x_train, y_train, x_test, y_test)``
            for each client. The tensors are used as given.
        progress: whether to show a progress bar.
        callbacks: functions ``f(row, model)`` that are called after each evaluation. They receive
            copies of its metrics and of the present `Result.model`. A callback that returns True
            stops the run, and the same call can resume it. A callback may also change a setting,
            such as a dropout rate, of the module that was passed to `run`. The later rounds then
            use that setting.

    Raises:
        InputError: the config, the data or the folder cannot be used. Nothing was changed.

    ```python
    import otaflsim

    result = otaflsim.run({"rounds": 20, "model": "mlp", "link": {"snr_db": 10}}, out="runs/mlp")
    result.metrics[["round", "accuracy", "nmse"]]
    ```
    """
    if out is not None:
        # Check this before parsing, which may refuse an old run's settings.
        Folder(Path(out)).refuse_wrong()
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
    """Call `train` with a progress bar that shows the round, the latest score and the time left."""
    warn_of_unused_link(experiment.config)
    with orderly_termination(), Bar(experiment.timetable.rounds, shown=shown) as bar:

        def show(history: History) -> None:
            bar.show(history.round, f"{history.headline} {history.latest[history.headline]:.3f}")

        return train(experiment, out, show, callbacks=callbacks)


def train(
    experiment: Experiment,
    out: Path | None,
    show: Callable[[History], None] = lambda _: None,
    *,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train in the folder ``out``, or in memory alone. ``show`` is called after each round."""
    results = []

    def alone() -> Turns:
        results.append((yield from training(experiment, out, show, callbacks=callbacks)))

    in_lockstep([alone()])
    return results[0]


def training(
    experiment: Experiment,
    out: Path | None,
    show: Callable[[History], None],
    *,
    in_sweep: bool = False,
    identity: Table | None = None,
    callbacks: Sequence[Callback] = (),
) -> Generator[Turn, None, Result]:
    """Train as `train` does, but yield between rounds, so that `in_lockstep` can drive it.

    A folder that another process holds is refused. A point of a sweep (``in_sweep``) waits for the
    folder instead, and draws no learning curve. ``identity`` is the experiment's identity, as the
    sweep computed it when it chose the folder.
    """
    record = Record(experiment, out, identity)
    with record.locked(wait=in_sweep):
        record.resume()
        yield Turn(record.trainer, record.checkpoint.state)  # torch is set up only after this
        loop = Loop(experiment, record, callbacks)
        status, message = yield from loop.run(show)
        state = record.checkpoint.state
        if state.round and state.rounds_sent and not any(state.rounds_sent):
            warn(_NOBODY_IN_TIME if "late" in record.checkpoint.history.latest else _NOBODY)
        short = experiment.timetable.shortfall(record.checkpoint.history, may_be_free=in_sweep)
        if short and status == "done":
            warn(short)
        if not in_sweep:
            record.draw_curve()
        record.save(status, message)
        model, server_model = loop.models.results()
    metrics = with_noise_noted(record.checkpoint.history.table(), experiment.table)
    return Result(metrics, model, status, message, record.assumed, server_model)


def with_noise_noted(metrics: pd.DataFrame, table: Table) -> pd.DataFrame:
    """Note in ``metrics.attrs`` how the config ``table`` sets the noise, and return ``metrics``.

    `plot` uses the note to warn about the energy of a run with a fixed σ_g.
    """
    if tables.flatten(table).get("link.sigma_g") is not None:
        metrics.attrs["fixed_sigma_g"] = [""]
    if tables.flatten(table).get("link.power.tx_dbm") is not None:  # its energy is in joules
        metrics.attrs["true_power"] = [""]
    return metrics
