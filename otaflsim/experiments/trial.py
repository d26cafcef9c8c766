"""Checks on one client that a user's algorithm honours the settings that it inherits."""

from collections.abc import Sequence
from dataclasses import replace
from inspect import get_annotations

import torch

from otaflsim.core.errors import InputError
from otaflsim.data import Samples
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Cohort, State, Task
from otaflsim.learning.evaluation import PERSONALISED
from otaflsim.learning.newcomers import ready_for_test, with_newcomers
from otaflsim.learning.objectives import Classification

_INHERITED = {
    "inner_steps": "local",
    "local_steps": "local",
    "adapt_steps": "predict",
    "adapt_samples": "predict",
}
"""Maps keys of the built-in base classes to the method that must read each."""


def try_plug_in(algorithm: Algorithm, task: Task, server: State, new: Sequence[Samples]) -> None:
    """Check that a user's algorithm uses its objective and inherited keys, and serves new clients.

    ``server`` is the server's initial state, and ``new`` is the training data of any new clients.
    """
    with torch.random.fork_rng(devices=[]):
        if type(task.objective) is not Classification:
            _require_objective(algorithm, task, server)
        for key, method in _INHERITED.items():
            _require_read(algorithm, task, server, key, method)
        if new:
            _require_new_clients(algorithm, task, server, new[0])


def _require_objective(algorithm: Algorithm, task: Task, server: State) -> None:
    calls: list[None] = []

    def counted(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return task.objective.loss(outputs, targets)

    watched = task.objective.model_copy()
    vars(watched)["loss"] = counted
    cause = ""
    try:
        _work(algorithm, replace(task, objective=watched), server, "local")
    except InputError:
        raise
    except Exception as error:  # a user's code can raise anything
        cause = f" and fails ({_cause(error)})"
    if not calls:
        raise InputError(
            f"objective: {algorithm.name} never uses its loss{cause}; let its local method call "
            "cohort.loss or cohort.gradient, or remove objective"
        )


def _require_read(algorithm: Algorithm, task: Task, server: State, key: str, method: str) -> None:
    """Refuse an algorithm whose ``method`` ignores an inherited ``key`` that the user has set.

    The key is replaced by a value that is not a number. A method that reads it then fails, or gives
    another result.
    """
    kind = type(algorithm)
    declaring = next((base for base in kind.__mro__ if key in get_annotations(base)), None)
    if not declaring or not _is_ours(declaring) or _is_ours(getattr(kind, method)):
        return
    if getattr(algorithm, key) == kind.model_fields[key].default:
        return
    usual = _work(algorithm, task, server, method)
    try:
        without = _work(algorithm.model_copy(update={key: object()}), task, server, method)
    except Exception:  # a user's code can raise anything
        return
    if torch.equal(usual, without):
        raise InputError(
            f"algorithm.{key}: the {method} method of {algorithm.name} never reads it; read it "
            "there, remove the key, or declare it in that class if it is read elsewhere"
        )


def _is_ours(definition: object) -> bool:
    return definition.__module__.startswith("otaflsim.")


def _require_new_clients(algorithm: Algorithm, task: Task, server: State, samples: Samples) -> None:
    server, wider = _copy(server), with_newcomers(task, [samples])
    try:
        cohort = ready_for_test(algorithm, server, wider, [len(task.train)], 0)
        algorithm.predict(server, cohort, [samples.x[:2]])
    except Exception as error:
        raise InputError(
            f"data.new_clients: {algorithm.name} fails for a client that it did not train "
            f"({_cause(error)}); let it take ids beyond those that train, or remove the key"
        ) from error


def _work(algorithm: Algorithm, task: Task, server: State, method: str) -> torch.Tensor:
    """Return all that the client with the most data computes in ``method``, as one vector."""
    server = _copy(server)
    client = max(range(len(task.train)), key=lambda client: len(task.train[client]))
    weights = algorithm.broadcast(server, task, [client])
    cohort = Cohort(task, [client], weights, server["buffers"], [{}], task.key.child("trial"), 0)
    if method == "predict":
        return algorithm.predict(server, cohort, [cohort.train[0].x[:8]])[PERSONALISED][0]
    upload = algorithm.local(server, cohort)
    parts = upload.update, *upload.streams.values(), *upload.private.values()
    return torch.cat([part.detach().flatten() for part in parts])


def _copy(server: State) -> State:
    """Copy ``server``, because the run starts from it and a plug-in may write to it."""
    return {name: tensor.clone() for name, tensor in server.items()}


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).partition("\n")[0]
