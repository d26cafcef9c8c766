"""Builds the personalised model of a new client, which takes raw inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from otaflsim.core.transfer import in_precision
from otaflsim.data import DataConfig
from otaflsim.data.encoding import Encoding
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Inferred, State, Task
from otaflsim.learning.engine.modules import outputs_of
from otaflsim.learning.evaluation import PERSONALISED
from otaflsim.learning.newcomers import first_visit, ready_for_test
from otaflsim.learning.objectives import Objective


@dataclass(frozen=True)
class RawConverter:
    """Converts raw inputs for a run's network, and converts its outputs to predictions."""

    encoding: Encoding
    data: DataConfig | None
    """The data's settings. It is None if the clients were tensors, which are used as given."""
    objective: Objective
    dtype: torch.dtype

    def inputs(self, raw: Any) -> Tensor:
        return in_precision(self.encoding.inputs(raw, self.data), self.dtype)

    def outputs(self, result: object) -> Tensor:
        return self.objective.predictions(outputs_of(result), self.encoding.blank(0)[1])


class OnRawInputs(nn.Module):
    """Wraps ``network`` so that it takes raw inputs and returns the objective's predictions."""

    def __init__(self, network: Callable[[Tensor], object], ends: RawConverter) -> None:
        super().__init__()
        self.network, self._ends = network, ends

    def forward(self, x: Any) -> Tensor:
        x = self._ends.inputs(x)
        return self._ends.outputs(self.network(x.to(next(self.parameters(), x).device)))


def personal_network(
    algorithm: Algorithm, server: State, task: Task, round: int
) -> Callable[[Tensor], object]:
    """Return the predictor of a new client, which is the last client of ``task``.

    It is a plain module if one gives the same outputs as the algorithm's ``predict``.
    """
    client = len(task.train) - 1
    private = first_visit(algorithm, server, task, [client], round)
    rule = _AlgorithmPredictor(algorithm, server, task, round, private)
    outputs = rule.outputs(x := task.train[client].x[:2])
    if isinstance(outputs, Inferred) and outputs.is_untouched:
        module = task.engine.module_with(outputs.weights[0], outputs.buffers[0]).eval()
        with torch.no_grad():  # a plug-in may have changed the inputs or the outputs in place
            found = outputs_of(module(x.clone()))
        if found.shape == outputs[0].shape and found.allclose(outputs[0], rtol=1e-3, atol=1e-4):
            return module
    return rule


@dataclass(frozen=True)
class _AlgorithmPredictor:
    """Predicts through an algorithm that needs more than weights, such as prototypes."""

    algorithm: Algorithm
    server: State
    task: Task
    round: int
    private: list[State]

    def __call__(self, x: Tensor) -> Tensor:
        return self.outputs(x)[0]

    @torch.enable_grad()
    def outputs(self, x: Tensor) -> list[Tensor]:
        algorithm, server, clients = self.algorithm, self.server, [len(self.task.train) - 1]
        cohort = ready_for_test(algorithm, server, self.task, clients, self.round, self.private)
        return algorithm.predict(server, cohort, [x])[PERSONALISED]
