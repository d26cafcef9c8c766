"""A network of dense layers as n clients hold it in S runs: its passes, gradients and steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from otaflsim.learning.dense.gradients import Formed, Gradients, Term
from otaflsim.learning.dense.inputs import Hidden, Rows
from otaflsim.learning.engine.functions import layer_norm

_ELEMENTWISE = {nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU}
_ELEMENTWISE |= {nn.Softplus, nn.Sigmoid, nn.Tanh}
Losses = Callable[[Tensor, Tensor], Tensor]
"""Gives each sample's loss from the outputs and the targets."""


@dataclass(frozen=True)
class Architecture:
    shapes: list[tuple[int, int]]
    """Each layer's (O, I)."""
    activations: list[list[Callable[[Tensor], Tensor]]]
    """The activation functions that follow each layer."""
    scalings: set[int]
    """The layers that only scale and shift each value, as the end of a LayerNorm does. Their I is
    1."""
    has_grams: bool
    """Whether the Gram matrices of the first layer's inputs are computed once for the whole run."""

    @classmethod
    def of(cls, modules: Sequence[nn.Module], x: Tensor, has_grams: bool) -> Self | None:
        """Describe the sequence ``modules`` for inputs ``x``, or return None if it is not dense."""
        found, is_flat = cls([], [], set(), has_grams), x.ndim == 2
        for module in modules:
            # Removing a pruning or a weight norm leaves a layer whose bias comes first.
            if [name for name, _ in module.named_parameters()] not in ([], ["weight", "bias"]):
                return None
            if type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
                is_flat = True
            elif type(module) is nn.Linear and module.bias is not None and is_flat:
                found.shapes.append((len(module.weight), module.weight.shape[1]))
                found.activations.append([])
            elif type(module) in _ELEMENTWISE and found.shapes:
                found.activations[-1].append(module.forward)
            elif type(module) is nn.LayerNorm and module.bias is not None and found.shapes:
                if module.bias.ndim > 1:
                    return None
                found.activations[-1].append(partial(_standardised, eps=module.eps))
                found.scalings.add(len(found.shapes))
                found.shapes.append((len(module.bias), 1))
                found.activations.append([])
            else:
                return None
        return found if found.shapes else None

    def is_factored(self, depth: int, rank: int, *, second_order: bool) -> bool:
        """Return whether a layer's gradient on ``rank`` samples is cheaper as its two factors."""
        outputs, inputs = self.shapes[depth]
        if depth == 0:  # a Gram matrix costs r·r·I, and the weight's gradient r·O·I
            return rank <= min(inputs, outputs * (64 if self.has_grams else 2))
        return not second_order and 2 * rank * (inputs + outputs) < inputs * outputs

    def values_of_client(self, rank: int, *, second_order: bool) -> int:
        """Return about how many values a pass over ``rank`` samples forms for one client."""
        # A formed first layer has a copy of the samples in each run. Otherwise the runs share one.
        inputs, is_shared = self.shapes[0][1], self.is_factored(0, rank, second_order=False)
        return rank * (rank + inputs // 16 if is_shared else inputs) + sum(
            rank * o + (0 if self.is_factored(depth, rank, second_order=second_order) else o * i)
            for depth, (o, i) in enumerate(self.shapes)
        )


class Shared(NamedTuple):
    """A layer whose weight [S, O, I] and bias [S, O] all clients share, plus each one's steps.

    After a step W − α·δᵀx it acts on x′ as x′Wᵀ + b − α(x′xᵀ + 1)δ, so no client needs a copy.
    """

    weight: Tensor
    bias: Tensor
    steps: tuple[Term, ...] = ()

    def for_each(self, clients: int) -> Formed:
        """Return a copy for each client, of a layer that has no steps."""
        parts = self.weight, self.bias[:, None]
        return Formed(*(p[:, None].expand(-1, clients, -1, -1).flatten(0, 1) for p in parts))


class Pass(NamedTuple):
    inputs: list[Rows | Hidden]
    outputs: list[Tensor]
    """Each layer's outputs [S·n, r, O], before its activation."""
    result: Tensor


@dataclass(frozen=True)
class Network:
    architecture: Architecture
    layers: list[Shared | Formed]
    runs: int
    is_second_order: bool = False
    """Whether its steps are differentiable, for MAML."""

    @classmethod
    def of(cls, architecture: Architecture, weights: Tensor) -> Self:
        """Give all clients the flat ``weights`` [S, d]."""
        shapes, runs = architecture.shapes, len(weights)
        parts = weights.detach().split_with_sizes([n for o, i in shapes for n in (o * i, o)], 1)
        matrices = (w.reshape(runs, *shape) for w, shape in zip(parts[::2], shapes, strict=True))
        pairs = zip(matrices, parts[1::2], strict=True)
        return cls(architecture, [Shared(w.contiguous(), b) for w, b in pairs], runs)

    def second_order(self, clients: int, rank: int) -> Self:
        """Return this network, ready for `meta_gradient` on batches of up to ``rank`` samples."""
        layers = list(self.layers)
        for depth, layer in enumerate(layers):
            assert isinstance(layer, Shared)
            if not self.architecture.is_factored(depth, rank, second_order=True):
                layers[depth] = Formed(*(p.requires_grad_() for p in layer.for_each(clients)))
        return replace(self, layers=layers, is_second_order=True)

    def first_products(self, batches: Sequence[Rows]) -> Sequence[Tensor | None]:
        """Compute what `forward` takes as ``first``, for each of ``batches`` of the same sizes."""
        layer, rank = self.layers[0], batches[0].rank
        if isinstance(layer, Shared) and self.architecture.is_factored(0, rank, second_order=False):
            return Rows.affine_of_all(batches, layer.weight, layer.bias)
        return [None] * len(batches)

    def forward(self, rows: Rows, first: Tensor | None = None) -> Pass:
        """Pass ``rows`` through. ``first`` is their product with the shared first layer."""
        inputs: list[Rows | Hidden] = [rows]
        outputs = []
        for depth, layer in enumerate(self.layers):
            x = inputs[-1]
            if depth in self.architecture.scalings:
                own = layer.for_each(rows.count) if isinstance(layer, Shared) else layer
                y = torch.addcmul(own.bias, x.padded(), own.weight.mT)
            elif isinstance(layer, Formed):
                y = torch.baddbmm(layer.bias, x.padded(self.runs), layer.weight.mT)
            else:
                y = first if first is not None and x is rows else x.affine(layer.weight, layer.bias)
                for before, change in layer.steps:
                    y = torch.baddbmm(y, x.gram(before, self.runs), change)
            if torch.is_grad_enabled() and not y.requires_grad:
                y = y.detach().requires_grad_()
            outputs.append(y)
            for activation in self.architecture.activations[depth]:
                y = activation(y)
            inputs.append(Hidden(y, self.runs))
        return Pass(inputs[:-1], outputs, y)

    def loss(self, rows: Rows, done: Pass, losses: Losses) -> Tensor:
        """Compute each client's mean loss [S, n]."""
        y = rows.y if self.runs == 1 else torch.cat([rows.y] * self.runs)
        return (losses(done.result.flatten(0, 1), y).view(-1, *rows.share.shape) * rows.share).sum(
            2
        )

    def gradient(self, done: Pass, loss: Tensor) -> Gradients:
        deltas = torch.autograd.grad(loss.sum(), done.outputs, create_graph=self.is_second_order)
        parts: list[Formed | list[Term]] = []
        for depth, (layer, x, delta) in enumerate(
            zip(self.layers, done.inputs, deltas, strict=True)
        ):
            if isinstance(layer, Shared) and self.architecture.is_factored(
                depth, x.rank, second_order=self.is_second_order
            ):
                parts.append([Term(x, delta)])
                continue
            with torch.set_grad_enabled(self.is_second_order):
                if depth in self.architecture.scalings:
                    of_weight = (delta * x.padded()).sum(1)[..., None]
                else:
                    of_weight = delta.mT.bmm(x.padded(self.runs))
                parts.append(Formed(of_weight, delta.sum(1, keepdim=True)))
        return Gradients(parts, self.architecture.shapes, self.runs)

    def stepped(self, gradient: Gradients, alpha: Tensor) -> Self:
        """Return w − α·g, for each run's step size ``alpha`` [S]."""
        clients = len(_any_part(gradient.layers[0])) // self.runs
        down = -alpha[:, None].expand(-1, clients).reshape(-1, 1, 1)
        layers: list[Shared | Formed] = []
        for layer, part in zip(self.layers, gradient.layers, strict=True):
            if isinstance(part, Formed):
                own = layer if isinstance(layer, Formed) else layer.for_each(clients)
                layers.append(Formed(*map(torch.addcmul, own, part, (down, down))))
            else:
                assert isinstance(layer, Shared)
                steps = (Term(term.inputs, term.delta * down) for term in part)
                layers.append(layer._replace(steps=(*layer.steps, *steps)))
        return replace(self, layers=layers)

    def meta_gradient(self, passes: Sequence[Pass], loss: Tensor) -> Gradients:
        """Differentiate the ``loss`` after some steps by this network's weights, before the steps.

        A shared first layer's gradient has a term for each of the ``passes`` that used it.
        """
        is_shared = isinstance(self.layers[0], Shared)
        taps = [each.outputs[0] for each in passes if is_shared]
        leaves = [part for layer in self.layers if isinstance(layer, Formed) for part in layer]
        found = torch.autograd.grad(loss.sum(), [*taps, *leaves])
        terms = [Term(each.inputs[0], d) for each, d in zip(passes, found, strict=False)]
        rest = found[len(taps) :]
        parts: list[Formed | list[Term]] = list(map(Formed, rest[::2], rest[1::2]))
        return Gradients([terms] * is_shared + parts, self.architecture.shapes, self.runs)


def _standardised(x: Tensor, eps: float) -> Tensor:
    return layer_norm(x, 1, x.shape[-1], None, None, eps)


def _any_part(layer: Formed | list[Term]) -> Tensor:
    return layer.bias if isinstance(layer, Formed) else layer[0].delta
