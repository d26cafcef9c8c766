"""A module's own forward pass for many clients at a time, through `torch.func.vmap`.

Each client's batch passes whole and unpadded, so a model may mix its samples. vmap refuses a draw
and a branch on values, so what a pass does can depend only on its mode and its batch's size. Each
of those cases is tried once, and one that vmap could get wrong runs client by client.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from otaflsim.core.content import Reader
from otaflsim.core.transfer import to_device_of
from otaflsim.learning.engine.attributes import owner
from otaflsim.learning.engine.borrowing import Borrowing
from otaflsim.learning.engine.clients import Clients, join, split
from otaflsim.learning.engine.looped import Looped
from otaflsim.learning.engine.modules import by_sample, function_name
from otaflsim.learning.engine.rules import Rules
from otaflsim.learning.engine.tracing import Unbatchable, is_autocasting, refusing_draws

# The most values that a pass may compute on a CPU. More spill out of the cache.
_CPU_VALUES = 5 * 2**20
# Under vmap a tensor claims to need no gradient, and a write through .data leaves no trace.
_AUTOGRAD = {"requires_grad", "requires_grad_", "grad_fn", "is_leaf", "register_hook", "data"}


class Trial(NamedTuple):
    """What a watched pass has shown of one mode and one size of batch."""

    obstacle: str = ""
    """Why vmap cannot be used, as "it ..."; empty if it can."""
    draws: bool = False
    """Whether the pass drops values out."""
    values: int = 1
    """About how many values the pass computes for one client."""


class Mapped:
    """Runs the clients of equal size together. One thread may call it at a time."""

    taped: frozenset[str] = frozenset()

    def __init__(self, module: nn.Module, looped: Looped) -> None:
        """Wrap ``module``. ``looped`` runs the same module in the cases that vmap cannot."""
        for name in looped.state:
            layer, leaf = owner(module, name)
            if not (isinstance(layer, _BatchNorm) and leaf in ("running_mean", "running_var")):
                raise Unbatchable(f"it keeps {name} from pass to pass")
        for layer in module.modules():
            # torch zeroes its padded outputs in a test. Only the check of the mask stops vmap.
            if getattr(layer, "use_nested_tensor", False) and not getattr(layer, "mask_check", 1):
                raise Unbatchable("it has a TransformerEncoder with mask_check=False")
        self.looped = looped
        self._fresh, self._copy = module, Borrowing(module)
        self._trials: dict[tuple[object, ...], Trial] = {}
        self._untouched: dict[bool, tuple[_Versions, object]] = {}  # the copy's content, by mode

    def __call__(self, clients: Clients, x: Tensor, sizes: Sequence[int]) -> Tensor:
        if len(list(groupby(sizes))) == len(set(sizes)):
            return self._in_runs(clients, x, sizes)
        order = sorted(range(len(sizes)), key=sizes.__getitem__)
        index, inputs = to_device_of(x, order, torch.int64), split(x, list(sizes))
        weights, buffers = (
            {name: rows.index_select(0, index) for name, rows in table.items()}
            for table in (clients.weights, clients.buffers)
        )
        keys, sizes = [clients.keys[i] for i in order], sorted(sizes)
        by_size = replace(clients, weights=weights, buffers=buffers, keys=keys)
        outputs = self._in_runs(by_size, join([inputs[i] for i in order]), sizes)
        for name, rows in buffers.items() if clients.training else ():
            clients.buffers[name].index_copy_(0, index, rows)
        own = dict(zip(order, split(outputs, sizes), strict=True))
        return join([own[i] for i in range(len(order))])

    def _in_runs(self, clients: Clients, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Pass each run of neighbours of equal size, in as few parts as suit the cache."""
        runs, start = list[tuple[int, int, Trial]](), 0
        for size, run in groupby(sizes):
            left = len(list(run))
            trial = self.trial(clients, x[start : start + size]) if size else Trial()
            passes = min(left, math.ceil(left * trial.values / _CPU_VALUES)) if x.is_cpu else 1
            runs += [((left + i) // passes, size, trial) for i in range(passes)]
            start += left * size
        groups = clients.split([count for count, _, _ in runs])
        inputs = split(x, [count * size for count, size, _ in runs])
        outputs = []
        for group, own, (count, size, trial) in zip(groups, inputs, runs, strict=True):
            if trial.obstacle:
                outputs.append(self.looped(group, own, [size] * count))
            elif size:
                is_plain = count == 1 and not trial.draws
                outputs.append(self._alone(group, own) if is_plain else self._together(group, own))
        return join(outputs)

    @property
    def has_looped(self) -> bool:
        """Whether any pass so far has run client by client."""
        return any(trial.obstacle for trial in self._trials.values())

    def trial(self, clients: Clients, x: Tensor) -> Trial:
        """Return the trial of batches like one client's ``x``, which is made the first time."""
        case = x.shape, clients.training, torch.is_grad_enabled()
        if case not in self._trials:
            try:
                self._trials[case] = self._watched(clients, x)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a user's model can raise anything
                self._trials[case] = Trial(_cause(error))
                self._copy, self._untouched = Borrowing(self._fresh), {}
        return self._trials[case]

    def _watched(self, clients: Clients, x: Tensor) -> Trial:
        """Pass ``x`` with copies of a client's tensors, and raise if that changes anything."""
        weights, buffers = (
            {name: rows[:1].clone() for name, rows in table.items()}
            for table in (clients.weights, clients.buffers)
        )
        one, watch = Clients(weights, buffers, clients.keys[:1], clients.training), _VmapChecker()
        self._copy.module.train(clients.training)
        if clients.training not in self._untouched:
            reader = _Versions(weights=False)  # while it lives, no tensor's id is used again
            self._untouched[clients.training] = reader, reader.read(self._copy.module)
        before = self._untouched[clients.training][1], [w._version for w in weights.values()]
        with refusing_draws(), _without_fallback():
            self._together(one, x, watch)
        versions = [w._version for w in weights.values()]
        if (_Versions(weights=False).read(self._copy.module), versions) != before:
            raise Unbatchable("it changes its own attributes or globals as it runs")
        return Trial("", bool(one.generators), max(1, watch.values))

    def _together(self, clients: Clients, x: Tensor, watch: "_VmapChecker | None" = None) -> Tensor:
        size = x.shape[0] // len(clients)

        def forward(own: Tensor, *rows: Tensor) -> Tensor:
            with Rules(clients), watch or nullcontext():
                y = self._copy(dict(zip(tensors, rows, strict=True)), own)
            return by_sample(y, size)

        with self._passing(clients) as tensors:
            y = vmap(forward)(x.unflatten(0, (-1, size)).clone(), *tensors.values())
        return y.flatten(0, 1)

    def _alone(self, clients: Clients, x: Tensor) -> Tensor:
        """Pass one client's batch, which is quicker without vmap."""
        # The fused attention has no second derivative, and on a GPU its first does not repeat.
        may_fuse = x.is_cpu and (clients.tape is not None or not torch.is_grad_enabled())
        attention = nullcontext() if may_fuse else sdpa_kernel(SDPBackend.MATH)
        with self._passing(clients) as tensors, attention:
            own = {name: rows.squeeze(0) for name, rows in tensors.items()}
            return by_sample(self._copy(own, x.clone()), x.shape[0])

    @contextmanager
    def _passing(self, clients: Clients) -> Iterator[dict[str, Tensor]]:
        """Set the mode, give the clients' tensors, and then update their running statistics."""
        self._copy.module.train(clients.training)
        # Copies, since autograd keeps them and a later pass may update the rows.
        statistics = {name: rows.clone() for name, rows in clients.buffers.items()}
        yield clients.weights | statistics
        if clients.training:
            for name, rows in clients.buffers.items():
                rows.copy_(statistics[name])


class _VmapChecker(TorchFunctionMode):
    """Counts the values of a pass, and refuses what would mean something else under vmap."""

    def __init__(self) -> None:
        super().__init__()
        self.values, self._casting = 0, is_autocasting()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := function_name(func)) in _AUTOGRAD:
            raise Unbatchable(f"it uses a tensor's .{name}")
        if is_autocasting() != self._casting:
            raise Unbatchable("it uses autocast")
        result = func(*args, **kwargs or {})
        self.values += result.numel() if isinstance(result, Tensor) else 0
        return result


class _Versions(Reader):
    """Hashes tensors by identity and version, as reading a pretrained model would take seconds."""

    def _parts(self, value: Any) -> list[object]:
        return [id(value), value._version] if isinstance(value, Tensor) else super()._parts(value)


@contextmanager
def _without_fallback() -> Iterator[None]:
    """Make vmap raise for a function with no batched form, where it would warn and loop."""
    switches: Any = torch._C._functorch  # its stubs lack these
    before = switches._is_vmap_fallback_enabled()
    switches._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        switches._set_vmap_fallback_enabled(before)


def _cause(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    if text.startswith("it "):
        return text
    if "random" in text:
        return "it draws random numbers"
    if "data-dependent" in text or ".item()" in text:
        return "it branches on the values of a tensor, or reads them as numbers"
    if "autograd.Function" in text:
        return "it has an autograd.Function without a rule for vmap"
    if function := re.search(r"aten::(\w+)", text):
        return f"it uses {function[1]}, which vmap cannot batch"
    return f"vmap cannot run its forward pass ({text.partition('. ')[0]})"
