"""Whether a user's algorithm honours the settings that it inherits, found on one client."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from otaflsim.core.errors import InputError, warn
from otaflsim.data import Samples
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Cohort, Task
from otaflsim.learning.evaluation import PERSONALISED
from otaflsim.learning.newcomers import ready_for_test, with_newcomers
from otaflsim.learning.objectives import Classification

_INHERITED = {
    "inner_steps": "local",
    "local_steps": "local",
    "adapt_steps": "predict",
    "adapt_samples": "predict",
}
"""Keys of the built-in bases, and the method that reads each."""


def try_plug_in(algorithm: Algorithm, task: Task, new: Sequence[Samples]) -> None:
    """``new`` holds the training data of the new clients, if there are any."""
    with torch.random.fork_rng(devices=[]):
        if type(task.objective) is not Classification:
            _require_objective(algorithm, task)
        for key, method in _INHERITED.items():
            _warn_if_unread(algorithm, task, key, method)
        if new:
            _require_new_clients(algorithm, task, new[0])


def _require_objective(algorithm: Algorithm, task: Task) -> None:
    calls: list[None] = []

    def counted(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return task.objective.loss(outputs, targets)

    watched = task.objective.model_copy()
    vars(watched)["loss"] = counted
    cause = ""
    try:
        _work(algorithm, replace(task, objective=watched), "local")
    except InputError:
        raise
    except Exception as error:  # a user's code can raise anything
        cause = f" and fails ({_cause(error)})"
    if not calls:
        raise InputError(
            f"objective: {algorithm.name} never uses its loss{cause}; let its local method call "
            "cohort.loss or cohort.gradient, or remove objective"
        )


def _warn_if_unread(algorithm: Algorithm, task: Task, key: str, method: str) -> None:
    value, inherited = getattr(algorithm, key, None), getattr(type(algorithm), method).__module__
    if value is None or inherited.startswith("otaflsim."):
        return
    default = type(algorithm).model_fields[key].default
    if value != default:
        usual = algorithm.model_copy(update={key: default})
        if torch.equal(_work(algorithm, task, method), _work(usual, task, method)):
            warn(
                f"algorithm.{key}: no effect, as the {method} method of {algorithm.name} gives "
                "the same without it; read the key there, or remove it"
            )


def _require_new_clients(algorithm: Algorithm, task: Task, samples: Samples) -> None:
    server, wider = algorithm.start(task), with_newcomers(task, [samples])
    try:
        cohort = ready_for_test(algorithm, server, wider, [len(task.train)], 0)
        algorithm.predict(server, cohort, [samples.x[:2]])
    except Exception as error:
        raise InputError(
            f"data.new_clients: {algorithm.name} fails for a client that it did not train "
            f"({_cause(error)}); let it take ids beyond those that train, or remove the key"
        ) from error


def _work(algorithm: Algorithm, task: Task, method: str) -> torch.Tensor:
    """All that the largest client computes by ``method``, in one vector."""
    server = algorithm.start(task)
    client = max(range(len(task.train)), key=lambda client: len(task.train[client]))
    weights = algorithm.broadcast(server, task, [client])
    cohort = Cohort(task, [client], weights, server["buffers"], [{}], task.key.child("trial"), 0)
    if method == "predict":
        return algorithm.predict(server, cohort, [cohort.train[0].x[:8]])[PERSONALISED][0]
    upload = algorithm.local(server, cohort)
    parts = upload.update, *upload.streams.values(), *upload.private.values()
    return torch.cat([part.detach().flatten() for part in parts])


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).partition("\n")[0]
