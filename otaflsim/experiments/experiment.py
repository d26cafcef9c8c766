"""Prepares a config for training: it loads the data, builds the model and checks them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from otaflsim import data, tasks
from otaflsim.core.devices import refuse_apple_gpu
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.settings import Table
from otaflsim.experiments import checks, memory
from otaflsim.experiments.config import Config
from otaflsim.experiments.hardware import choose_device
from otaflsim.experiments.model_checks import check_model, materialised
from otaflsim.experiments.store.identity import identify
from otaflsim.experiments.timetable import Timetable
from otaflsim.experiments.trainer import Trainer, participants
from otaflsim.learning.cohort import State, Task
from otaflsim.learning.engine import Engine
from otaflsim.learning.engine.modules import placed

Clients = Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]]
_TABLE_OF = {"model": "model", "clients": "data"}
_DATA_KEYS_OF_CLIENTS = ("new_clients", "validation_fraction", "samples_per_client")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Experiment:
    config: Config
    federation: data.Federation
    module: torch.nn.Module
    """The initial model, which is never changed."""
    on_cpu: tuple[data.Federation, Task, State]
    """The data in the run's precision, the task and the server's initial state, on the CPU."""

    @classmethod
    def prepare(
        cls,
        config: Config,
        model: torch.nn.Module | None = None,
        clients: Clients | None = None,
        federation: data.Federation | None = None,
    ) -> "Experiment":
        """Build the experiment, and raise any `InputError` that training would raise.

        ``federation`` is the config's data, if the caller has already loaded it.
        """
        config = _note_arguments(config, model=model, clients=clients)
        federation = federation or load_data(config, clients)
        model = initial_model(config, federation.train[0], federation.classes, model)
        population = len(federation.train)
        count = participants(config, population)
        protocol = config.chosen_protocol
        senders = protocol.senders(count, population)
        checks.check_data(config, federation, count)
        check_model(config, federation, model)
        dtype = getattr(torch, config.dtype)
        samples, module = federation.to(_CPU, dtype), placed(model, _CPU, dtype)
        task = task_of(config, samples.train, samples.classes, module)
        server = checks.start_algorithm(config, task, module, samples.new_train, count)
        link = config.effective_link
        checks.check_link(link, population, count, senders, has_clock=config.has_clock)
        return cls(config, federation, model, (samples, task, server))

    @cached_property
    def timetable(self) -> Timetable:
        return Timetable.of(self.config)

    @cached_property
    def table(self) -> Table:
        return table_in_force(self.config)

    @cached_property
    def identity(self) -> Table:
        config, data = self.config, self.federation
        model = self.module if "model" in (config.from_python or ()) else None
        population = len(data.train)
        return identify(
            config, self.table, config.link, population, data=data.checksum, model=model
        )

    def has_same_data(self, **keys: object) -> bool:
        """Return whether these keys of ``[data]`` would leave every client's samples unchanged."""
        changed = self.config.data.model_copy(update=keys)
        other = load_data(self.config.model_copy(update={"data": changed}))
        pairs = zip_longest(_samples(self.federation), _samples(other))
        return all(a and b and a.x.equal(b.x) and a.y.equal(b.y) for a, b in pairs)

    def trainer(self, private: Path | None = None) -> Trainer:
        """Build the trainer on the config's device.

        ``private`` is the folder for the clients' private state. By default, it is a temporary one.
        """
        return self.trainer_on(choose_device(self.config.device), private)

    def trainer_on(self, device: torch.device, private: Path | None = None) -> Trainer:
        """Build the trainer on ``device``.

        The checks have built the task on the CPU, so only a run on a GPU builds it a second time.
        """
        config, (samples, task, server) = self.config, self.on_cpu
        if device.type != "cpu":
            dtype = getattr(torch, config.dtype)
            samples, module = self.federation.to(device, dtype), placed(self.module, device, dtype)
            task = task_of(config, samples.train, samples.classes, module)
            server = config.algorithm.start(task)
        return Trainer(config, samples, task, server, private)


def task_of(
    config: Config, train: Sequence[data.Samples], classes: int, module: torch.nn.Module
) -> Task:
    """Build the learning task. ``train`` and ``module`` must share a device and a precision."""
    engine = Engine(module, compiled=config.compiled, sample=train[0].x[:2])
    return Task(engine, train, classes, Key(config.seed), config.objective)


def _samples(federation: data.Federation) -> list[data.Samples]:
    own = federation.train, federation.test, federation.validation or []
    new = federation.new_train, federation.new_test
    novel = federation.novel_validation, federation.novel_test
    return [samples for samples in chain(*own, *new, novel) if samples]


def load_data(config: Config, clients: Clients | None = None) -> data.Federation:
    """Load the data that ``config`` names, or use ``clients`` if they are given."""
    classes, table, key = config.objective.has_classes, config.data, Key(config.seed)
    if clients is None:
        return tasks.load(table, key) if table.has_tasks else data.load(table, key, classes=classes)
    refuse_apple_gpu("clients", *tree_leaves(clients))
    given = data.from_tensors(clients, classes=classes, new_clients=table.new_clients)
    if table.validation_fraction:
        given = data.split_validation(given, table.validation_fraction, key)
    most = table.samples_per_client
    return data.keep_at_most(given, most, key) if most else given


def initial_model(
    config: Config, samples: data.Samples, classes: int, given: torch.nn.Module | None
) -> torch.nn.Module:
    """Return the ``given`` module, or else build the config's model for data like ``samples``."""
    key = Key(config.seed).child("weights")
    if given is None:
        size = (
            None if config.algorithm.embeds else classes or config.objective.output_size(samples.y)
        )
        with memory.ModelBudget(getattr(torch, config.dtype)):
            given = config.model.initialise(tuple(samples.x.shape[1:]), size, key)
    refuse_apple_gpu("model", *given.parameters())
    return materialised(given, samples.x[:2], key.child("lazy"))


def table_in_force(config: Config) -> Table:
    """Return the resolved config, without the tables that Python arguments have replaced."""
    replaced = [_TABLE_OF[argument] for argument in config.from_python or ()]
    table = {key: value for key, value in config.to_table().items() if key not in replaced}
    if kept := {k: v for k in _DATA_KEYS_OF_CLIENTS if (v := getattr(config.data, k))}:
        table.setdefault("data", kept)
    return table


def _note_arguments(config: Config, **arguments: object) -> Config:
    given = tuple(name for name, argument in arguments.items() if argument is not None)
    for needed in set(config.from_python or ()) - set(given):
        raise InputError(
            "from_python: this config belongs to a run that was given an object from Python; pass "
            f"it again with otaflsim.run(..., {needed}=...)"
        )
    others = config.data.model_copy(update=dict.fromkeys(_DATA_KEYS_OF_CLIENTS))
    stated = {"model": config.model, "data": others}
    for name in given:
        table = _TABLE_OF[name]
        if stated[table] != getattr(Config(), table):
            raise InputError(
                f"{table}: this table is replaced by the argument {name}=; remove one of the two"
            )
    return config.model_copy(update={"from_python": given or None})
