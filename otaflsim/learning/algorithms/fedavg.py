"""FedAvg, written so that a variant changes what is shared, how it trains, or the server's step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Received, Upload
from otaflsim.learning.algorithms.local_sgd import LocalSgd
from otaflsim.learning.batches import batch_length
from otaflsim.learning.cohort import Cohort, State, Task


class FedAvg(LocalSgd):
    """Clients train the shared model, and the server adds the mean of their changes."""

    weighting: Literal["size", "uniform"] = "size"
    """How the server weights the clients. ``size`` weights each by its number of training samples,
    and ``uniform`` weights them equally."""

    def shared(self, task: Task, round: int) -> torch.Tensor | None:
        """Return a mask [d] of the weights that are averaged, or None for all of them.

        Each client keeps the other weights private.
        """
        return None

    def train(self, cohort: Cohort, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Train locally from ``weights`` [n, d], and return the new weights and the losses [n]."""
        return self.descend(weights, cohort.gradient, self.batches(cohort))

    def samples_processed(self, task: Task, client: int) -> float:
        return self.local_steps * batch_length(len(task.train[client]), self.batch_size)

    def local(self, server: State, cohort: Cohort) -> Upload:
        start = self.own_weights(cohort)
        end, loss = self.train(cohort, start)
        shared = self.shared(cohort.task, cohort.round)
        if shared is None:
            return self.upload(cohort, end - start, loss)
        return self.upload(cohort, (end - start)[:, shared], loss, weights=end[:, ~shared])

    def update(self, server: State, received: Received) -> State:
        return {**server, "weights": server["weights"] + self.mean_change(received)}

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        return {"accuracy": cohort.infer(self.own_weights(cohort), inputs)}

    def has_usable_model(self, task: Task) -> bool:
        return super().has_usable_model(task) and self.shared(task, 0) is None

    def own_weights(self, cohort: Cohort) -> torch.Tensor:
        """Return the received weights [n, d], with each client's private weights put in."""
        shared = self.shared(cohort.task, cohort.round)
        if shared is None:
            return cohort.weights
        weights = cohort.weights.clone()
        weights[:, ~shared] = cohort.recall("weights", weights[:, ~shared])
        return weights

    def upload(
        self, cohort: Cohort, change: torch.Tensor, loss: torch.Tensor, **private: torch.Tensor
    ) -> Upload:
        """Return the upload of ``change`` [n, k], with the weighting and the private state."""
        by_size = self.weighting == "size"
        return Upload(change, logs={"loss": loss}, private=private, by_size=by_size)

    def mean_change(self, received: Received) -> torch.Tensor:
        """Return the weighted mean [d] of the clients' changes. It is zero for private weights."""
        return self.spread(received.update, received)

    def spread(self, values: torch.Tensor, received: Received) -> torch.Tensor:
        """Expand ``values`` [..., k] of the shared weights to all weights [..., d], with zeros."""
        shared = self.shared(received.task, received.round)
        if shared is None:
            return values
        whole = values.new_zeros(*values.shape[:-1], len(shared))
        whole[..., shared] = values
        return whole
