"""A module's forward pass as a graph of known layers and functions.

torch.fx's own tracer patches every module in the process while it works, which other threads would
meet. This one changes only a private copy.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from otaflsim.core.content import fingerprint
from otaflsim.learning.engine.layers import Dropout, layer_type
from otaflsim.learning.engine.looped import training_state
from otaflsim.learning.engine.modules import Reading, sharing_frozen


class Unbatchable(Exception):
    """Raised for a model that cannot be batched. The message is a clause that starts with "it"."""


# Smooth functions that draw nothing. `routes` finds a use of them that mixes samples.
_FUNCTIONS = {
    *("add", "sub", "mul", "truediv", "div", "floordiv", "neg", "pow", "square", "sqrt", "abs"),
    *("exp", "sin", "cos", "clamp", "mean", "sum", "amax", "normalize", "softmax", "log_softmax"),
    *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "softplus", "hardswish", "mish"),
    *("sigmoid", "tanh", "size", "getitem", "reshape", "flatten", "unflatten", "contiguous"),
    *("permute", "transpose", "squeeze", "unsqueeze", "cat", "concat", "stack", "chunk", "pad"),
    *(
        f"{size}{kind}_pool{n}d"
        for size in ("", "adaptive_")
        for kind in ("max", "avg")
        for n in "12"
    ),
    *("dropout", "dropout1d", "dropout2d", "shape"),
}
_STRAY_WEIGHTS = "it uses weights outside dense, convolution and norm layers"


def trace(module: nn.Module, *, training: bool) -> fx.Graph:
    """Return the graph of ``module(x)``. Its ``call_module`` nodes name layers of ``module``."""
    probe, tracer = sharing_frozen(module).train(training), _Recorder(fx.Graph())
    x = tracer.create_proxy("placeholder", "x", (), {})
    known = {n: m for n, m in probe.named_modules() if layer_type(m) not in (None, Dropout)}
    try:
        before = _content(probe)
        for name, layer in known.items():
            vars(layer)["forward"] = partial(tracer.layer, name)
        with refusing_draws(), torch.enable_grad(), _refusing_weights(probe):
            y = probe(x)
        tracer.graph.output((y if isinstance(y, fx.Proxy) else _logits(y)).node)
        for layer in known.values():
            del vars(layer)["forward"]
        if tracer.is_kept(probe) or _content(probe) != before:
            raise Unbatchable("it changes its own attributes or globals as it runs")
    except Unbatchable:
        raise
    except Exception as error:  # a user's model can raise anything
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise Unbatchable(f"its forward pass cannot be traced ({cause})") from error
    return tracer.graph


def name_of(node: fx.Node) -> str:
    """Return the name of the function or method that ``node`` calls."""
    return node.target if isinstance(node.target, str) else node.target.__name__


def _refusing_weights(module: nn.Module) -> Reading:
    """Return a mode that refuses any use of a weight outside the known layers.

    The graph would miss a branch on a weight, or a bound that only later weights reach.
    """
    trained = (p for p in module.parameters() if p.requires_grad)
    changing = set(map(id, [*trained, *training_state(module).values()]))

    def refuse(tensor: Tensor) -> None:
        if id(tensor) in changing:
            raise Unbatchable(_STRAY_WEIGHTS)

    return Reading(refuse)


class _Recorder(GraphAppendingTracer):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self._casting = is_autocasting()

    def layer(self, name: str, x: fx.Proxy) -> fx.Proxy:
        if not isinstance(x, fx.Proxy):
            raise Unbatchable("it applies a layer to a constant")
        return self.create_proxy("call_module", name, (x,), {})

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and a.requires_grad:
            raise Unbatchable(_STRAY_WEIGHTS)
        return a if isinstance(a, Tensor) else super().create_arg(a)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *a: Any, **k: Any) -> Any:
        if (
            is_autocasting() != self._casting
        ):  # the check runs in float64, which autocast leaves alone
            raise Unbatchable("it uses autocast")
        if kind == "call_method" and target == "view":  # images here are channels-last
            target = "reshape"
        name = args[1] if target is getattr else getattr(target, "__name__", target)
        if kind in ("call_function", "call_method") and name not in _FUNCTIONS:
            raise Unbatchable(f"it uses {name}, which has no batched form")
        return super().create_node(kind, target, args, kwargs, *a, **k)

    def is_kept(self, module: nn.Module) -> bool:
        values = (value for part in module.modules() for value in vars(part).values())
        return any(isinstance(value, fx.Proxy) for value in values)


def is_autocasting() -> list[bool]:
    return [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]


def _logits(result: Any) -> fx.Proxy:
    return result["logits"] if isinstance(result, Mapping) else result.logits


_content: Callable[[nn.Module], str] = partial(fingerprint, weights=False)


@contextmanager
def refusing_draws() -> Iterator[None]:
    """Raise `Unbatchable` if the code within the context draws from a global generator.

    A draw made while tracing would stay the same for ever, and under vmap it would be the same for
    all clients.
    """
    python, numpy, own = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        same = random.getstate() == python and torch.equal(torch.get_rng_state(), own)
        same = same and all(map(np.array_equal, np.random.get_state(), numpy))
        if not same:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(own)
    if not same:
        raise Unbatchable("it draws random numbers")
