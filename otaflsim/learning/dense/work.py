"""The clients' work in a round and in an evaluation, for S runs that share their data and seed."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from otaflsim.core.family import is_built_in
from otaflsim.core.transfer import to_device_of
from otaflsim.data import Federation, Samples
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.algorithms.fedsgd import FedSgd
from otaflsim.learning.algorithms.fomaml import Fomaml
from otaflsim.learning.algorithms.maml import Maml
from otaflsim.learning.batches import draw_rows, first_rows
from otaflsim.learning.cohort import Task
from otaflsim.learning.dense.gradients import Gradients, Uploads
from otaflsim.learning.dense.inputs import Pool, Rows, keeps_grams
from otaflsim.learning.dense.network import Architecture, Network, Shared
from otaflsim.learning.evaluation import PERSONALISED

# The values that a chunk may hold in one run: few enough for a CPU's cache, and enough to keep a
# GPU busy.
_CPU_VALUES, _GPU_VALUES = 2**20, 2**24
# Padding may add this fraction to a chunk's values, plus as many values as cost about the same as
# starting a new chunk.
_PADDING_SHARE, _CPU_PADDING, _GPU_PADDING = 0.2, 2**16, 2**22
_CHUNK_COPIES = 6


class Run(NamedTuple):
    """All that differs between the runs."""

    weights: Tensor
    alpha: float


class Computed(NamedTuple):
    """What a chunk of clients has computed in all the runs."""

    gradients: Gradients
    logs: dict[str, Tensor]
    """Values [S, n] for the metrics."""

    def of_run(self, run: int) -> tuple[Uploads, dict[str, Tensor]]:
        return Uploads(self.gradients, [run]), {name: v[run] for name, v in self.logs.items()}


class DenseWork:
    """Computes the results of `Algorithm.local` and `Algorithm.predict`, with the same batches."""

    def __init__(
        self,
        architecture: Architecture,
        algorithm: FedSgd | Fomaml | Maml,
        task: Task,
        data: Federation,
    ) -> None:
        self._architecture, self.algorithm, self._task = architecture, algorithm, task
        self._data, self._sizes = data, [len(own) for own in data.train]
        self._is_maml, self._is_on_cpu = isinstance(algorithm, Maml), data.train[0].x.is_cpu
        self.key, self.population, self.d = task.key, len(self._sizes), task.engine.size
        # Each chunk's sums pass over all d entries, so a large model needs large chunks.
        self._room = max(_CPU_VALUES, self.d // 2)
        self._tests: dict[tuple[int, ...], tuple[Rows, Rows]] = {}

    @classmethod
    def of(cls, algorithm: Algorithm, task: Task, data: Federation) -> Self | None:
        """Return None unless the algorithm, the objective and the model all suit this route."""
        if type(algorithm) not in (FedSgd, Fomaml, Maml) or not is_built_in(task.objective):
            return None
        assert isinstance(algorithm, FedSgd | Fomaml | Maml)
        x, sizes = data.train[0].x, [len(own) for own in data.train]
        architecture = Architecture.of(task.engine.chain, x, keeps_grams(sizes, x[0].numel()))
        if architecture is None or getattr(algorithm, "local_steps", 1) > 1:
            return None
        return cls(architecture, algorithm, task, data)

    def values_of_run(self, clients: int) -> int:
        """Return about how many values one more run holds, in a round or in a test."""
        passes = getattr(self.algorithm, "inner_steps", 0) + 1
        rank = min(self.algorithm.samples_per_pass(self._task), max(self._sizes))
        tested = sum(map(len, chain(self._data.test, self._data.validation or ())))
        outputs = 2 * tested * self._architecture.shapes[-1][0]
        chunk = min(sum(map(self._values, self._sizes)), self._room)
        chunk = max(chunk, self._values(max(self._sizes)))
        return 2 * passes * clients * self._values(rank) + outputs + _CHUNK_COPIES * chunk

    def chunks_of_round(self, clients: Sequence[int], most: int) -> Iterator[list[int]]:
        """Split ``clients`` into chunks of at most ``most``, whose batches are of similar size."""
        size = self.algorithm.batch_size
        ranks = {
            c: self._sizes[c] if size == "full" else min(self._sizes[c], size) for c in clients
        }
        return self._chunks(ranks, most)

    def chunks_of_tests(self, most: int) -> Iterator[list[int]]:
        """Split all clients into chunks of similar numbers of adaptation and test samples."""
        adapted_on = np.minimum(self._sizes, self.algorithm.adapt_samples or max(self._sizes))
        ranks = dict(enumerate(np.maximum(adapted_on, self._held_out.sizes).tolist()))
        return self._chunks(ranks, most)

    def uploads(self, runs: Sequence[Run], round: int, clients: Sequence[int]) -> Computed:
        """Compute what ``clients`` upload in the zero-based ``round``, in each of the ``runs``."""
        (start, alpha), losses = self._start(runs), self._task.losses
        key, held = self._task.key.child("training"), [self._sizes[c] for c in clients]
        steps, size = getattr(self.algorithm, "inner_steps", 0), self.algorithm.batch_size
        *inner, outer = (
            Rows(self._train, clients, draw_rows(key, round, number, clients, held, size))
            for number in range(1, steps + 2)
        )
        network = start = start.second_order(len(clients), outer.rank) if self._is_maml else start
        passes, norms = [], None
        *firsts, last = start.first_products([*inner, outer])
        for rows, first in zip(inner, firsts, strict=True):
            passes.append(done := network.forward(rows, first))
            gradient = network.gradient(done, network.loss(rows, done, losses))
            norms = gradient.norms if norms is None else norms
            network = network.stepped(gradient, alpha)
        passes.append(done := network.forward(outer, last))
        loss = network.loss(outer, done, losses)
        sent = start.meta_gradient(passes, loss) if self._is_maml else network.gradient(done, loss)
        logs = {"loss": loss.detach(), "grad_norm": sent.norms if norms is None else norms}
        return Computed(sent, logs)

    def predictions(self, runs: Sequence[Run], clients: Sequence[int]) -> list[dict[str, Tensor]]:
        """Compute each run's outputs for the clients' test and validation samples, by metric."""
        if not self._held_out.sizes[list(clients)].any():
            return [{} for _ in runs]
        (start, alpha), (own, tested) = self._start(runs), self._rows_of_test(tuple(clients))
        network, first = start, start.layers[0]
        assert isinstance(first, Shared)
        [z] = start.first_products([own]) if self.algorithm.adapt_steps else [None]
        for _ in range(self.algorithm.adapt_steps):
            done = network.forward(own, z)
            gradient = network.gradient(done, network.loss(own, done, self._task.losses))
            network = network.stepped(gradient, alpha)
        with torch.no_grad():
            z = tested.affine(first.weight, first.bias)
            after, before = (tested.unpadded(n.forward(tested, z).result) for n in (network, start))
        pairs = zip(after, before, strict=True)
        return [{PERSONALISED: one, f"{PERSONALISED}_unadapted": other} for one, other in pairs]

    @cached_property
    def _train(self) -> Pool:
        return Pool(self._data.train)

    @cached_property
    def _held_out(self) -> Pool:
        data = self._data
        pairs = zip(data.test, data.validation or (), strict=False)
        both = [Samples(torch.cat([a.x, b.x]), torch.cat([a.y, b.y])) for a, b in pairs]
        return Pool(both or data.test)

    def _rows_of_test(self, clients: tuple[int, ...]) -> tuple[Rows, Rows]:
        """Return the clients' adaptation and test rows, cached along with their Gram matrix."""
        if clients not in self._tests:
            key, count, sizes = self._task.key, self.algorithm.adapt_samples, self._sizes
            own = [
                first_rows(key, c, self._data.train[c], count) if count else np.arange(sizes[c])
                for c in clients
            ]
            tested = [np.arange(self._held_out.sizes[c]) for c in clients]
            rows = Rows(self._train, clients, own), Rows(self._held_out, clients, tested)
            self._tests[clients] = rows
        return self._tests[clients]

    def _start(self, runs: Sequence[Run]) -> tuple[Network, Tensor]:
        weights = torch.stack([r.weights for r in runs]) if runs[1:] else runs[0].weights[None]
        alpha = to_device_of(weights, [run.alpha for run in runs])
        return Network.of(self._architecture, weights), alpha

    def _values(self, rank: int) -> int:
        return self._architecture.values_of_client(rank, second_order=self._is_maml)

    def _chunks(self, ranks: dict[int, int], most: int) -> Iterator[list[int]]:
        """Split clients into chunks by their numbers of rows, ``ranks``.

        The split does not depend on the number of runs, so neither does the order of the sums.
        """
        room = self._room if self._is_on_cpu else max(self._room, _GPU_VALUES)
        free = _CPU_PADDING if self._is_on_cpu else _GPU_PADDING
        values = {rank: self._values(rank) for rank in set(ranks.values())}
        chunk: list[int] = []
        widest = needed = 0
        for client in sorted(ranks, key=lambda client: -ranks[client]):
            own = values[ranks[client]]
            widest, needed = max(widest, own), needed + own
            padded = widest * (len(chunk) + 1)
            limit = min(room, needed * (1 + _PADDING_SHARE) + free)
            if chunk and (len(chunk) == most or padded > limit):
                yield sorted(chunk)
                chunk, widest, needed = [], own, own
            chunk.append(client)
        if chunk:
            yield sorted(chunk)
