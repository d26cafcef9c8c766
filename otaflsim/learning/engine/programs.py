"""A model as steps on the samples of n clients: a sequence of layers, or a graph of them."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, pairwise, starmap
from typing import Any, cast

from torch import Tensor, fx, nn

from otaflsim.learning.engine.clients import Clients
from otaflsim.learning.engine.copies import has_gradient_hooks
from otaflsim.learning.engine.folding import FoldedNorm
from otaflsim.learning.engine.layers import Layer, PooledConvolution, StreamDropout, layer_type
from otaflsim.learning.engine.tracing import Unbatchable, name_of

# The functions that take part in a fusion, by the arguments that follow their input.
_AS_MODULE: dict[str, Callable[..., nn.Module]] = {
    "relu": lambda inplace=False: nn.ReLU(),
    "flatten": lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim),
    "max_pool2d": lambda kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, **k: (
        nn.MaxPool2d(kernel_size, stride or None, padding, dilation, ceil_mode=ceil_mode, **k)
    ),
}
_DROPOUTS = {"dropout": False, "dropout1d": True, "dropout2d": True}


class Layers:
    """Modules that follow one another, fused where the kernel covers them."""

    def __init__(self, modules: list[nn.Module], model: nn.Module, *, compiled: bool) -> None:
        names = {id(t): name for name, t in chain(model.named_parameters(), model.named_buffers())}
        modules = _relu_last(modules)
        self.suits_kernel = any(starmap(PooledConvolution.covers, pairwise(modules))) or any(
            FoldedNorm.starts(modules[i:]) for i in range(len(modules))
        )
        self.layers: list[Layer] = []
        while modules:
            if compiled and FoldedNorm.starts(modules):
                conv, norm, _, *modules = modules
                self.layers.append(FoldedNorm(conv, norm, names, len(modules)))
                continue
            module = modules.pop(0)
            kind = layer_type(module) or Layer
            if compiled and modules and PooledConvolution.covers(module, modules[0]):
                kind = PooledConvolution
                del modules[0]
            self.layers.append(kind(module, names, len(modules)))
        self.chain: list[nn.Module] = [layer.module for layer in self.layers]

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        for layer in self.layers:
            x = layer(x, clients)
        return x


class Graph:
    """A traced forward pass. Each unbranched run of modules in it becomes one `Layers`."""

    def __init__(self, graph: fx.Graph, model: nn.Module, *, compiled: bool) -> None:
        self._input, *calls, self._output = graph.nodes
        runs: dict[fx.Node, tuple[Any, list[nn.Module]]] = {}
        for node in calls:
            if (module := _module_of(node, model)) is not None:
                source = node.all_input_nodes[0]
                goes_on = source in runs and len(source.users) == 1
                start, before = runs.pop(source) if goes_on else (source, [])
                runs[node] = start, [*before, module]

        self.layers: list[Layer] = []
        self.suits_kernel = False
        self._steps: list[tuple[fx.Node, Callable[..., Any], Any, Mapping[str, Any]]] = []
        for node in calls:
            if node in runs:
                run = Layers(runs[node][1], model, compiled=compiled)
                self.layers += run.layers
                self.suits_kernel |= run.suits_kernel
                self._steps.append((node, run, (runs[node][0], self._output), {}))
            elif _module_of(node, model) is None:
                self._steps.append((node, *self._call(node)))
        first = self._steps[0] if len(self._steps) == 1 else None
        is_one_run = first and first[0] in runs and first[0] is self._output.args[0]
        self.chain = [layer.module for layer in self.layers] if is_one_run else []
        last_use = {used: step[0] for step in self._steps for used in _nodes_in(step[2:])}
        self._spent = {node: [n for n, last in last_use.items() if last is node] for node in calls}

    def __call__(self, x: Tensor, clients: Clients) -> Tensor:
        # The output node is no step's value, so it stands for the clients.
        values: dict[fx.Node, Any] = {self._input: x, self._output: clients}
        result: Any = self._output.args[0]
        for node, function, args, kwargs in self._steps:
            given, named = fx.node.map_arg((args, kwargs), values.__getitem__)
            values[node] = function(*given, **named)
            for spent in self._spent[node]:
                if spent is not result:
                    del values[spent]
        return values[result]

    def _call(self, node: fx.Node) -> tuple[Callable[..., Any], Any, Mapping[str, Any]]:
        name, (x, *_) = name_of(node), node.args or (None,)
        if name in _DROPOUTS:
            # torch.dropout calls it train, and torch.nn.functional training.
            given = dict(zip(("input", "p", "train"), node.args, strict=False)) | node.kwargs
            x, p = given["input"], given["p"]
            if not given.get("train", given.get("training")):
                return _same, (x,), {}
            self.layers.append(layer := StreamDropout(cast(float, p), by_channel=_DROPOUTS[name]))
            return layer, (x, self._output), {}
        kwargs = {key: value for key, value in node.kwargs.items() if key != "inplace"}
        if isinstance(node.target, str):
            return _method(name), node.args, kwargs
        return node.target, node.args, kwargs


def sequence_in(model: nn.Module) -> list[nn.Module] | None:
    """Return the layers of a plain ``nn.Sequential`` if each has a batched form, or else None."""
    modules = list(_unnested(model))
    return modules if all(map(layer_type, modules)) else None


def refuse_hooks(model: nn.Module) -> None:
    if has_gradient_hooks(model) or nn.modules.module._has_any_global_hook():
        raise Unbatchable("it has hooks")
    for module in model.modules():
        hooks = module._forward_hooks, module._forward_pre_hooks
        if any((*hooks, module._backward_hooks, module._backward_pre_hooks)):
            raise Unbatchable("it has hooks")
        if "forward" in vars(module):
            raise Unbatchable("it has a layer whose forward was replaced")


def _module_of(node: fx.Node, model: nn.Module) -> nn.Module | None:
    if node.op == "call_module":
        return model.get_submodule(str(node.target))
    settings = node.args[1:], node.kwargs
    if name_of(node) not in _AS_MODULE or _nodes_in(settings):
        return None
    return _AS_MODULE[name_of(node)](*node.args[1:], **node.kwargs)


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)
    return found


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def _same(x: Tensor) -> Tensor:
    return x


def _unnested(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _unnested(child)
    else:
        yield module


def _relu_last(modules: list[nn.Module]) -> list[nn.Module]:
    """Move ReLU past pooling and flattening: the same function, on less and tidier memory."""
    modules = list(modules)
    for i in range(len(modules) - 1):
        if type(modules[i]) is nn.ReLU and type(modules[i + 1]) in (nn.MaxPool2d, nn.Flatten):
            modules[i], modules[i + 1] = modules[i + 1], modules[i]
    return modules
