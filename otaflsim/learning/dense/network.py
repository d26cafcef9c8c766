"""A network of dense layers as n clients hold it in S runs: its passes, gradients and steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from otaflsim.learning.dense.gradients import Formed, Gradients, Term
from otaflsim.learning.dense.inputs import Hidden, Rows

_ELEMENTWISE = {nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU}
_ELEMENTWISE |= {nn.Softplus, nn.Sigmoid, nn.Tanh}
Losses = Callable[[Tensor, Tensor], Tensor]
"""Gives each sample's loss from the outputs and the targets."""


@dataclass(frozen=True)
class Architecture:
    shapes: list[tuple[int, int]]
    """Each dense layer's (O, I)."""
    activations: list[list[nn.Module]]
    """What follows each of them."""

    @classmethod
    def of(cls, modules: Sequence[nn.Module], x: Tensor) -> Self | None:
        """Describe ``modules`` that follow one another, if they are such a network for ``x``."""
        shapes, is_flat = [], x.ndim == 2
        activations: list[list[nn.Module]] = []
        for module in modules:
            if type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
                is_flat = True
            elif type(module) is nn.Linear and module.bias is not None and is_flat:
                shapes.append((len(module.weight), module.weight.shape[1]))
                activations.append([])
            elif type(module) in _ELEMENTWISE and activations:
                activations[-1].append(module)
            else:
                return None
        return cls(shapes, activations) if shapes else None

    def is_factored(self, depth: int, rank: int, *, second_order: bool) -> bool:
        """Whether that layer's gradient on ``rank`` samples is cheaper as its two factors."""
        outputs, inputs = self.shapes[depth]
        if depth == 0:  # its Gram matrices are the same in every round and every run
            return rank <= inputs
        return not second_order and 2 * rank * (inputs + outputs) < inputs * outputs

    def values_of_client(self, rank: int, *, second_order: bool) -> int:
        """About how many values a pass over ``rank`` samples forms for one client."""
        return rank * min(rank, self.shapes[0][1]) + sum(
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
    """Each layer's [S·n, r, O], before its activation."""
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

    def forward(self, rows: Rows, first: Tensor | None = None) -> Pass:
        """Pass ``rows`` through. ``first`` is their product with the shared first layer."""
        inputs: list[Rows | Hidden] = [rows]
        outputs = []
        for layer, activations in zip(self.layers, self.architecture.activations, strict=True):
            x = inputs[-1]
            if isinstance(layer, Formed):
                y = torch.baddbmm(layer.bias, x.padded(self.runs), layer.weight.mT)
            else:
                y = first if first is not None and x is rows else x.affine(layer.weight, layer.bias)
                for before, change in layer.steps:
                    y = torch.baddbmm(y, x.gram(before, self.runs), change)
            if torch.is_grad_enabled() and not y.requires_grad:
                y = y.detach().requires_grad_()
            outputs.append(y)
            for activation in activations:
                y = activation.forward(y)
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
                parts.append(Formed(delta.mT.bmm(x.padded(self.runs)), delta.sum(1, keepdim=True)))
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
        """Differentiate the ``loss`` after some steps by the weights before them, which are these.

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


def _any_part(layer: Formed | list[Term]) -> Tensor:
    return layer.bias if isinstance(layer, Formed) else layer[0].delta
