"""Hashes Python objects by their content and code, with the same result in every process."""

from __future__ import annotations

import copyreg
import dis
import hashlib
import inspect
import io
import threading
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from otaflsim.core import modules
from otaflsim.core.files import sha256
from otaflsim.core.lazy import np, torch

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_PARTS = {"_parameters", "_buffers", "_modules"}
_CLASS_BOOKKEEPING = ("__", "_abc_", "model_config")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LOGGING = ("append", "extend", "write")


class Opaque(TypeError):
    """Raised for an object whose content cannot be read, such as a generator.

    The message is the name of its type.
    """


def checksum(tensors: Mapping[str, torch.Tensor], text: str) -> str:
    """Return the SHA-256 of named tensors and a text."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint(value: object, *, weights: bool = True, reader: type[Reader] | None = None) -> str:
    """Return a short hash of ``value``.

    With ``weights=False``, only the shapes of trainable parameters count. A library's classes and
    functions are hashed by name. A user's are hashed by their source, and by the globals and
    enclosed variables that they read.
    """
    try:
        return (reader or Reader)(weights).read(value)
    except RecursionError:
        raise Opaque(type(value).__name__) from None


class Reader:
    """Hashes an object by walking over its parts, and remembers those that it has seen."""

    def __init__(self, weights: bool) -> None:
        self._weights = weights
        self._known: dict[int, tuple[object, str]] = {}

    def read(self, value: object) -> str:
        if type(value) in _ATOMS:
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"
            text = " ".join(map(self.read, self._parts(value)))
            self._known[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()[:16]
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[object]:
        match value:
            case list() | tuple():
                return ["sequence", *value]
            case set() | frozenset():
                return ["set", *sorted(map(self.read, value))]
            case dict():
                return ["table", *value.items()]
            case Path():
                return ["path", sha256(value) if value.is_file() else str(value)]
            case torch.nn.Parameter(requires_grad=True) if not self._weights:
                return ["weights", tuple(value.shape)]
            case torch.Tensor():
                flat = value.detach().to_dense().resolve_conj().cpu().flatten().contiguous()
                return [
                    value.dtype,
                    value.shape,
                    value.requires_grad,
                    flat.view(torch.uint8).numpy(),
                ]
            case np.ndarray() if not value.dtype.hasobject:
                return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
            case io.IOBase() if not _is_input(value):
                return ["log"]
            case _ if isinstance(value, _LOCKS):
                return ["lock"]
            case torch.device():
                # The device does not count, because a run may move to another.
                return ["device"]
            case torch.nn.Module():
                own = sorted(vars(value).keys() - vars(torch.nn.Module()).keys() | _MODULE_PARTS)
                hooks = [list(vars(value)[name].values()) for name in _HOOKS]
                for weight in value.parameters(recurse=False):
                    tables = weight._backward_hooks, weight._post_accumulate_grad_hooks
                    hooks += [list(table.values()) for table in tables if table]
                return [type(value), {name: vars(value)[name] for name in own}, hooks]
            case BaseModel():
                return [type(value), {name: vars(value)[name] for name in type(value).model_fields}]
            case ModuleType():
                is_named = modules.is_library(value.__name__)
                return ["module", value.__name__ if is_named else modules.checksums(value.__name__)]
            case type():
                return self.of_class(value)
            case FunctionType():
                return _of_function(value)
            case MethodType():
                return [value.__func__, value.__self__]
            case BuiltinMethodType():
                return [value.__module__, value.__qualname__, value.__self__]
            case property():
                return [value.fget]
            case cached_property():
                return [value.func]
            case weakref.ref():
                return [value()]
            case _ if callable(wrapped := inspect.getattr_static(value, "__wrapped__", None)):
                return [wrapped]
            case staticmethod() | classmethod():
                return [value.__func__]
        return _as_pickled(value)

    def of_class(self, kind: type) -> list[Any]:
        if modules.is_library(kind.__module__):
            return [kind.__module__, kind.__qualname__]
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(_CLASS_BOOKKEEPING)
        }
        private = vars(kind).get("__private_attributes__", {})
        defaults = {name: attribute.default for name, attribute in private.items()}
        return [kind.__name__, kind.__bases__, members, defaults]


def _is_input(file: io.IOBase) -> bool:
    return not file.closed and file.readable()


def _of_function(function: FunctionType) -> list[object]:
    code, enclosed = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != type(cell)():
            enclosed[name] = cell.cell_contents
    if modules.is_library(function.__globals__.get("__name__", "__main__")):
        made_from = [
            value for value in enclosed.values() if callable(value) or type(value) in _ATOMS
        ]
        return [function.__module__, code.co_qualname, made_from]
    reads = list(_reads(code, function.__globals__ | enclosed))
    return [_text(function), function.__defaults__, function.__kwdefaults__, reads]


def _text(function: FunctionType) -> object:
    """Return a function's source, which is the same under every Python version.

    A lambda may share its line with others, so its bytecode is returned instead, as for a function
    that has no source file.
    """
    if function.__name__ != "<lambda>":
        try:
            return inspect.getsource(function.__code__)
        except OSError:  # typed at a prompt
            pass
    return _compiled(function.__code__)


def _compiled(code: CodeType) -> object:
    constants = [_compiled(each) if inspect.iscode(each) else each for each in code.co_consts]
    return code.co_code, code.co_names, constants


def _reads(code: CodeType, scope: Mapping[str, Any]) -> Iterator[object]:
    """Yield the global and enclosed values that ``code`` reads.

    For ``a.b`` or ``a["b"]``, only that part of ``a`` is yielded. So a log that the code appends to
    does not count, and neither do the other settings of a script.
    """
    steps = list(dis.get_instructions(code))
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for step, then in pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval in scope.keys() - written:
            yield _part_read(scope[step.argval], then)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _reads(inner, scope)


def _part_read(value: object, then: dis.Instruction) -> object:
    name = then.argval
    if then.opname == "LOAD_CONST" and isinstance(value, dict) and isinstance(name, str):
        return value.get(name, value)
    if then.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return value
    if isinstance(value, ModuleType):
        return value if modules.is_library(value.__name__) else vars(value).get(name, value)
    return name if name in _LOGGING else getattr(value, "__dict__", {}).get(name, value)


def _as_pickled(value: Any) -> list[object]:
    """Return what pickle would store of an object."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # a user's class can raise anything
        raise Opaque(type(value).__name__) from None
    if isinstance(reduced, str):
        return [type(value), reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
