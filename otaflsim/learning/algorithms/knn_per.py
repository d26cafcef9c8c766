"""kNN-Per: personalisation by local memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field, PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Scores
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import Cohort, State, Task
from otaflsim.learning.prototypes import squared_distances


class KnnPer(FedAvg):
    """FedAvg, tested with λ·(a vote of the nearest local samples) + (1 − λ)·softmax."""

    needs_class_labels: ClassVar[bool] = True
    scores_are: ClassVar[Scores] = "probabilities"

    interpolation: float = Field(0.5, ge=0, le=1)
    """λ."""
    neighbours: PositiveInt = 10
    """k. A neighbour's vote weighs exp(−‖z − z′‖²/f), for f features."""

    def start(self, task: Task) -> State:
        _ = task.features  # refuses a model that has none
        return super().start(task)

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        stores = cohort.infer_features(cohort.weights, [data.x for data in cohort.train])
        queries = cohort.infer_features(cohort.weights, inputs)
        mixed, shared = [], []
        for weights, store, data, z in zip(
            cohort.weights, stores, cohort.train, queries, strict=True
        ):
            softmax = cohort.task.features.logits(weights, z).softmax(1)
            count = min(self.neighbours, len(store))
            distances, nearest = squared_distances(z, store).topk(count, largest=False)
            ballots = torch.nn.functional.one_hot(data.y[nearest], softmax.shape[1])
            vote = ((-distances / z.shape[1]).softmax(1)[..., None] * ballots).sum(1)
            mixed.append(softmax.lerp(vote, self.interpolation))
            shared.append(softmax)
        return {"accuracy": mixed, "accuracy_unadapted": shared}
