"""Runs any module, one client at a time."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from otaflsim.core.devices import cudnn_set
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.learning.engine.attributes import (
    Kept,
    assign,
    attributes,
    differing,
    find_kept,
    owner,
    restored,
)
from otaflsim.learning.engine.clients import Clients, join, split
from otaflsim.learning.engine.copies import copied
from otaflsim.learning.engine.modules import (
    as_real,
    by_sample,
    from_real,
    outputs_of,
    sharing_frozen,
)

_SPECTRAL_NORM_VECTORS = ("_u", "_v", "weight_u", "weight_v")
_TOLERANCE = 1e-4


def training_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers whose names say that training changes them."""
    state = {}
    for name, buffer in module.named_buffers():
        path, _, leaf = name.rpartition(".")
        if leaf == "num_batches_tracked":
            # Only a cumulative average reads its count.
            changes = getattr(module.get_submodule(path), "momentum", 0) is None
        else:
            changes = leaf.startswith("running_") or leaf in _SPECTRAL_NORM_VECTORS
        if changes:
            state[name] = buffer
    return state


class Looped:
    """Calls the module itself for each client in turn.

    It uses the global random generators, so only one thread may call it at a time.
    """

    taped: frozenset[str] = frozenset()

    def __init__(self, module: nn.Module, cause: str = "", sample: Tensor | None = None) -> None:
        """Wrap ``module``.

        ``cause`` says why it is not batched. A ``sample`` batch reveals any further state that its
        passes keep.
        """
        self.cause = cause
        self._fresh, self._module, self._sample = module, sharing_frozen(module), sample
        self._left: dict[str, Any] = {}
        self._last: dict[str, Tensor] = {}
        self._parameters = dict(self._module.named_parameters())
        self._buffers = dict(self._module.named_buffers())
        named = training_state(self._module)
        if sample is None:
            kept = Kept(scratch=attributes(self._module).keys() - self._buffers.keys())
        else:
            with seeded_globally(Key(0), sample.device):
                kept = find_kept(self._module, sample, named)
        self.state = named | kept.state
        """The initial values of the state that each client keeps from pass to pass, by name."""
        self._scratch = kept.scratch
        layers = list(self._module.modules())
        self._recurrent = any(isinstance(layer, nn.RNNBase) for layer in layers)
        self._has_backward_hooks = any(m._backward_hooks or m._backward_pre_hooks for m in layers)

    def __call__(self, clients: Clients, x: Tensor, sizes: Sequence[int]) -> Tensor:
        self._module.train(clients.training)
        pairs = zip(clients.split([1] * len(clients)), split(x, list(sizes)), strict=True)
        with self._differentiable():
            return join(
                [self._run_one_client(client, samples) for client, samples in pairs if len(samples)]
            )

    def changing(self) -> set[str]:
        """Return the names of all buffers and attributes that passes are known to change."""
        return {*self.state, *self._scratch, *self._left, *self._changed()}

    def check_leftovers(self) -> None:
        """Refuse a model whose results depend on attributes that are not held as client state."""
        fresh = self._probe_results(sharing_frozen(self._fresh), {})
        kept = self._probe_results(self._module, self._left)
        if fresh and not (kept and all(map(_agree, fresh, kept))):
            raise keeps_state(self._changed())

    def _changed(self) -> list[str]:
        names = differing(attributes(self._fresh), attributes(self._module) | self._left)
        return [name for name in names if name not in self.state and "_flat_weight" not in name]

    def _probe_results(self, module: nn.Module, left: dict[str, Any]) -> list[Tensor]:
        """Return outputs and gradients at the last pass's weights and state; none if that fails."""
        if self._sample is None or not self._last:
            return []
        x, key, results = self._sample, Key(0), []
        with suppress(Exception), restored(module, {}), self._differentiable(), torch.enable_grad():
            for name in left.keys() - self.state.keys():
                setattr(*owner(module, name), left[name])
            tensors = {name: value.clone() for name, value in self._last.items()}
            leaves = [
                tensors[name].requires_grad_() for name in tensors if name in self._parameters
            ]
            for training in (True, False):
                y = as_real(self._pass(module.train(training), tensors, x, key)[0])
                results.append(y.detach())
                if training:
                    with seeded_globally(key, x.device):
                        slopes = torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)
                    results.append(torch.cat([as_real(each).flatten() for each in slopes]))
            return results
        return []

    @contextmanager
    def _differentiable(self) -> Iterator[None]:
        """Switch off the fused attention and recurrent kernels, which have no second derivative."""
        with sdpa_kernel(SDPBackend.MATH), ExitStack() as stack:
            if self._recurrent:
                stack.enter_context(cudnn_set(enabled=False))
            yield

    def _pass(
        self, module: nn.Module, tensors: dict[str, Tensor], x: Tensor, key: Key
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return the outputs with these weights and this state, and both as the pass left them."""
        plain = (self.state.keys() - self._buffers.keys()) & tensors.keys()
        held = {name: value for name, value in tensors.items() if name not in plain}
        for name in plain:
            assign(module, name, tensors[name], self.state[name])
        with seeded_globally(key, x.device):
            output = outputs_of(functional_call(module, held, (x.clone(),)))
        return output, held | {name: getattr(*owner(module, name)) for name in plain}

    def _run_one_client(self, client: Clients, x: Tensor) -> Tensor:
        given = {
            name: from_real(value.squeeze(0), self._parameters[name])
            for name, value in client.weights.items()
        }
        # The given weights may be the server's own, which no client may write to.
        tensors = {name: value.clone() for name, value in given.items()}
        for name in client.buffers.keys() & self._buffers.keys():
            like = self._buffers[name]
            tensors[name] = from_real(client.buffers[name][0], like).to(like.dtype, copy=True)
        tensors |= {name: client.buffers[name][0] for name in client.buffers.keys() - self._buffers}
        key, first = client.keys[0], tensors
        if self._has_backward_hooks:  # this pass only shows what is left over
            first = {name: value.clone() for name, value in tensors.items()}
        with restored(self._module, self._left):
            output, after = self._pass(self._module, first, x, key)
        if self._has_backward_hooks:
            output, after = self._pass(self._own_copy(tensors), tensors, x, key)
        self._last = {name: value.detach() for name, value in tensors.items()}
        if self._sample is None:  # nothing has shown what the other buffers are for
            held = attributes(self._module) | self._left
            others = {name: held[name] for name in (held.keys() & self._buffers) - {*self.state}}
            if lost := differing(attributes(self._fresh), others):
                raise keeps_state(lost)
        for name, value in given.items():
            # On other devices the comparison would make the device wait, so only the audit before
            # the run checks this.
            if x.is_cpu and not value.equal(after[name]) and value.isfinite().all():
                raise writes_weights(name)
        if client.training:
            for name, value in client.buffers.items():
                now = torch.as_tensor(after[name], dtype=self.state[name].dtype)
                value[0].copy_(as_real(now.detach()))
        return by_sample(output, len(x))

    def _own_copy(self, tensors: dict[str, Tensor]) -> nn.Module:
        """Return a copy of the module that holds one client's ``tensors``.

        A backward hook runs after the other clients' passes, and must still find this client's
        tensors.
        """
        held = self._parameters | self._buffers
        return copied(self._module, {id(t): tensors.get(name, t) for name, t in held.items()})


def keeps_state(names: Sequence[str]) -> InputError:
    """Return the error for a model whose results depend on the state in these attributes."""
    what = f"the attribute {' or '.join(names)}" if names else "a generator or other state"
    return InputError(
        f"model: keeps {what} from one pass to the next, in a form "
        "that cannot be held for each client; make it a buffer of fixed shape whose name starts "
        "with 'running_', or compute it afresh in each pass"
    )


def _agree(fresh: Tensor, kept: Tensor) -> bool:
    is_close = fresh.shape == kept.shape and (fresh - kept).norm() <= _TOLERANCE * fresh.norm()
    return bool(is_close or not fresh.isfinite().all())


def writes_weights(name: str) -> InputError:
    """Return the error for a forward pass that changes the parameter ``name``."""
    return InputError(
        f"model: its forward pass writes to the weight {name}, which only the algorithm may "
        "change; compute with a bounded or masked copy, as torch.nn.utils.parametrize does, or "
        "make it a buffer if it is a statistic"
    )


@contextmanager
def seeded_globally(key: Key, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, numpy and Python from ``key``, and put them back."""
    states = [(generator, generator.get_state()) for generator in _generators(device)]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        seed_globally(key, device)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)


def seed_globally(key: Key, device: torch.device) -> None:
    """Seed the global generators from ``key``. Call it inside `seeded_globally`."""
    for generator in _generators(device):
        generator.set_state(key.torch(generator.device).get_state())
    random.seed(key.child("python").integer())
    np.random.seed(divmod(key.child("numpy").integer(), 2**32))


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]
