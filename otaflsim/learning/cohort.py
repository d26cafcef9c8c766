"""A cohort of clients that compute together, and the learning task that they work on."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Literal, TypeAlias

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import to_device_of
from otaflsim.data.samples import Samples
from otaflsim.learning.batches import draw_rows
from otaflsim.learning.objectives import Classification, Objective
from otaflsim.learning.parts import Features

if TYPE_CHECKING:
    from otaflsim.learning.engine import Engine
    from otaflsim.learning.engine.gradients import Gradient, Weights

State: TypeAlias = "dict[str, torch.Tensor]"


@dataclass(frozen=True)
class Task:
    """The parts of a learning problem that stay fixed through a run.

    A task holds no test or validation data.
    """

    engine: Engine
    """The gradient engine, which runs the model on each client's flat weight vector."""
    train: Sequence[Samples]
    """Every client's training data."""
    classes: int
    """The number of classes, or 0 if the targets are continuous values. Labels run from 0."""
    key: Key
    """The run's root random key, ``Key(seed)``. For each purpose, draw from a child key that is
    named after it."""
    objective: Objective = field(default_factory=Classification)
    """The training loss and the test score."""

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return each sample's loss [m] under the objective, given the ``outputs`` [m, ...]."""
        return self.objective.loss(self.objective.predictions(outputs, targets), targets)

    @cached_property
    def mean_size(self) -> float:
        """The mean number of training samples per client."""
        return sum(map(len, self.train)) / len(self.train)

    @cached_property
    def features(self) -> Features:
        """The model, split into its feature extractor and its classifier."""
        return Features(self.engine, self.train[0].x[:2])

    @cached_property
    def pooled(self) -> Samples:
        """All clients' training data together, for centralised baselines."""
        return Batch.of(self.train).samples


@dataclass(frozen=True)
class Batch:
    """The samples of several clients, concatenated client by client without padding."""

    samples: Samples
    sizes: list[int]
    rows: list[np.ndarray] = field(default_factory=list)
    """The row indices of each client's samples in its training data, if a cohort drew the batch."""

    @classmethod
    def of(cls, parts: Sequence[Samples]) -> Batch:
        """Concatenate the samples of several clients into one batch."""
        joined = Samples(torch.cat([p.x for p in parts]), torch.cat([p.y for p in parts]))
        return cls(joined, [len(part) for part in parts])

    @classmethod
    def at(cls, data: Sequence[Samples], rows: list[np.ndarray]) -> Batch:
        """Return the batch of each client's ``rows`` of its ``data``, which are copied once."""
        sizes, first = [len(own) for own in rows], data[0]
        index = to_device_of(first.y, np.concatenate(rows), torch.int64)
        x = first.x.new_empty(len(index), *first.x.shape[1:])
        for own, at, part in zip(data, index.split(sizes), x.split(sizes), strict=True):
            torch.index_select(own.x, 0, at, out=part)
        y = np.concatenate([own.labels[at] for own, at in zip(data, rows, strict=True)])
        return cls(Samples(x, to_device_of(first.y, y)), sizes, rows)

    def client_means(self, values: torch.Tensor) -> torch.Tensor:
        """Return each client's mean [n] of the per-sample ``values`` [total]."""
        if len(set(self.sizes)) == 1:
            return values.view(len(self.sizes), -1).mean(1)
        counts = np.array(self.sizes)
        is_real = np.arange(counts.max()) < counts[:, None]
        places = to_device_of(values, np.flatnonzero(is_real), torch.int64)
        padded = values.new_zeros(is_real.size).index_copy(0, places, values)
        return padded.view(is_real.shape).sum(1) / to_device_of(values, counts)


class Inferred(list["torch.Tensor"]):
    """Each client's outputs, with the ``weights`` [n, d] and ``buffers`` [n, b] that gave them."""

    def __init__(
        self, outputs: Sequence[torch.Tensor], weights: torch.Tensor, buffers: torch.Tensor
    ) -> None:
        super().__init__(outputs)
        self._outputs, self.weights, self.buffers = outputs, weights, buffers

    @property
    def is_untouched(self) -> bool:
        """Whether the list still holds those outputs."""
        return list(map(id, self)) == list(map(id, self._outputs))


class Cohort:
    """A group of n clients that compute together, in one round or in one evaluation.

    Row i of any tensor belongs to the client ``clients[i]``.

    Attributes:
        task: the parts of the learning problem that stay fixed through the run.
        clients: the clients' ids.
        round: the zero-based number of the round.
        weights: the shared weights [n, d] as each client received them. Do not change them.
        buffers: each client's copy [n, b] of the BatchNorm statistics, which training updates.
        train: each client's training data.
        keys: each client's random key for this round.
    """

    def __init__(
        self,
        task: Task,
        clients: Sequence[int],
        weights: torch.Tensor,
        buffers: torch.Tensor,
        private: Sequence[State],
        key: Key,
        round: int,
        step: int | None = None,
    ) -> None:
        """Set up the cohort.

        If a round has several steps, ``step`` indexes the random draws in place of ``round``.
        """
        self.task = task
        self.clients = list(clients)
        self.round = round
        self.weights = weights.expand(len(clients), -1)
        self._private, self._key, self._step = private, key, round if step is None else step
        self.buffers = self.recall("buffers", buffers)
        self.train = [task.train[client] for client in clients]
        self.keys = [key.child(self._step, client) for client in clients]
        self._batches, self._passes = count(1), count(1)

    def recall(self, name: str, default: torch.Tensor) -> torch.Tensor:
        """Return a copy [n, k] of the private tensor that the clients kept as ``name``.

        A client that has kept none gets ``default``.
        """
        rows = zip(self._private, default.expand(len(self.clients), -1), strict=True)
        return torch.stack(
            [
                to_device_of(row, kept[name], kept[name].dtype) if name in kept else row
                for kept, row in rows
            ]
        )

    def using(self, *, buffers: torch.Tensor) -> Cohort:
        """Return a cohort for a second model, with its own BatchNorm statistics ``buffers``.

        It has the same clients and shares their random streams.
        """
        other = copy.copy(self)
        other.buffers = buffers
        return other

    def batch(self, size: int | Literal["full"]) -> Batch:
        """Draw a fresh batch of ``size`` samples for each client, without replacement.

        A client with fewer samples gives all that it has.
        """
        place, held = (self._key, self._step, next(self._batches)), list(map(len, self.train))
        return Batch.at(self.train, draw_rows(*place, self.clients, held, size))

    def forward(self, weights: torch.Tensor, batch: Batch, *, track: bool = True) -> torch.Tensor:
        """Run the model in training mode, and return its outputs [total, ...].

        With ``track=False`` the BatchNorm statistics in `buffers` are not updated.
        """
        buffers = self.buffers if track else self.buffers.clone()
        return self._forward(weights, batch.samples.x, batch.sizes, buffers, training=True)

    def infer(self, weights: torch.Tensor, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the model in evaluation mode, and return each client's outputs for its ``inputs``."""
        sizes = [len(x) for x in inputs]
        with torch.no_grad():
            outputs = self._forward(weights, torch.cat(list(inputs)), sizes, self.buffers, False)
        return Inferred(outputs.split(sizes), weights, self.buffers)

    def features(self, weights: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Run the model as `forward` does, but return the inputs of its classifier."""
        return self._body().forward(self.task.features.below_head(weights), batch)

    def infer_features(
        self, weights: torch.Tensor, inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Run the model as `infer` does, but return the inputs of its classifier."""
        return list(self._body().infer(self.task.features.below_head(weights), inputs))

    def loss(self, weights: torch.Tensor, batch: Batch, *, track: bool = True) -> torch.Tensor:
        """Return each client's mean loss [n] on ``batch`` under the objective."""
        return self._mean_losses(batch, self.forward(weights, batch, track=track))

    def gradient(
        self, weights: torch.Tensor | Weights, batch: Batch, *, track: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each client's gradient [n, d] of its `loss`, and that loss [n]."""
        gradient, loss = self._gradient(self.task.engine.by_name(weights), batch, track)
        return gradient.flat(), loss

    def descend(
        self, weights: torch.Tensor | Weights, batch: Batch, alpha: float
    ) -> tuple[Weights, torch.Tensor]:
        """Take one gradient step, and return w − α∇f(w) and the gradient's norm ‖∇f(w)‖ [n].

        The new weights are in an internal form that only `gradient` and `descend` accept. This is
        quicker than subtracting a `gradient`, because no client needs its own copy of the dense
        layers.
        """
        weights = self.task.engine.by_name(weights)
        return self._gradient(weights, batch, True)[0].step(weights, alpha)

    def _gradient(
        self, weights: Weights, batch: Batch, track: bool
    ) -> tuple[Gradient, torch.Tensor]:
        return self.task.engine.gradient(
            weights,
            batch.samples.x,
            batch.sizes,
            partial(self._mean_losses, batch),
            buffers=self.buffers if track else self.buffers.clone(),
            keys=self._pass_keys(),
        )

    def _mean_losses(self, batch: Batch, outputs: torch.Tensor) -> torch.Tensor:
        return batch.client_means(self.task.losses(outputs, batch.samples.y))

    def _pass_keys(self) -> list[Key]:
        number = next(self._passes)
        return [key.child("dropout", number) for key in self.keys]

    def _body(self) -> Cohort:
        other = copy.copy(self)
        other.task = replace(self.task, engine=self.task.features.body)
        return other

    def _forward(
        self,
        weights: torch.Tensor,
        x: torch.Tensor,
        sizes: list[int],
        buffers: torch.Tensor,
        training: bool,
    ) -> torch.Tensor:
        return self.task.engine.forward(
            weights, x, sizes, buffers=buffers, training=training, keys=self._pass_keys()
        )
