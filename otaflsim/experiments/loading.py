"""Opens a run folder, so that its trained model can be used."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from otaflsim.core.errors import Diverged, InputError, warn
from otaflsim.core.family import plug_ins_refused
from otaflsim.core.formats import CONFIG
from otaflsim.core.settings import Table
from otaflsim.core.transfer import in_precision
from otaflsim.data import Samples
from otaflsim.data.encoding import Encoding
from otaflsim.experiments import tables
from otaflsim.experiments.callbacks import settings_hash
from otaflsim.experiments.config import Config, parse_run
from otaflsim.experiments.experiment import Clients, initial_model, load_data, task_of
from otaflsim.experiments.inspection import Inspection, inspect
from otaflsim.experiments.model_checks import check_batch_norm
from otaflsim.experiments.original import StoredRun, check_arguments, run_manifest
from otaflsim.experiments.personal import OnRawInputs, RawConverter, personal_network
from otaflsim.experiments.replay import replay
from otaflsim.experiments.running import with_noise_noted
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.description import Description
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.store.identity import edited_keys, model_checksum
from otaflsim.experiments.store.migrate.checkpoints import with_all_buffers
from otaflsim.learning.engine.modules import placed
from otaflsim.links import Reception

_BATCH = 500
# The link plays no part in a trained model, so its plug-ins and files may be gone.
_NEEDED = ("seed", "dtype", "compiled", "from_python", "data", "objective", "model", "algorithm")
_OR_LENIENT = "or, if the model computes the same, pass strict=False"
# These keys are upper bounds on the samples used, so they need not affect a client with fewer.
_UPPER_BOUNDS = ("adapt_samples", "batch_size")
_CPU = torch.device("cpu")
_IF_TRUSTED = "if you trust it, use otaflsim.load(..., plug_ins=True)"


def load(
    folder: str | os.PathLike[str],
    *,
    model: torch.nn.Module | None = None,
    clients: Clients | None = None,
    data: str | os.PathLike[str] | None = None,
    plug_ins: bool = False,
    strict: bool = True,
) -> "Run":
    """Open a run folder on the CPU, at its last checkpoint. The folder is not changed.

    Args:
        folder: the folder of a run, or of one point below a sweep's ``points/``.
        model: the network, if the run was given one from Python. The trained weights are loaded
            into a copy of it. For a replay, it must have the weights that the run began with.
        clients: the clients' data, if the run was given it from Python. It is needed only for a
            replay, or if the folder has no ``model.json``.
        data: the present path of the run's data, if it has moved. It is needed in the same two
            cases.
        plug_ins: whether to run the Python files that the folder's config names. Use it only for a
            folder that you trust.
        strict: whether to refuse a config, a plug-in or a layer that has changed since the run.

    Raises:
        InputError: the folder is damaged, or an argument is missing or does not match the run.

    ```python
    import numpy as np

    images = np.zeros((2, 28, 28))  # raw, as in the data
    own = otaflsim.load("runs/mlp").personalise(images, [3, 7])
    own(images).argmax(1)
    ```
    """
    return Run(Path(folder), model, clients, data, plug_ins, strict)


class Run:
    """A run that `load` has opened. It predicts with the trained model, and replays rounds."""

    metrics: pd.DataFrame
    """The rows of ``metrics.csv``, one for each evaluation."""
    status: str
    """The run's status: ``done``, ``diverged``, ``failed``, or ``running`` if it has not ended."""
    model: torch.nn.Module | None
    """The shared model, chosen as for `Result.model`, in evaluation mode.

    It expects scaled inputs. `predict` takes raw ones.
    """
    server_model: torch.nn.Module
    """The network as the server holds it, like `Result.server_model`."""
    class_names: tuple[str, ...]
    """The name of the class in each column of the scores. It is empty for regression."""

    def __init__(
        self,
        path: Path,
        model: torch.nn.Module | None,
        clients: Clients | None,
        data: str | os.PathLike[str] | None,
        plug_ins: bool,
        strict: bool,
    ) -> None:
        folder = Folder(path)
        manifest = run_manifest(folder)
        self._flat, self._plug_ins = read_config(path / CONFIG), plug_ins
        refusal = None if plug_ins else _IF_TRUSTED
        self._original = StoredRun(path, model, clients, data, refusal, strict)
        needed = {k: v for k, v in self._flat.items() if k.partition(".")[0] in _NEEDED}
        if strict and (edited := edited_keys(manifest["identity"], needed)):
            raise InputError(
                f"{', '.join(edited)}: {path / CONFIG} or a file that it names has changed since "
                f"the run; restore it, {_OR_LENIENT}"
            )
        self._needed = needed | {"link.scheme": "ideal", "rounds": manifest["rounds"]}
        self._config = config = self._parse(self._needed)
        check_arguments(config, model, clients, data)

        description = Description.load(path)
        if description is None or clients is not None or data is not None:
            encoding = self._encoding_of_data(manifest["identity"], clients, data)
        else:
            encoding = description.encoding
        dtype, self.class_names = getattr(torch, config.dtype), encoding.class_names
        from_tensors = "clients" in (config.from_python or ())
        self._ends = RawConverter(
            encoding, None if from_tensors else config.data, config.objective, dtype
        )
        blank = Samples(*encoding.blank(2)).to(_CPU, dtype)
        initial = initial_model(config, blank, len(self.class_names), model)
        self._initial = placed(initial, _CPU, dtype)
        self._task = task_of(
            config, [blank] * len(encoding.clients), len(self.class_names), self._initial
        )

        checkpoint = folder.checkpoint(_CPU)
        history, server = checkpoint.history, checkpoint.chosen
        self._server = with_all_buffers(server, manifest, config.algorithm, self._task)
        self._round = history.round if history.selected_round is None else history.selected_round
        scored = checkpoint.chosen_model
        if scored is not None and strict:
            if scored != settings_hash(self._task.engine):
                raise InputError(
                    "model: callbacks changed its settings during the run; give the model the "
                    f"settings with which round {self._round} was scored, which result.model has, "
                    f"{_OR_LENIENT}"
                )
        elif description:
            description.require_same(self._initial)
            if strict and config.has_own_model:
                description.require_same_layers(self._initial)
        else:
            self._check_without_description(manifest["identity"], model if strict else None)
        self.server_model = config.algorithm.model(self._server, self._task).eval()
        self.model = self.server_model if config.algorithm.has_usable_model(self._task) else None
        self.metrics = with_noise_noted(folder.metrics(), self._flat)
        self.status = manifest["status"]
        if self.status != "done":
            warn(
                f"{path}: its status is {self.status}, and this is the model of round {self._round}"
            )

    @cached_property
    def config(self) -> Config:
        """The complete config of the run."""
        return self._parse(self._flat)

    def replay(self, round: int) -> Reception:
        """Train the run again up to ``round``, and return the `Reception` of that round's update.

        Rounds count from 1, as in ``metrics.csv``. The replay must reproduce the recorded metrics,
        and it changes nothing in the folder.

        The reception has ``signals`` if the link simulates time samples and has no groups. Its
        ``per_client`` has an entry for each client's id, and its ``state`` is empty. If no client
        sent, its ``estimate`` is None.

        Raises:
            InputError: the run sent no update in that round, or the replay differs from the run.
        """
        return replay(self._original, round).reception

    def inspect(self, round: int) -> Inspection:
        """Replay ``round`` as `replay` does, and find out who sent and what caused the error.

        If the run diverged in ``round`` before the uploads were sent, the result describes the
        round before, and says so.
        """
        return inspect(self._original, round)

    def predict(self, x: Any) -> torch.Tensor:
        """Return the shared model's outputs [n, outputs] for raw inputs ``x`` [n, ...].

        The model is not adapted to any client. If the run was trained on a table, a DataFrame's
        columns are found by name. An array's columns must be in the order of ``data.x_key``, or
        else in that of the file.
        """
        if self._config.algorithm.embeds:
            raise InputError(
                f"predict: the model of {self._config.algorithm.name} gives no class scores; use "
                "personalise(x, y) for those, or embed(x) for its embeddings"
            )
        return self._shared_outputs(x, "predict")

    def embed(self, x: Any) -> torch.Tensor:
        """Return the embeddings [n, size] of raw inputs ``x`` [n, ...].

        The run's algorithm must learn embeddings, as MetaVers does.
        """
        if not self._config.algorithm.embeds:
            raise InputError(
                f"embed: {self._config.algorithm.name} learns no embeddings; use predict(x)"
            )
        return self._shared_outputs(x, "embed")

    @torch.no_grad()
    def _shared_outputs(self, x: Any, method: str) -> torch.Tensor:
        algorithm = self._config.algorithm
        if self.model is None or isinstance(self.model, torch.nn.ModuleList):
            raise InputError(
                f"{method}: {algorithm.name} has no single model that all clients share; use "
                "personalise(x, y)"
            )
        x = self._ends.inputs(x).to(next(self.model.parameters()).device)
        return torch.cat([self._ends.outputs(self.model(part)) for part in x.split(_BATCH)])

    def personalise(self, x: Any, y: Any, **keys: Any) -> torch.nn.Module:
        """Return the personalised model of a new client that holds inputs ``x`` and targets ``y``.

        The model is made in the same way as for the clients of ``data.new_clients``. ``x`` and
        ``y`` are raw, and the returned model takes raw inputs too. ``keys`` override keys of
        ``[algorithm]``, as in ``adapt_steps=10``.
        """
        inputs, targets = self._ends.inputs(x), self._ends.encoding.targets(y)
        if len(inputs) != len(targets):
            raise InputError(
                f"y: there are {len(targets)} targets for {len(inputs)} inputs; give one target "
                "for each input"
            )
        samples = Samples(
            inputs, in_precision(targets, self._ends.dtype), self._config.data.has_tasks
        )
        network, outputs = self._personal(samples, keys)
        for key in keys:
            others = {name: value for name, value in keys.items() if name != key}
            is_change = keys[key] != getattr(self._config.algorithm, key, None)
            is_ample = key in _UPPER_BOUNDS and (
                not isinstance(keys[key], int) or keys[key] >= len(samples)
            )
            if is_change and not is_ample and self._personal(samples, others)[1].equal(outputs):
                raise InputError(f"algorithm.{key}: no effect on this client's model; remove it")
        return OnRawInputs(network, self._ends).eval()

    @torch.enable_grad()
    def _personal(self, samples: Samples, keys: Table) -> tuple[Any, torch.Tensor]:
        """Return a new client's network, and its outputs for the first batch of ``samples``."""
        changes = tables.read({"algorithm": keys}) if keys else {}
        if "algorithm.name" in changes:
            raise InputError(
                "algorithm.name: the trained weights belong to the run's algorithm, so it cannot "
                "be changed; remove the key"
            )
        algorithm = self._parse(self._needed | changes).algorithm
        if not algorithm.serves_new_clients:
            raise InputError(f"personalise: {algorithm.name} has no model for a new client")
        # The new client's id follows the ids of the training clients. Their data is never read.
        task = replace(self._task, train=[samples] * (len(self._task.train) + 1))
        check_batch_norm(algorithm, task, self._initial)
        try:
            network = personal_network(algorithm, self._server, task, self._round)
            with torch.no_grad():
                outputs = self._ends.outputs(network(samples.x[:_BATCH].clone()))
            if not (outputs.amax(1) if task.classes else outputs).isfinite().all():
                raise Diverged("a prediction is not finite")
        except Diverged as error:
            raise InputError(f"personalise: {error}; give a smaller step size") from None
        return network, outputs

    def _parse(self, flat: Table) -> Config:
        with self._guard():
            return parse_run(flat)

    def _guard(self) -> AbstractContextManager[None]:
        return nullcontext() if self._plug_ins else plug_ins_refused(_IF_TRUSTED)

    def _encoding_of_data(
        self, identity: Table, clients: Clients | None, path: str | os.PathLike[str] | None
    ) -> Encoding:
        config = self._config
        if clients is None and "clients" in (config.from_python or ()):
            raise InputError(
                "clients: this folder does not record the shapes and classes of its data; give "
                "load the run's clients="
            )
        if path is not None:
            config = self._parse(self._needed | tables.read({"data.path": os.fspath(path)}))
        try:
            with self._guard():
                federation = load_data(config, clients)
        except InputError as error:
            hint = " (this folder lacks its input scaling; data= says where its data is now)"
            raise InputError(f"{error}{hint * (clients is None and path is None)}") from None
        if federation.checksum != identity["data checksum"]:
            name = "data" if clients is None else "clients"
            raise InputError(
                f"{name}: these are not the samples of the run; give the samples that it was "
                "trained on"
            )
        assert federation.encoding
        return federation.encoding

    def _check_without_description(self, identity: Table, model: torch.nn.Module | None) -> None:
        """Check the model of a folder that has no ``model.json``.

        The identity holds the checksum of a model given from Python, with its initial weights.
        """
        start = self._config.algorithm.start(self._task)
        if any(start[name].shape != self._server[name].shape for name in ("weights", "buffers")):
            raise InputError(
                "model: this model has another number of weights than the run's; give the same "
                "network"
            )
        if model is not None and model_checksum(model) != identity["model checksum"]:
            raise InputError(
                "model: this is not the one that the run began with, and the folder records too "
                "little to compare their layers and frozen weights; give the run's initial model, "
                f"{_OR_LENIENT}"
            )
