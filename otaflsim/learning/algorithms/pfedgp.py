"""pFedGP: a shared deep kernel below each client's own Gaussian processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.base import Scores
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import Batch, Cohort, State
from otaflsim.learning.gp_tree import GpTree


class PFedGp(FedAvg):
    """pFedGP: clients share an embedding, and classify with their own Gaussian processes (GPs).

    They train the embedding to maximise the predictive likelihood of a tree of Pólya-Gamma GPs.
    """

    embeds: ClassVar[bool] = True
    scores_are: ClassVar[Scores] = "probabilities"

    local_steps: PositiveInt = 1
    """The number of SGD steps that a client takes in a round."""
    batch_size: PositiveInt | Literal["full"] = "full"
    """The number of samples in a step. The GPs are conditioned on half of them, and predict the
    other half."""
    learning_rate: PositiveFloat = 0.05
    """The clients' step size."""
    weight_decay: NonNegativeFloat = 1e-3
    """The weight decay (L2 coefficient) of the clients' SGD."""
    clip_norm: PositiveFloat | None = 50.0
    """The norm to which a local gradient is clipped if it is longer."""
    weighting: Literal["size", "uniform"] = "uniform"
    """How the server weights the clients. ``size`` weights each by its number of training samples,
    and ``uniform`` weights them equally."""
    gibbs_steps: PositiveInt = 5
    """The number of Gibbs sweeps in each Markov chain."""
    chains: PositiveInt = 20
    """The number of Markov chains during training."""
    test_chains: PositiveInt = 30
    """The number of Markov chains during a test."""

    def train(self, cohort: Cohort, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        trees, _ = self._trees(cohort, self.chains)

        def gradient(w: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
            w = w.detach().requires_grad_()
            embedded = cohort.forward(w, batch).split(batch.sizes)
            own = zip(trees, embedded, batch.samples.y.split(batch.sizes), strict=True)
            loss = torch.stack([tree.loss(z, y) for tree, z, y in own])
            return torch.autograd.grad(loss.sum(), w)[0], loss.detach()

        return self.descend(weights, gradient, self.batches(cohort))

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        trees, embedded = self._trees(cohort, self.test_chains)
        own = zip(trees, embedded, cohort.train, cohort.infer(cohort.weights, inputs), strict=True)
        classes = cohort.task.classes
        return {
            "accuracy": [tree.predict(z, data.y, query, classes) for tree, z, data, query in own]
        }

    def _trees(self, cohort: Cohort, chains: int) -> tuple[list[GpTree], list[torch.Tensor]]:
        embedded = cohort.infer(cohort.weights, [data.x for data in cohort.train])
        return [
            GpTree(z, data.y, key.child("gp").numpy(), chains=chains, sweeps=self.gibbs_steps)
            for z, data, key in zip(embedded, cohort.train, cohort.keys, strict=True)
        ], embedded
