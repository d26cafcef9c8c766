"""The clients' optimiser, shared by every method that trains locally."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import ClassVar, Literal, TypeAlias

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.algorithms.scheduled import Scheduled
from otaflsim.learning.cohort import Batch, Cohort, Task
from otaflsim.learning.optimizers import Decay, clip

Gradient: TypeAlias = "Callable[[torch.Tensor, Batch], tuple[torch.Tensor, torch.Tensor]]"


class LocalSgd(Scheduled):
    """Clients run SGD as torch does. The momentum starts from zero in each round."""

    participants: ClassVar[int | None] = 5

    local_steps: PositiveInt = 20
    """The number of SGD steps that a client takes in a round, each on a fresh batch."""
    batch_size: PositiveInt | Literal["full"] = 64
    """The number of samples in a batch. ``full`` takes all of a client's training samples."""
    learning_rate: PositiveFloat = 0.01
    """The clients' step size."""
    momentum: Decay = 0.9
    """The momentum of the clients' SGD."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay (L2 coefficient) of the clients' SGD."""
    clip_norm: PositiveFloat | None = None
    """The norm to which a local gradient is clipped if it is longer."""

    def samples_per_pass(self, task: Task) -> int:
        return max(map(len, task.train)) if self.batch_size == "full" else self.batch_size

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        keys = super().ineffective_keys(task, rounds)
        if self.momentum and self.longest_descent() == 1:
            reason = "it starts afresh in each round, and a round has one step"
            keys["momentum"] = f"{reason}; raise algorithm.local_steps"
        return keys

    def longest_descent(self) -> int:
        """Return the largest number of steps in one call of `descend`."""
        return self.local_steps

    def batches(self, cohort: Cohort, steps: int | None = None) -> Iterable[Batch]:
        """Yield a fresh batch for each of ``steps`` steps, by default `local_steps`."""
        count = self.local_steps if steps is None else steps
        return (cohort.batch(self.batch_size) for _ in range(count))

    def descend(
        self,
        weights: torch.Tensor,
        gradient: Gradient,
        batches: Iterable[Batch],
        only: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Take an SGD step on each batch. Return the weights [n, d] and the mean loss [n].

        With a mask ``only`` [d], the other weights stay as they are.
        """
        velocity, losses = torch.zeros_like(weights), []
        for batch in batches:
            slope, loss = gradient(weights, batch)
            if self.clip_norm:
                slope = clip(slope if only is None else slope * only, self.clip_norm)
            velocity = velocity.mul_(self.momentum).add_(slope)
            velocity.add_(weights, alpha=self.weight_decay)
            weights = weights.add(
                velocity if only is None else velocity * only, alpha=-self.learning_rate
            )
            losses.append(loss)
        return weights, torch.stack(losses).mean(0)
