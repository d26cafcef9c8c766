"""Gradients and steps that leave a dense layer's matrix unformed.

For a batch of inputs x and output gradients δ, that layer's gradient is δᵀx. So the stepped layer
W − α·δᵀx acts on x′ as x′Wᵀ − α(x′xᵀ)δ, and all clients go on sharing one W.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from otaflsim.core.transfer import empty
from otaflsim.learning.engine.functions import suits_onednn, times_transposed

_CACHED_ENTRIES = 2**20


class Outer(NamedTuple):
    """The matrices δᵀx [n, O, I] of n clients, as ``delta`` [n, r, O] and ``x`` [n, r, I]."""

    delta: Tensor
    x: Tensor

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Join consecutive groups of clients into one. Rows of zeros even out their ranks."""
        if len(parts) == 1:
            return parts[0]
        rank = max(part.x.shape[1] for part in parts)
        sides = zip(*parts, strict=True)
        return cls(*(torch.cat([_with_rows(each, rank) for each in side]) for side in sides))

    @property
    def is_compact(self) -> bool:
        """Whether the factors are smaller than the matrix."""
        (_, rank, outputs), inputs = self.delta.shape, self.x.shape[2]
        return rank * (inputs + outputs) < inputs * outputs

    def applied(self, rows: Tensor, plus: Tensor) -> Tensor:
        """Return ``plus`` + ``rows``·(δᵀx)ᵀ, for ``rows`` [n, m, I]."""
        return torch.baddbmm(plus, rows.bmm(self.x.mT), self.delta)

    def squared_norms(self) -> Tensor:
        """Return the squared norms ‖δᵀx‖² = Σ δδᵀ ⊙ xxᵀ, [n]."""
        grams = self.delta.bmm(self.delta.mT) * self.x.bmm(self.x.mT)
        return grams.sum((1, 2)).clamp_min(0)


@dataclass(frozen=True)
class Weights:
    """n clients' parameters by name: ``dense`` [n, *shape], plus any of the ``steps``."""

    dense: dict[str, Tensor]
    steps: dict[str, Outer] = field(default_factory=dict)


@dataclass(frozen=True)
class Gradient:
    """n clients' gradients by name."""

    like: Mapping[str, Tensor]
    """The `Weights.dense` at which it was taken, in the order of the flat weights."""
    parts: Mapping[str, Tensor | list[tuple[int, Outer]]]
    """A tensor [n, *shape], or terms to add up, each with the first client that it covers."""

    def flat(self) -> Tensor:
        """Return the gradients as one tensor [n, d], in which each entry is written once."""
        some = next(iter(self.like.values()))
        widths = [w.shape[1:].numel() for w in self.like.values()]
        flat = empty(some, len(some), sum(widths))
        for (name, like), place in zip(self.like.items(), flat.split(widths, 1), strict=True):
            self._write(name, place.view(like.shape))
        return flat

    def step(self, weights: Weights, alpha: float) -> tuple[Weights, Tensor]:
        """Return ``weights`` − ``alpha``·g, and the norms ‖g‖ [n]."""
        dense, steps, squares = dict(weights.dense), dict(weights.steps), []
        for name, part in self.parts.items():
            if outer := self._low_rank(name):
                squares.append(outer.squared_norms())
                terms = Outer(-alpha * outer.delta, outer.x), steps.get(name)
                sides = zip(*filter(None, terms), strict=True)
                steps[name] = Outer(*(torch.cat(s, 1) if len(s) > 1 else s[0] for s in sides))
                continue
            if not isinstance(part, Tensor):
                part = self._write(name, empty(dense[name], *dense[name].shape))
            squares.append(
                torch.linalg.vector_norm(part[..., None], dim=[*range(1, part.ndim + 1)]) ** 2
            )
            dense[name] = dense[name].add(part, alpha=-alpha)
        return Weights(dense, steps), torch.stack(squares).sum(0).sqrt()

    def _low_rank(self, name: str) -> Outer | None:
        terms = self.parts[name]
        if isinstance(terms, Tensor) or not _cover_once(terms, len(self.like[name])):
            return None
        outers = [outer for _, outer in terms]
        return Outer.joined(outers) if all(outer.is_compact for outer in outers) else None

    def _write(self, name: str, out: Tensor) -> Tensor:
        terms = self.parts[name]
        if isinstance(terms, Tensor):
            return out.copy_(terms)
        once = _cover_once(terms, len(out))
        if not once:
            out.zero_()
        for first, (delta, x) in terms:
            own = out[first : first + len(x)]
            if once and suits_onednn(x, x[0].numel() * delta.shape[2]):
                for matrix, left, right in zip(own, delta.mT, x.mT, strict=True):
                    rows = max(1, _CACHED_ENTRIES // len(right))
                    for place, piece in zip(matrix.split(rows), left.split(rows), strict=True):
                        place.copy_(times_transposed(piece, right))
            else:
                own.baddbmm_(delta.mT, x, beta=0 if once else 1)
        return out


def _cover_once(terms: list[tuple[int, Outer]], clients: int) -> bool:
    covered = [first + row for first, outer in terms for row in range(len(outer.x))]
    return covered == list(range(clients))


def _with_rows(factor: Tensor, rank: int) -> Tensor:
    missing = rank - factor.shape[1]
    return functional.pad(factor, (0, 0, 0, missing)) if missing else factor
