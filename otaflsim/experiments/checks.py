"""What only the data, the model and the link together can reveal, found before anything runs."""

import copy
import warnings
from collections import defaultdict

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from otaflsim.core.defaults import changed_keys
from otaflsim.core.errors import InputError, warn
from otaflsim.core.keys import Key
from otaflsim.data import Federation
from otaflsim.experiments import memory
from otaflsim.experiments.config import Config
from otaflsim.experiments.participation import warn_of_idle_scheduler
from otaflsim.experiments.trainer import participants
from otaflsim.learning.cohort import Task
from otaflsim.learning.engine import Engine
from otaflsim.links import Link, build_link

# What a scheduler reads, and so decides who trains even if nothing is sent.
_SCHEDULING_KEYS = {"scheduling", "channel", "bandwidth_hz", "antennas"}


def check_data(config: Config, federation: Federation) -> None:
    population = len(federation.train)
    warn_of_idle_scheduler(config.link, participants(config, population), population)
    if config.patience and not (federation.validation or federation.novel_validation):
        raise InputError("patience: needs validation data; set data.validation_fraction")
    for held_out in (federation.novel_validation, federation.novel_test):
        if config.novel and held_out is not None:
            config.novel.check(held_out)


def check_link(link: Link, population: int, count: int) -> None:
    """Send two values from the last client, which reads whatever file the channel needs.

    They go on a stream that is not compressed, as a compressor may need more entries.
    """
    memory.require(link.memory_need(population, 1, 2, torch.float32))
    with warnings.catch_warnings(action="ignore"):  # the real rounds will warn
        uplink = link.open(
            Key(0), [population - 1], 2, round=0, population=population, stream="probe"
        )
        uplink.add([population - 1], torch.ones(1, 2))
        uplink.close()
    link.chosen_scheduler.check_count(count)
    cell = link.budget_in_force.cell
    if cell and len(cell.distances_m or ()) > population:
        warn(
            f"link.cell.distances_m: has more distances than the {population} clients, and the "
            "largest of all is the cell's edge; give one for each"
        )
    for message in link.cautions():
        warn(message)


def check_model(config: Config, federation: Federation, module: torch.nn.Module) -> None:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"model: expected an nn.Module, got {type(module).__name__}")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("model: has no trainable parameters; give it some")
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    if not all(norm.track_running_stats for norm in norms):
        warn(
            "model: BatchNorm without running statistics normalises the test and validation inputs "
            "by their own, so the accuracy is transductive; set track_running_stats=True"
        )

    dtype = getattr(torch, config.dtype)
    probe = copy.deepcopy(module).to("cpu", dtype)
    x = max(federation.train, key=len).to(torch.device("cpu"), dtype).x[:2]
    shape = _output_shape(probe.eval(), x, f"model: fails on a batch of shape {list(x.shape)}")
    needed = 1 if config.algorithm.embeds else federation.classes
    if len(shape) != 2 or shape[0] != len(x) or shape[1] < needed:
        raise InputError(
            f"model: gives shape {shape} for {len(x)} samples; "
            f"it must give [samples, {needed} or more]"
        )


def check_algorithm(config: Config, federation: Federation, module: torch.nn.Module) -> None:
    """Start the algorithm, if there is the memory to train. It refuses an unsuitable model."""
    cpu, dtype = torch.device("cpu"), getattr(torch, config.dtype)
    engine = Engine(copy.deepcopy(module).to(cpu, dtype), compiled=config.compiled)
    train = [samples.to(cpu, dtype) for samples in federation.train]
    task = Task(engine, train, federation.classes, Key(config.seed))
    has_norms = any(isinstance(layer, _BatchNorm) for layer in module.modules())
    if has_norms and 1 in (config.algorithm.samples_per_pass(task), *map(len, train)):
        problem = "algorithm.batch_size or a client's data is one sample, too few for BatchNorm"
        _output_shape(copy.deepcopy(module).to(cpu, dtype).train(), train[0].x[:1], problem)
    memory.require(memory.of_training(config, task))
    config.algorithm.start(task)
    _warn_of_ineffective_keys(config, task)
    if not config.algorithm.sends_over_link:
        _warn_of_unused_link(config)


def _warn_of_ineffective_keys(config: Config, task: Task) -> None:
    reasons, by_reason = config.algorithm.ineffective_keys(task, config.rounds), defaultdict(list)
    for key in changed_keys(config.algorithm) if reasons else ():
        if reason := reasons.get(key) or reasons.get(key.partition(".")[0]):
            by_reason[reason].append(f"algorithm.{key}")
    for reason, keys in by_reason.items():
        warn(f"{', '.join(keys)}: no effect on the accuracy, as {reason}")


def _warn_of_unused_link(config: Config) -> None:
    changed = changed_keys(config.link, build_link({}))
    exempt = {"scheme"} if config.link.scheme == "ideal" else set()
    if any(key.partition(".")[0] == "scheduling" for key in changed):
        exempt |= _SCHEDULING_KEYS
    if keys := [f"link.{key}" for key in changed if key.partition(".")[0] not in exempt]:
        warn(
            f"{', '.join(keys)}: no effect, as {config.algorithm.name} sends nothing; "
            "leave the link at its defaults, or choose another algorithm"
        )


def _output_shape(module: torch.nn.Module, x: torch.Tensor, problem: str) -> list[int]:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return list(module(x).shape)
    except (RuntimeError, ValueError, AttributeError) as error:
        raise InputError(f"{problem}: {str(error).splitlines()[0]}") from error
