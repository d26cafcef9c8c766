"""Rebuilds the experiment of a run folder, so that it trains again exactly as it did."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from otaflsim.core.devices import gpus
from otaflsim.core.errors import InputError
from otaflsim.core.family import plug_ins_refused
from otaflsim.core.formats import CONFIG, FORMAT
from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.config import Config, parse_run
from otaflsim.experiments.experiment import Clients, Experiment
from otaflsim.experiments.hardware import cores
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.store.identity import differences

_IN_PYTHON = "use otaflsim.load(..., {0}=...) with the {0} that the run was given"


@dataclass(frozen=True)
class StoredRun:
    """A run folder, with the arguments of `load` that supply what the folder cannot store."""

    path: Path
    model: torch.nn.Module | None = None
    clients: Clients | None = None
    data: str | os.PathLike[str] | None = None
    plug_in_remedy: str | None = None
    """The remedy in the error that refuses to import a plug-in.

    With None, plug-ins are imported.
    """
    strict: bool = True
    """Whether changed code is refused. Changed settings and data always are."""

    def manifest(self) -> Table:
        """Return the manifest of a run whose random draws this release can repeat."""
        manifest = run_manifest(Folder(self.path))
        if manifest["format"] != FORMAT:
            raise InputError(
                f"{self.path} has format {manifest['format']}, and the release that wrote it drew "
                f"other noise, so it cannot be replayed; run its {CONFIG} into a new folder, and "
                "replay that"
            )
        return manifest

    def experiment(self, manifest: Table) -> Experiment:
        """Prepare the run on its kind of device, and refuse it if anything has changed since."""
        flat = read_config(self.path / CONFIG) | {"device": self._device(manifest)}
        if isinstance(threads := flat.get("threads"), int):
            flat["threads"] = min(threads, cores())
        if self.data is not None:
            flat |= tables.read({"data.path": os.fspath(self.data)})
        remedy = self.plug_in_remedy
        with plug_ins_refused(remedy) if remedy else nullcontext():
            config = parse_run(flat)
            for name in config.from_python or ():
                if getattr(self, name) is None:
                    problem = "came from Python, and a replay needs the same"
                    raise InputError(
                        f"{name}: this run's argument {problem}; {_IN_PYTHON.format(name)}"
                    )
            check_arguments(config, self.model, self.clients, self.data)
            if not config.algorithm.sends_over_link:
                raise InputError(
                    f"algorithm: {config.algorithm.name} sends nothing, so no round of "
                    f"{self.path} has a reception; choose a run that uses the link"
                )
            experiment = Experiment.prepare(config, self.model, self.clients)
        self._require_same(manifest["identity"], experiment.identity)
        return experiment

    def _device(self, manifest: Table) -> str:
        if not str(manifest.get("device")).startswith("cuda"):
            return "cpu"
        if not gpus():
            raise InputError(
                f"{self.path} was trained on a GPU, which draws other noise than a CPU; replay it "
                "on a machine with a GPU"
            )
        return "cuda"

    def _require_same(self, stored: Table, now: Table) -> None:
        keys = differences(stored, now)
        if "data checksum" in keys:
            name = "data" if self.clients is None else "clients"
            if keys == ["data checksum"]:
                raise InputError(
                    f"{name}: these are not the samples of the run; give the samples that it was "
                    "trained on"
                )
            keys.remove("data checksum")  # it follows from the other keys, such as the seed
        elif not self.strict:
            keys = [key for key in keys if not _is_code(key, stored.get(key))]
        if any(key.startswith("model ") for key in keys):
            raise InputError(
                "model: this is not the network that the run began with; give that one, with its "
                "initial weights and settings"
            )
        if keys:
            raise InputError(
                f"{', '.join(keys)}: {self.path / CONFIG} or a file that it names has changed "
                "since the run, so a replay would be of another run; restore it"
            )


def _is_code(key: str, value: object) -> bool:
    """Return whether an entry of an identity stands for the content of a file or an object."""
    return " " in key or " of " in str(value)


def run_manifest(folder: Folder) -> Table:
    """Return the manifest of a folder that holds a training run."""
    if (folder.path / "points").is_dir():
        raise InputError(
            f"{folder.path} holds a sweep, not a single run; give one of the folders below its "
            "points/, which the column point of results.csv names"
        )
    manifest = folder.manifest()
    if not manifest:
        raise InputError(
            f"{folder.path} holds no training run; give the folder that the run was written to"
        )
    if "data checksum" not in manifest["identity"]:
        raise InputError(
            f"{folder.path} holds no training run, but a point of a link-only sweep; to see one of "
            "its rounds, call link.aggregate(updates, round=..., capture=True)"
        )
    return manifest


def check_arguments(config: Config, model: object, clients: object, data: object) -> None:
    """Refuse the arguments of `load` that the run has no use for, or a model that is missing."""
    given = config.from_python or ()
    if model is None and "model" in given:
        raise InputError(
            "model: this run's model came from Python; give load the same network as model="
        )
    if model is not None and "model" not in given:
        raise InputError("model: this run builds its model from [model]; remove the argument")
    if clients is not None and "clients" not in given:
        raise InputError("clients: this run read its own data; remove the argument")
    if data is not None and "clients" in given:
        raise InputError("data: this run's clients came from Python; remove the argument")
