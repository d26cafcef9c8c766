"""Federated distillation, after Ahn, Simeone and Kang (arXiv 1907.02745)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import to_device_of
from otaflsim.learning.algorithms.base import Received, Upload
from otaflsim.learning.algorithms.local import Local
from otaflsim.learning.cohort import Batch, Cohort, State, Task
from otaflsim.learning.prototypes import class_means, holdings


class FedDistill(Local):
    """Clients keep their own models, and share only the mean logits of each class.

    A sample of class y with logits z has the loss (1 − λ)·CE(y, z) + λ·CE(softmax t_y, z), where CE
    is the cross-entropy. The target t_y is the mean of the logits of the other clients that hold
    class y. If no upload from such a client has arrived, λ is 0 for that class.
    """

    needs_class_labels: ClassVar[bool] = True
    participants: ClassVar[int | None] = None
    sends_over_link: ClassVar[bool] = True
    uploads_add_up: ClassVar[bool] = False

    distillation: float = Field(0.5, ge=0, le=1)
    """The weight λ of the distillation loss. At 0, each client trains alone."""

    def start(self, task: Task) -> State:
        server = super().start(task)
        logits = server["weights"].new_zeros(task.classes, task.classes)
        heard = logits.new_zeros(len(task.train))
        return {**server, "logits": logits, "holders": logits[0].clone(), "heard": heard}

    def why_not_stale(self) -> str:
        return "it is a table of logits, which a weight for staleness would flatten"

    def broadcast(self, server: State, task: Task, clients: Sequence[int]) -> torch.Tensor:
        return server["logits"].flatten()

    def local(self, server: State, cohort: Cohort) -> Upload:
        holds = holdings(cohort).to(cohort.weights)
        targets, has_target = self.targets(server, cohort, holds)
        soft, shares = targets.softmax(-1), self.distillation * has_target.to(holds)

        def gradient(weights: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
            weights, y = weights.detach().requires_grad_(), batch.samples.y
            owner = to_device_of(y, np.repeat(range(len(weights)), batch.sizes))
            logits = cohort.forward(weights, batch)
            imitation = -(soft[owner, y] * logits.log_softmax(1)).sum(1)
            loss = batch.client_means(
                cohort.task.losses(logits, y).lerp(imitation, shares[owner, y])
            )
            return torch.autograd.grad(loss.sum(), weights)[0], loss.detach()

        start = cohort.recall("weights", server["weights"])
        end, loss = self.descend(start, gradient, self.batches(cohort))
        pairs = zip(cohort.infer(end, [data.x for data in cohort.train]), cohort.train, strict=True)
        means = torch.stack([class_means(z, data.y, cohort.task.classes) for z, data in pairs])
        # Softmax ignores a row's mean, so sending it would only spend power.
        sent = ((means - means.mean(2, keepdim=True)) * holds[..., None]).flatten(1)
        private = {"weights": end, "logits": sent}
        return Upload(sent, {"holds": holds.bool()}, logs={"loss": loss}, private=private)

    def targets(
        self, server: State, cohort: Cohort, holds: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the other clients' mean logits [n, classes, classes], and where they exist.

        Let K clients hold a class, with mean logits m. A client whose own upload is in that mean
        removes it, and takes (K·m − own)/(K − 1).
        """
        # New clients have the ids past the population, and were never heard.
        ids = to_device_of(holds, np.minimum(cohort.clients, len(server["heard"])), torch.int64)
        heard = torch.nn.functional.pad(server["heard"], (0, 1))[ids]
        shape, counted = server["logits"].shape, heard[:, None] * holds
        own = cohort.recall("logits", torch.zeros_like(cohort.weights[0])).unflatten(1, shape)
        total = cohort.weights.unflatten(1, shape) * server["holders"][:, None]
        others = server["holders"] - counted
        return (total - own * counted[..., None]) / others.clamp_min(1)[..., None], others > 0

    def update(self, server: State, received: Received) -> State:
        share = received.side["holds"][:, None]
        logits = torch.where(share > 0, received.update.view(len(share), -1) / share, 0)
        heard = to_device_of(share, np.isin(range(len(server["heard"])), received.heard))
        holders = (share[:, 0] * len(received.heard)).round()
        return {**server, "logits": logits, "holders": holders, "heard": heard}

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        keys = super().ineffective_keys(task, rounds)
        if rounds == 1:
            keys["distillation"] = "the first round has no logits to imitate; raise rounds"
        return keys

    def upload_size(self, task: Task) -> int:
        return task.classes**2
