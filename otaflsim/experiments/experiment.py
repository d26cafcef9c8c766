"""A config made ready to train: its data loaded, its model built, and the two checked together."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from otaflsim import data
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.settings import Table
from otaflsim.experiments import checks, memory
from otaflsim.experiments.config import Config
from otaflsim.experiments.hardware import choose_device
from otaflsim.experiments.store.identity import identify
from otaflsim.experiments.trainer import Trainer, participants

Clients = Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Experiment:
    config: Config
    federation: data.Federation
    module: torch.nn.Module
    """The initial model, which is never changed."""

    @classmethod
    def prepare(
        cls,
        config: Config,
        model: torch.nn.Module | None = None,
        clients: Clients | None = None,
        federation: data.Federation | None = None,
    ) -> "Experiment":
        """Raise any `InputError` that training would. ``federation`` is the config's, if loaded."""
        config = _note_arguments(config, model=model, clients=clients)
        key = Key(config.seed)
        if federation is None:
            federation = (
                data.load(config.data, key) if clients is None else data.from_tensors(clients)
            )
        if model is None:
            shape = tuple(federation.train[0].x.shape[1:])
            classes = None if config.algorithm.embeds else federation.classes
            with memory.ModelBudget(getattr(torch, config.dtype)):
                model = config.model.initialise(shape, classes, key.child("weights"))
        checks.check_data(config, federation)
        checks.check_model(config, federation, model)
        checks.check_algorithm(config, federation, model)
        population = len(federation.train)
        checks.check_link(config.link, population, participants(config, population))
        return cls(config, federation, model)

    @cached_property
    def table(self) -> Table:
        """The resolved config, less the tables that Python arguments replaced."""
        replaced = [_TABLE_OF[argument] for argument in self.config.from_python or ()]
        return {key: value for key, value in self.config.to_table().items() if key not in replaced}

    @cached_property
    def identity(self) -> Table:
        config, data = self.config, self.federation
        model = self.module if "model" in (config.from_python or ()) else None
        population = len(data.train)
        return identify(
            config, self.table, config.link, population, data=data.checksum, model=model
        )

    def trainer(self, private: Path | None = None) -> Trainer:
        """``private`` is the folder for the clients' own state; by default, a temporary one."""
        device, dtype = choose_device(self.config.device), getattr(torch, self.config.dtype)
        module = copy.deepcopy(self.module).to(device, dtype)
        return Trainer(self.config, self.federation.to(device, dtype), module, private)


_TABLE_OF = {"model": "model", "clients": "data"}


def _note_arguments(config: Config, **arguments: object) -> Config:
    given = tuple(name for name, argument in arguments.items() if argument is not None)
    for needed in set(config.from_python or ()) - set(given):
        raise InputError(f"from_python: this experiment needs otaflsim.run(..., {needed}=...)")
    for name in given:
        table = _TABLE_OF[name]
        if getattr(config, table) != getattr(Config(), table):
            raise InputError(f"{table}: is replaced by the argument {name}=; remove one of the two")
    return config.model_copy(update={"from_python": given or None})
