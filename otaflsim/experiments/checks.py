"""Checks before training that the data, the model and the link suit one another."""

import functools
import multiprocessing
import sys
import warnings
from collections import defaultdict
from collections.abc import Sequence

import torch

from otaflsim.core.defaults import changed_keys
from otaflsim.core.errors import InputError, warn
from otaflsim.core.family import is_built_in
from otaflsim.core.keys import Key
from otaflsim.core.settings import BadKey, refuse_shadowing
from otaflsim.data import Federation, Samples
from otaflsim.experiments import memory
from otaflsim.experiments.config import Config
from otaflsim.experiments.model_checks import check_batch_norm
from otaflsim.experiments.participation import refuse_idle_scheduler
from otaflsim.experiments.poisoning import poisoned
from otaflsim.experiments.trial import try_plug_in
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import State, Task
from otaflsim.learning.engine.audit import audit
from otaflsim.learning.newcomers import with_newcomers
from otaflsim.links import DataAttack, Link, build_link
from otaflsim.links.weights import check_weighable

# A scheduler reads these keys, so they decide who trains even if nothing is sent.
_SCHEDULING_KEYS = {"scheduling", "channel", "bandwidth_hz", "antennas"}
_AUDITED_SAMPLES = 4


def check_data(config: Config, federation: Federation, count: int) -> None:
    """Check that the data suits the config, with at most ``count`` clients in a round."""
    refuse_idle_scheduler(config.link, config.clients_per_round, count, len(federation.train))
    poisoned(config.link, federation.train, federation.classes)
    if config.patience and not (federation.validation or federation.novel_validation):
        raise InputError(
            "patience: early stopping needs validation data; set data.validation_fraction"
        )
    for held_out in (federation.novel_validation, federation.novel_test):
        if config.novel and held_out is not None:
            config.novel.check(held_out)


def check_link(
    link: Link, population: int, count: int, senders: int | None = None, *, has_clock: bool = False
) -> None:
    """Check the link with a trial transmission, which also reads any file that the channel needs.

    The last client sends two values. They go on a stream that is not compressed, because a
    compressor may need more entries. ``count`` clients compute in a round, and the protocol lets at
    most ``senders`` of them transmit together.
    """
    link.check_clock(has_clock)
    memory.require(memory.of_link(link, population, count, 2, torch.float32))
    with warnings.catch_warnings(action="ignore"):  # the real rounds will warn
        uplink = link.open(
            Key(0),
            [population - 1],
            2,
            round=0,
            population=population,
            stream="probe",
            time=0.0 if has_clock else None,
        )
        uplink.add([population - 1], torch.ones(1, 2))
        uplink.close()
    link.chosen_scheduler.check_count(count)
    if link.groups:
        link.groups.check_count(senders or count)
    cell = link.link_budget.cell
    if cell and len(cell.distances_m or ()) > population:
        raise InputError(
            f"link.cell.distances_m: the list has more distances than the {population} clients, "
            "and its largest distance would set the cell's edge even if no client is there; give "
            "one distance for each client"
        )
    for message in link.cautions():
        warn(message)


def start_algorithm(
    config: Config, task: Task, module: torch.nn.Module, new: Sequence[Samples], count: int
) -> State:
    """Check the model and the memory for the algorithm, and return the server's initial state.

    ``module`` is the task's model, and ``new`` is the training data of any new clients. ``count``
    is the largest number of clients in a round.
    """
    algorithm, link = config.algorithm, config.link
    try:
        refuse_shadowing(type(algorithm))
    except BadKey as error:
        raise InputError(f"algorithm.{error.key}: {error}") from None
    check_batch_norm(algorithm, with_newcomers(task, new), module)
    memory.require(memory.of_training(config, task, count))
    if config.has_own_model:
        sample = max(task.train, key=len).x[:_AUDITED_SAMPLES]
        audit(module, sample, second_derivatives=algorithm.needs_second_derivatives)
    algorithm.check_task(task)
    server = algorithm.start(task)
    _warn_of_ineffective_keys(algorithm, task, config.rounds)
    _check_uploads(algorithm, link, task, count)
    if not is_built_in(algorithm):
        try_plug_in(algorithm, task, server, new)
    if task.engine.slow_because and multiprocessing.parent_process() is None:
        _note_slow_route(task.engine.slow_because)
    return server


@functools.cache
def _note_slow_route(cause: str) -> None:
    """Print why the model runs slowly. This is not a warning, as the results are the same."""
    print(f"note: the model runs client by client, which is slower: {cause}", file=sys.stderr)


def _warn_of_ineffective_keys(algorithm: Algorithm, task: Task, rounds: int) -> None:
    reasons, by_reason = algorithm.ineffective_keys(task, rounds), defaultdict(list)
    for key in changed_keys(algorithm) if reasons else ():
        if reason := reasons.get(key) or reasons.get(key.partition(".")[0]):
            by_reason[reason].append(f"algorithm.{key}")
    score = "accuracy" if task.objective.has_classes else "scores"
    for reason, keys in by_reason.items():
        warn(f"{', '.join(keys)}: no effect on the {score}, as {reason}")


def _check_uploads(algorithm: Algorithm, link: Link, task: Task, count: int) -> None:
    """Check before the first round that the link can carry the algorithm's uploads."""
    if not algorithm.sends_over_link:
        return
    if not algorithm.uploads_add_up:
        _require_plain_mean(algorithm.name, link)
    is_unequal = len(set(map(len, task.train))) > 1 and count > 1
    if isinstance(algorithm, FedAvg) and algorithm.weighting == "size" and is_unequal:
        check_weighable(link, "algorithm.weighting", 'set it to "uniform"')
    if getattr(link, "privacy", None) and algorithm.shares_buffers and task.engine.buffer_layout:
        raise InputError(
            f"link.privacy: the model keeps the state {next(iter(task.engine.buffer_layout))} "
            "between forward passes, and that state would reach the server without noise; use a "
            "model without such state (GroupNorm instead of BatchNorm), or an algorithm that "
            "keeps it on the clients, such as fedbn"
        )


def _require_plain_mean(name: str, link: Link) -> None:
    """Refuse link settings that suit only gradient steps, when the uploads are plain values."""
    faults = {
        "error_feedback": (
            link._feeds_back,
            "would carry one round's error into the next",
            "set it to false",
        ),
        "median_clip": (
            getattr(link, "median_clip", None),
            "would clip the largest of them",
            "remove it",
        ),
        "scheme": (
            not link.carries_weights,
            "would send only their signs",
            "use a scheme such as cotaf",
        ),
    }
    for key, (is_set, fault, remedy) in faults.items():
        if is_set:
            raise InputError(
                f"link.{key}: {name} needs the mean of its uploads' values, and this setting "
                f"{fault}; " + remedy
            )


def warn_of_unused_link(config: Config) -> None:
    """Warn if a run changes link keys although its algorithm sends nothing.

    Only a single run calls this. In a sweep, a baseline that sends nothing shares the link of the
    other cases.
    """
    if config.algorithm.sends_over_link:
        return
    changed = changed_keys(config.link, build_link({}))
    exempt = {"scheme"} if config.link.scheme == "ideal" else set()
    if getattr(config.link, "snr_db", None) is None:  # another key sets the noise instead
        exempt.add("snr_db")
    if any(key.partition(".")[0] == "scheduling" for key in changed):
        exempt |= _SCHEDULING_KEYS
    if isinstance(config.link.attack, DataAttack):
        exempt.add("attack")
    if keys := [f"link.{key}" for key in changed if key.partition(".")[0] not in exempt]:
        warn(
            f"{', '.join(keys)}: no effect, as {config.algorithm.name} sends nothing; "
            "leave the link at its defaults, or choose another algorithm"
        )
