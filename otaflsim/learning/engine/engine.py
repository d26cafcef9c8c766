"""The gradient engine, which maps the clients' flat weights to differentiable outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from otaflsim.core.keys import Key
from otaflsim.learning.engine.attributes import assign
from otaflsim.learning.engine.batched import Batched
from otaflsim.learning.engine.clients import Clients, Tap
from otaflsim.learning.engine.copies import copied, has_gradient_hooks
from otaflsim.learning.engine.gradients import Gradient, Outer, Weights
from otaflsim.learning.engine.hooks import GradientHooks
from otaflsim.learning.engine.looped import Looped, seeded_globally, training_state
from otaflsim.learning.engine.mapped import Mapped
from otaflsim.learning.engine.modules import (
    as_real,
    from_real,
    layer_of,
    refresh_derived_weights,
    sharing_frozen,
)
from otaflsim.learning.engine.order import run_order
from otaflsim.learning.engine.routes import route_for


class Engine:
    """Evaluates a module for a chunk of clients, as a function of their flat weights.

    A module of common layers and functions is batched over clients, most others go through vmap,
    and the rest run client by client. The module keeps its device and dtype, and is never
    changed. With ``compiled``, float32 convolution and pooling on a CPU use a C kernel if one can
    be built.
    """

    size: int
    """The number d of trainable parameters. Tied ones count once, and complex ones twice. Frozen
    parameters are constants, which all clients and all of the engine's copies of the module share.
    """
    layout: dict[str, slice]
    """Each trainable parameter's place in the flat weights."""
    buffer_layout: dict[str, slice]
    """The place in the flat buffers of each running statistic, and of any other buffer or
    attribute that one pass hands to the next."""
    concurrent: bool
    """Whether several threads may call `forward` at once."""
    slow_because: str
    """The reason why the model runs client by client, as a clause that starts with "it". It is
    empty if the model is batched."""

    def __init__(
        self,
        module: nn.Module,
        *,
        compiled: bool = True,
        sample: Tensor | None = None,
        trusted: bool = False,
        traces: bool = True,
    ) -> None:
        """Choose the fastest route that computes ``module`` correctly.

        A ``sample`` batch reveals the order of the `layers`, and the state that a pass keeps. With
        ``traces``, a fast route is tried and checked on that batch. With ``trusted``, the traced
        route is used without the check.
        """
        self._module, self._sample = sharing_frozen(module), sample
        self._run = route_for(
            self._module, sample, compiled=compiled, trusted=trusted, traces=traces
        )
        slowest = self._run.looped if isinstance(self._run, Mapped) else self._run
        looped = slowest if isinstance(slowest, Looped) else None
        self._state = looped.state if looped else training_state(self._module)
        self._looped = [looped] if looped else []
        self._weights = _trainable(self._module)
        self._buffers = {name: as_real(value) for name, value in self._state.items()}
        self._empty = as_real(next(self._module.parameters(), torch.empty(0))).new_empty(0)
        self.compiled, self.device = compiled, self._empty.device
        self.layout = _layout(self._weights)
        self.buffer_layout = _layout(self._buffers)
        self.size = sum(weight.numel() for weight in self._weights.values())
        self._hooks = GradientHooks(self._module) if has_gradient_hooks(self._module) else None
        self._hooked = WeakIdKeyDictionary()
        self._batched = [self._run] if isinstance(self._run, Batched) else []
        self.concurrent = bool(self._batched)
        self.slow_because = self._run.cause if isinstance(self._run, Looped) else ""
        # Once glibc has freed a block this large, it reuses smaller ones instead of handing them
        # back to the system, which would cost every temporary its page faults again.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")

    @cached_property
    def layers(self) -> list[str]:
        """The names of the modules that hold trainable weights, from the input to the output."""
        if self._sample is None or (isinstance(self._run, Batched) and not self._run.is_traced):
            return self.declared_layers
        return run_order(self._module, self.declared_layers, self._sample)

    @property
    def declared_layers(self) -> list[str]:
        """The `layers`, in the order of the flat weights."""
        return list(dict.fromkeys(map(layer_of, self.layout)))

    @property
    def chain(self) -> list[nn.Module]:
        """The model as a sequence of modules that own all its weights, in the same order.

        The list is empty if the model is not such a sequence, or has frozen or tied weights.
        """
        modules = self._run.chain if isinstance(self._run, Batched) else []
        owned = [p for module in modules for p in module.parameters() if p.requires_grad]
        return modules if list(map(id, owned)) == list(map(id, self._module.parameters())) else []

    @property
    def convolution(self) -> Literal["compiled", "torch"] | None:
        """Whether the compiled kernel or torch computed the convolutions, here or in a `part`.

        It is None if the model has none, and until a pass has shown whether the kernel can be used.
        """
        if not self.compiled:
            return "torch" if any(batched.suits_kernel for batched in self._batched) else None
        used = {use for batched in self._batched for use in batched.kernel_use()}
        return None if not used else "compiled" if all(used) else "torch"

    def part(self, module: nn.Module, sample: Tensor) -> Self:
        """Return an engine for a part of this model, whose passes count towards `convolution`."""
        engine = type(self)(module, compiled=self.compiled, sample=sample, trusted=self.concurrent)
        self._batched += engine._batched
        self._looped += engine._looped
        return engine

    def changing(self) -> set[str]:
        """Return the names of all buffers and attributes that passes are known to change."""
        return set(self._state).union(*(looped.changing() for looped in self._looped))

    def check_leftovers(self) -> None:
        """Refuse a model whose passes so far have left state that no client can hold."""
        for looped in self._looped:
            looped.check_leftovers()

    @torch.no_grad()
    def activations(self, x: Tensor) -> int:
        """Count the values that the layers output for one sample like the rows of ``x``."""
        module, sizes = sharing_frozen(self._module).eval(), [2 * x[0].numel()]
        for layer in module.modules():
            layer.register_forward_hook(
                lambda _layer, _x, y: sizes.append(y.numel() if isinstance(y, Tensor) else 0)
            )
        with seeded_globally(Key(0), x.device):
            module(torch.cat([x[:1]] * 2))  # squeeze() would take the axis of a lone sample
        return sum(sizes) // 2

    def weights(self) -> Tensor:
        """Return a copy of the module's trainable parameters, [d]."""
        return self._flatten(self._weights.values())

    def weights_of(self, module: nn.Module) -> Tensor:
        """Return the trainable parameters [d] of another module of this kind, on its own device."""
        return torch.cat([weight.flatten() for weight in _trainable(module).values()])

    def buffers(self) -> Tensor:
        """Return a copy of the module's running statistics, [b]."""
        return self._flatten(self._buffers.values())

    def module_with(self, weights: Tensor, buffers: Tensor) -> nn.Module:
        """Return a copy of the module that holds ``weights`` [d] and ``buffers`` [b]."""
        return self._fill(copied(self._module), weights, buffers)

    def modules_with(self, weights: Iterable[Tensor], buffers: Iterable[Tensor]) -> nn.ModuleList:
        """Return a module for each row, as `module_with` does.

        The modules share one copy of the frozen parameters.
        """
        first, rows = copied(self._module), zip(weights, buffers, strict=True)
        return nn.ModuleList(self._fill(sharing_frozen(first), *row) for row in rows)

    def forward(
        self,
        weights: Tensor,
        x: Tensor,
        sizes: Sequence[int],
        *,
        buffers: Tensor,
        training: bool,
        keys: Sequence[Key],
    ) -> Tensor:
        """Return the outputs [total, ...] for ``x`` [total, ...]. They are twice differentiable.

        ``x`` holds client 0's ``sizes[0]`` samples, then client 1's, and so on. Client i uses
        ``weights[i]`` of [n, d], draws from ``keys[i]``, and reads ``buffers[i]`` of [n, b], which
        it updates in place when ``training``.
        """
        _require_matching(x, sizes, weights, buffers, keys)
        if self._hooks and weights.requires_grad and weights not in self._hooked:
            self._hooked[weights] = True  # several passes may share one gradient
            weights.register_hook(partial(self._hook_flat, weights.detach(), keys))
        clients = Clients(
            _split(weights, self._weights), _split(buffers.detach(), self._buffers), keys, training
        )
        return self._run(clients, x, sizes)

    def by_name(self, weights: Tensor | Weights) -> Weights:
        """Return flat ``weights`` [n, d] as detached views, by parameter name."""
        if isinstance(weights, Weights):
            return weights
        return Weights(_split(weights.detach(), self._weights))

    def gradient(
        self,
        weights: Weights,
        x: Tensor,
        sizes: Sequence[int],
        loss: Callable[[Tensor], Tensor],
        *,
        buffers: Tensor,
        keys: Sequence[Key],
    ) -> tuple[Gradient, Tensor]:
        """Return the gradients of the ``loss`` [n] of the training outputs, and that loss."""
        _require_matching(x, sizes, *weights.dense.values(), buffers, keys)
        free = (name for name in weights.dense if name not in self._run.taped)
        leaves = {name: weights.dense[name].detach().requires_grad_() for name in free}
        tape: list[Tap] = []
        statistics = _split(buffers.detach(), self._buffers)
        clients = Clients(weights.dense | leaves, statistics, keys, True, weights.steps, tape)
        losses = loss(self._run(clients, x, sizes))
        sources = [*leaves.values(), *(tap.y for tap in tape)]
        # A backward hook may draw random numbers.
        may_draw = self._run.has_looped if isinstance(self._run, Mapped) else not self.concurrent
        with seeded_globally(keys[0].child("back"), x.device) if may_draw else nullcontext():
            found = iter(torch.autograd.grad(losses.sum(), sources, materialize_grads=True))
        dense = dict(zip(leaves, found, strict=False))
        if self._hooks:
            with torch.no_grad():
                dense = self._hooks(dense, weights.dense, keys)
        terms: dict[str, list[tuple[int, Outer]]] = {n: [] for n in weights.dense if n not in dense}
        for tap, delta in zip(tape, found, strict=True):
            terms[tap.matrix].append((tap.first, Outer(delta, tap.x)))
        return Gradient(weights.dense, {**dense, **terms}), losses.detach()

    def _hook_flat(self, weights: Tensor, keys: Sequence[Key], gradient: Tensor) -> Tensor:
        assert self._hooks
        parts = self._hooks(_split(gradient, self._weights), _split(weights, self._weights), keys)
        return torch.cat([part.reshape(len(keys), -1) for part in parts.values()], 1)

    @torch.no_grad()
    def _fill(self, module: nn.Module, weights: Tensor, buffers: Tensor) -> nn.Module:
        held = dict(module.named_parameters()) | dict(module.named_buffers())
        parts = _split(weights[None], self._weights) | _split(buffers[None], self._buffers)
        for name, values in parts.items():
            if name in held:
                held[name].copy_(from_real(values[0], held[name]))
            else:
                assign(module, name, values[0], self._state[name])
        refresh_derived_weights(module)
        return module

    def _flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([self._empty, *(t.detach().flatten().to(self._empty) for t in tensors)])


def _require_matching(x: Tensor, sizes: Sequence[int], *rows: Tensor | Sequence[Key]) -> None:
    if sum(sizes) != len(x) or any(len(each) != len(sizes) for each in rows):
        raise ValueError("weights, buffers, sizes and keys need an entry for each client of x")


def _trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: as_real(p.detach()) for name, p in module.named_parameters() if p.requires_grad}


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, slice]:
    layout, start = {}, 0
    for name, tensor in tensors.items():
        layout[name] = slice(start, start + tensor.numel())
        start += tensor.numel()
    return layout


def _split(flat: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split ``flat`` into views [n, *shape] by name.

    The gradient of a split is one concatenation, whereas that of each slice would be padded to full
    size.
    """
    parts = flat.split_with_sizes([tensor.numel() for tensor in like.values()], dim=1)
    return {
        name: part.view(flat.shape[0], *tensor.shape)
        for (name, tensor), part in zip(like.items(), parts, strict=True)
    }
