"""Any module, one client at a time."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from otaflsim.core.devices import cudnn_set
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.learning.engine.attributes import Kept, assign, attributes, find_kept, owner, restored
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
    """Calls the module itself. It borrows the global generators, so one thread at a time."""

    taped: frozenset[str] = frozenset()

    def __init__(self, module: nn.Module, cause: str = "", sample: Tensor | None = None) -> None:
        """``cause`` says why it is not batched. A ``sample`` batch shows what else it keeps."""
        self.cause = cause
        self._module = sharing_frozen(module)
        self._parameters = dict(self._module.named_parameters())
        self._buffers = dict(self._module.named_buffers())
        named = training_state(self._module)
        if sample is None:
            kept = Kept(scratch=attributes(self._module).keys() - self._buffers.keys())
        else:
            with seeded_globally(Key(0), sample.device):
                kept = find_kept(self._module, sample, named)
        self.state = named | kept.state
        """The first values of all that each client keeps from pass to pass, by name."""
        self.changing = {*self.state, *kept.scratch}
        """The names of all buffers and attributes that a pass may change."""
        layers = list(self._module.modules())
        self._recurrent = any(isinstance(layer, nn.RNNBase) for layer in layers)
        self._has_backward_hooks = any(m._backward_hooks or m._backward_pre_hooks for m in layers)

    def __call__(self, clients: Clients, x: Tensor, sizes: Sequence[int]) -> Tensor:
        self._module.train(clients.training)
        pairs = zip(clients.split([1] * len(clients)), split(x, list(sizes)), strict=True)
        with ExitStack() as stack:
            # The fused attention and recurrent kernels have no second derivative.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self._recurrent:
                stack.enter_context(cudnn_set(enabled=False))
            return join([self._one(client, samples) for client, samples in pairs if len(samples)])

    def _one(self, client: Clients, x: Tensor) -> Tensor:
        given = {
            name: from_real(value.squeeze(0), self._parameters[name])
            for name, value in client.weights.items()
        }
        # The given weights may be the server's own, which no client may write to.
        tensors = {name: value.clone() for name, value in given.items()}
        for name in client.buffers.keys() & self._buffers.keys():
            like = self._buffers[name]
            tensors[name] = from_real(client.buffers[name][0], like).to(like.dtype, copy=True)
        plain = client.buffers.keys() - self._buffers.keys()
        module = self._own_copy(tensors) if self._has_backward_hooks else self._module
        with ExitStack() as stack:
            stack.enter_context(seeded_globally(client.keys[0], x.device))
            stack.enter_context(restored(module, self.changing, undo=module is self._module))
            for name in plain:
                assign(module, name, client.buffers[name][0], self.state[name])
            output = outputs_of(functional_call(module, tensors, (x.clone(),)))
            tensors |= {name: getattr(*owner(module, name)) for name in plain}
        for name, value in given.items():
            # Elsewhere the comparison would make the device wait, and the audit stands alone.
            if x.is_cpu and not value.equal(tensors[name]) and value.isfinite().all():
                raise writes_weights(name)
        if client.training:
            for name, value in client.buffers.items():
                now = torch.as_tensor(tensors[name], dtype=self.state[name].dtype)
                value[0].copy_(as_real(now.detach()))
        return by_sample(output, len(x))

    def _own_copy(self, tensors: dict[str, Tensor]) -> nn.Module:
        """A backward hook runs after other clients' passes, and must still find this client's."""
        held = self._parameters | self._buffers
        return copied(self._module, {id(t): tensors.get(name, t) for name, t in held.items()})


def writes_weights(name: str) -> InputError:
    """The refusal of a forward pass that changes the parameter ``name``."""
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
    """Seed those generators anew, inside `seeded_globally`."""
    for generator in _generators(device):
        generator.set_state(key.torch(generator.device).get_state())
    random.seed(key.child("python").integer())
    np.random.seed(divmod(key.child("numpy").integer(), 2**32))


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]
