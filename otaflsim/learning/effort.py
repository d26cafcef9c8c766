"""Counts the work that a client does in a round, in units of one sample's gradient.

A forward pass is a third of a unit, and its backward pass is two thirds. A Hessian-vector product
is two units.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from otaflsim.core.declarations import still_holds
from otaflsim.core.errors import InputError
from otaflsim.core.family import is_built_in
from otaflsim.core.lazy import np, torch
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Batch, Cohort, Task

if TYPE_CHECKING:
    from otaflsim.learning.engine.gradients import Gradient, Weights

_FORWARD, _BACKWARD, _HESSIAN = 1, 2, 6  # in thirds, so that the sums are exact
_LOCAL_WORK_METHODS = ("local", "train", "descend", "batches", "_meta_gradient_at")


def declared_samples(algorithm: Algorithm, task: Task, clients: Sequence[int]) -> np.ndarray | None:
    """Return the counts [n] that the algorithm declares in ``samples_processed``.

    Return None if it declares none, or if a subclass may have changed the work that they count.
    """
    kind = type(algorithm)
    is_inherited = kind.samples_processed.__module__.startswith("otaflsim.")
    if not still_holds(
        kind, "samples_processed", _LOCAL_WORK_METHODS
    ) or is_inherited > is_built_in(algorithm):
        return None
    counts = [algorithm.samples_processed(task, client) for client in clients]
    if all(count is None for count in counts):
        return None
    if not all(isinstance(count, Real) and 0 <= float(count) < math.inf for count in counts):
        raise InputError("algorithm: samples_processed must give each client a number of 0 or more")
    return np.array(counts, float)


class CountingCohort(Cohort):
    """A cohort that counts every pass through the model, those that autograd makes included."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._thirds = np.zeros(len(self.clients), np.int64)  # the cohort's copies share it

    def samples(self, algorithm: Algorithm) -> np.ndarray:
        """Return each client's count [n], once ``algorithm`` has done its local work."""
        if not self._thirds.any():
            raise InputError(
                f"devices: {algorithm.name} passes no sample through its cohort, so its computing "
                "cannot be timed; define samples_processed in its class"
            )
        return self._thirds / (_FORWARD + _BACKWARD)

    def _gradient(
        self, weights: Weights, batch: Batch, track: bool
    ) -> tuple[Gradient, torch.Tensor]:
        self._thirds += (_FORWARD + _BACKWARD) * np.array(batch.sizes)
        return super()._gradient(weights, batch, track)

    def _forward(
        self,
        weights: torch.Tensor,
        x: torch.Tensor,
        sizes: list[int],
        buffers: torch.Tensor,
        training: bool,
    ) -> torch.Tensor:
        outputs, has_graph = super()._forward(weights, x, sizes, buffers, training), False
        self._thirds += _FORWARD * np.array(sizes)

        def count(_: torch.Tensor) -> None:
            # A pass that follows one with create_graph differentiates that gradient.
            nonlocal has_graph
            self._thirds += (_HESSIAN if has_graph else _BACKWARD) * np.array(sizes)
            has_graph |= torch.is_grad_enabled()

        if outputs.requires_grad:
            outputs.register_hook(count)
        return outputs
