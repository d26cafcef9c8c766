"""The gradients of n clients in S runs. That of a large layer is kept as a sum of products δᵀx."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from otaflsim.core.factored import Factored
from otaflsim.core.norms import norms
from otaflsim.learning.dense.inputs import of_runs
from otaflsim.learning.engine.gradients import Gradient, Outer

_FORMED_ENTRIES = 2**22
# A squared norm below this fraction of its terms has lost too many digits to cancellation.
_LEAST_SHARE = 1e-2


class Term(NamedTuple):
    """A layer's ``inputs``, which are `Rows` or `Hidden`, and δ [S·n, r, O] at its outputs.

    The weight's gradient is δᵀx, and the bias's is the sum of the rows of δ.
    """

    inputs: Any
    delta: Tensor


class Formed(NamedTuple):
    """A layer's weight [S·n, O, I] and bias [S·n, 1, O] for each client, or their gradients."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Gradients:
    layers: list[Formed | list[Term]]
    shapes: list[tuple[int, int]]
    """Each layer's (O, I)."""
    runs: int

    @cached_property
    @torch.no_grad()
    def norms(self) -> Tensor:
        """The norms ‖g‖ [S, n]. For a layer kept as products, ‖δᵀx‖² = Σ δδᵀ ⊙ xxᵀ."""
        squares, lengths, terms = [], [], []
        for layer in self.layers:
            if isinstance(layer, Formed):
                lengths += [torch.linalg.vector_norm(part, dim=(1, 2)) for part in layer]
                continue
            for one, other in combinations_with_replacement(layer, 2):
                products = one.delta.bmm(other.delta.mT)
                products *= one.inputs.gram(other.inputs, self.runs)
                total = products.sum((1, 2))
                squares.append(total if one is other else 2 * total)
                terms += [products.diagonal(0, 1, 2).sum(1)] if one is other else []
        squares += [torch.stack(lengths, 1).square().sum(1)] if lengths else []
        total = _added(squares).view(self.runs, -1)
        seen = total.cpu().numpy()
        least = _added(terms).cpu().numpy().reshape(seen.shape) * _LEAST_SHARE if terms else 0
        is_sure = (least + np.finfo(seen.dtype).tiny ** 0.5 < seen) & (seen < np.inf)
        found = total.sqrt()
        for run in np.flatnonzero(~is_sure.all(1)).tolist():
            found[run] = torch.cat([norms(rows) for _, rows in self.formed(run)])
        return found

    def sums(self, runs: Sequence[int], weights: Tensor) -> Tensor:
        """Compute Σ_n weights[i, n]·g_n as [runs, m, d], with one product for each term."""
        parts, shares = [], weights[:, :, None, None]
        for layer in self.layers:
            if isinstance(layer, Formed):
                parts += [weights @ self._of_runs(runs, part).flatten(2) for part in layer]
                continue
            deltas = [self._of_runs(runs, term.delta)[:, None] * shares for term in layer]
            pairs = zip(layer, deltas, strict=True)
            parts.append(_added([term.inputs.summed(d, runs) for term, d in pairs]).flatten(2))
            parts.append(_added([delta.flatten(2, 3).sum(2) for delta in deltas]))
        return torch.cat(parts, 2)

    def formed(self, run: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield one run's explicit gradients [few, d] in groups of clients, with their slice."""
        parts: list[Tensor | list[Outer]] = []
        for layer in self.layers:
            if isinstance(layer, Formed):
                parts += [self._of(run, part) for part in layer]
            else:
                outers = [Outer(self._of(run, t.delta), t.inputs.of_run(run)) for t in layer]
                parts += [outers, _added([outer.delta.sum(1, keepdim=True) for outer in outers])]
        bias = parts[1]
        assert isinstance(bias, Tensor)
        shapes = [shape for o, i in self.shapes for shape in ((o, i), (1, o))]
        step = max(1, _FORMED_ENTRIES // self.size)
        for place in (slice(first, first + step) for first in range(0, len(bias), step)):
            corner = bias[place, :, :1]
            like = {str(i): corner.expand(-1, *shape) for i, shape in enumerate(shapes)}
            own = {str(i): _rows_at(part, place) for i, part in enumerate(parts)}
            yield place, Gradient(like, own).flat()

    @cached_property
    def size(self) -> int:
        """The number d of parameters."""
        return sum(outputs * (inputs + 1) for outputs, inputs in self.shapes)

    def _of(self, run: int, values: Tensor) -> Tensor:
        return self._of_runs([run], values)[0]

    def _of_runs(self, runs: Sequence[int], values: Tensor) -> Tensor:
        return of_runs(values.detach().unflatten(0, (self.runs, -1)), runs)


class Uploads(Factored):
    """The gradients of some of the ``runs``, as a link takes them."""

    def __init__(self, gradients: Gradients, runs: Sequence[int]) -> None:
        self._gradients, self._runs, self.norms = gradients, runs, of_runs(gradients.norms, runs)
        self.shape = len(runs), self.norms.shape[1], gradients.size

    def sums(self, weights: Tensor) -> Tensor:
        return self._gradients.sums(self._runs, weights)

    def formed(self) -> Iterator[tuple[slice, Tensor]]:
        [run] = self._runs
        return self._gradients.formed(run)


def _added(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _rows_at(part: Tensor | list[Outer], place: slice) -> Tensor | list[tuple[int, Outer]]:
    if isinstance(part, Tensor):
        return part[place]
    return [(0, Outer(outer.delta[place], outer.x[place])) for outer in part]
