"""kNN-Per, which personalises a shared model with each client's nearest neighbours."""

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
    """kNN-Per: FedAvg whose predictions are mixed with a nearest-neighbour vote on local data.

    A client predicts λ·(the vote of its k nearest training samples) + (1 − λ)·softmax.
    """

    needs_class_labels: ClassVar[bool] = True
    scores_are: ClassVar[Scores] = "probabilities"

    interpolation: float = Field(0.5, ge=0, le=1)
    """The weight λ of the nearest-neighbour vote."""
    neighbours: PositiveInt = 10
    """The number k of neighbours. A neighbour's vote has the weight exp(−‖z − z′‖²/f), where z and
    z′ are the feature vectors and f is their length."""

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
