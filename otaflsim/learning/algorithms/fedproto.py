"""FedProto: private networks that share only their class means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from pydantic import NonNegativeFloat

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Received, Scores, Upload
from otaflsim.learning.algorithms.local_sgd import LocalSgd
from otaflsim.learning.cohort import Batch, Cohort, State, Task
from otaflsim.learning.optimizers import Decay
from otaflsim.learning.prototypes import class_means, holdings, squared_distances


class FedProto(LocalSgd):
    """FedProto: clients keep their own networks, and share only their class prototypes.

    A prototype c is the mean of a class's features z. A client minimises f + λ·mean (z − c_y)²,
    where c_y is the global prototype of a sample's class. It classifies by the nearest global
    prototype.
    """

    needs_class_labels: ClassVar[bool] = True
    scores_are: ClassVar[Scores] = "logits"
    shares_whole_model: ClassVar[bool] = False
    shares_buffers: ClassVar[bool] = False
    uploads_residuals: ClassVar[bool] = True

    momentum: Decay = 0.5
    """The momentum of the clients' SGD."""
    penalty: NonNegativeFloat = 1.0
    """The weight λ of the penalty that pulls features towards their global prototypes."""

    def start(self, task: Task) -> State:
        server = super().start(task)
        prototypes = server["weights"].new_zeros(task.classes, task.features.size)
        return {**server, "prototypes": prototypes, "known": prototypes.new_zeros(task.classes)}

    def why_not_stale(self) -> str:
        return "it is a correction to an old prototype, which other clients have corrected since"

    def needs_everyone(self, round: int) -> bool:
        return round == 0

    def broadcast(self, server: State, task: Task, clients: Sequence[int]) -> torch.Tensor:
        return server["prototypes"].flatten()

    def local(self, server: State, cohort: Cohort) -> Upload:
        classes = cohort.task.classes
        heard = cohort.weights.unflatten(1, (classes, -1))

        def gradient(weights: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
            weights, losses = weights.detach().requires_grad_(), []
            features = cohort.features(weights, batch).split(batch.sizes)
            labels = batch.samples.y.split(batch.sizes)
            for w, z, y, prototypes in zip(weights, features, labels, heard, strict=True):
                fit = cohort.task.losses(cohort.task.features.logits(w, z), y).mean()
                pull = ((z - prototypes[y]).square().mean(1) * server["known"][y]).mean()
                losses.append(fit + self.penalty * pull)
            loss = torch.stack(losses)
            return torch.autograd.grad(loss.sum(), weights)[0], loss.detach()

        start = cohort.recall("weights", server["weights"])
        end, loss = self.descend(start, gradient, self.batches(cohort))
        features = cohort.infer_features(end, [data.x for data in cohort.train])
        pairs = zip(features, cohort.train, strict=True)
        means = torch.stack([class_means(z, data.y, classes) for z, data in pairs])
        holds = holdings(cohort).to(means)
        # Clients send differences from the global prototypes, because fading scales whatever is
        # sent.
        change = ((means - heard) * holds[..., None]).flatten(1)
        side = {"holds": holds, "lengths": means.norm(dim=2)}
        return Upload(change, side, logs={"loss": loss}, private={"weights": end})

    def update(self, server: State, received: Received) -> State:
        holders, lengths = (received.side[name][:, None] for name in ("holds", "lengths"))
        moved = server["prototypes"] + received.update.view(len(holders), -1) / holders
        # A mean of vectors is never longer than their mean length, so clip it to that. Otherwise
        # one round's noise would be the next round's signal, and would grow without bound at a low
        # SNR.
        length, most = moved.norm(dim=1, keepdim=True), lengths / holders
        moved = torch.where(length > most, moved * most / length, moved)
        prototypes = torch.where(holders > 0, moved, server["prototypes"])
        known = server["known"].maximum(received.side["holds"].sign())
        return {**server, "prototypes": prototypes, "known": known}

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        features = cohort.infer_features(cohort.recall("weights", server["weights"]), inputs)
        own = holdings(cohort)
        known = own & (server["known"] > 0)
        candidates = torch.where(known.any(1, keepdim=True), known, own)
        scores = [
            torch.where(holds, -squared_distances(z, server["prototypes"]), -torch.inf)
            for z, holds in zip(features, candidates, strict=True)
        ]
        return {"accuracy": scores}

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        keys = super().ineffective_keys(task, rounds)
        if self.penalty and rounds == 1:
            keys["penalty"] = "the first round has no prototypes to pull towards; raise rounds"
        return keys

    def upload_size(self, task: Task) -> int:
        return task.classes * task.features.size
