"""Interchangeable parts, chosen by a built-in name or by ``"mine.py:Class"``."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from otaflsim.core.errors import InputError
from otaflsim.core.files import sha256
from otaflsim.core.settings import BadKey, Settings, Table, suggest


class Component(Settings):
    """A part of a simulation, whose fields are its config keys and whose methods do its work."""

    name: str = ""
    """The name that selects this part."""

    @classmethod
    def _unknown_key(cls, key: str, table: Mapping[str, object]) -> str:
        owner = table.get("name") or cls.__name__
        return f"not a key of {owner}; {suggest(key, cls.model_fields)}"


C = TypeVar("C", bound=Component)
_PACKAGE = "otaflsim."
_refusal = ContextVar("refusal", default="")


@dataclass(frozen=True)
class Family(Generic[C]):
    """All the interchangeable parts of one kind, such as all the algorithms.

    Use ``Annotated[Base, BeforeValidator(FAMILY.build)]`` as the type of a config field.
    """

    noun: str
    base: type[C]
    builtin: Mapping[str, str]
    """Maps each built-in name to its ``"module:Class"``, which is imported when it is chosen. The
    first entry is the default."""
    other_bases: tuple[type, ...] = ()
    """Further classes that a part may derive from, in place of ``base``."""

    def resolve(self, name: str) -> type[C]:
        """Return the class that a built-in name or a ``"mine.py:Class"`` reference names."""
        if ":" not in name and name.lower() not in self.builtin:
            raise InputError(f"unknown {self.noun} {name!r}; {self._remedy(name)}")
        found = load_reference(self.builtin.get(name.lower(), name))
        if {self.base, *self.other_bases}.isdisjoint(getattr(found, "__mro__", ())):
            raise InputError(
                f"{name} cannot be the {self.noun}; derive it from {self.base.__name__}"
            )
        if found.__init__ is not Settings.__init__:
            raise InputError(
                f"{name} defines __init__; declare its settings as fields, as in gain: float = 0.5"
            )
        if inspect.isabstract(found):
            missing = ", ".join(sorted(found.__abstractmethods__))
            raise InputError(f"{name} is not a complete {self.noun}; define {missing}")
        return found

    def build(self, value: object) -> C:
        """Build a part from a table with a ``name``, from a bare name, or from the part itself."""
        if isinstance(value, self.base):
            name = self.name_of(type(value))
            return value if value.name else value.model_copy(update={"name": name})
        chosen, table = self.choose(value, "name")
        return chosen.model_validate(table)

    def build_optional(self, value: object) -> C | None:
        """Build a part as `build` does, or return None if ``value`` is None."""
        return None if value is None else self.build(value)

    def choose(self, value: object, key: str) -> tuple[type[C], Table]:
        """Return the class that a bare name or a table's ``key`` selects, and its table."""
        if isinstance(value, str):
            value = {key: value}
        if not isinstance(value, Mapping):
            raise InputError(f"expected the name of a {self.noun}, or a table, got {value!r}")
        table = {key if str(given).lower() == key else given: v for given, v in value.items()}
        name = str(table.get(key, next(iter(self.builtin))))
        try:
            chosen = self.resolve(name)
        except InputError as error:
            raise BadKey(key, str(error)) from None
        return chosen, table | {key: name if ":" in name else name.lower()}

    def name_of(self, kind: type) -> str:
        """Return the built-in name of a class, or else its ``"module:Class"`` reference."""
        reference = f"{kind.__module__}:{kind.__qualname__}"
        return next((name for name, known in self.builtin.items() if known == reference), reference)

    def _remedy(self, name: str) -> str:
        if name.endswith(".py"):
            return f"name the class too, as in {name}:Class"
        remedy = suggest(name, self.builtin)
        return remedy if remedy.endswith("?") else f"{remedy}, or name your own as file.py:Class"


def is_built_in(part: object) -> bool:
    return type(part).__module__.startswith(_PACKAGE)


@contextmanager
def plug_ins_refused(remedy: str) -> Iterator[None]:
    """Make `load_reference` refuse users' code in the context, with this ``remedy``."""
    token = _refusal.set(remedy)
    try:
        yield
    finally:
        _refusal.reset(token)


def reference_file(reference: str) -> Path | None:
    """Return the file of a ``"mine.py:Class"`` reference, or None for any other text."""
    source, _, attribute = reference.rpartition(":")
    return Path(source) if source.endswith(".py") and attribute.isidentifier() else None


def load_reference(reference: str) -> Any:
    """Import and return the object that ``"mine.py:name"`` or ``"package.module:name"`` names."""
    source, _, attribute = reference.rpartition(":")
    path = reference_file(reference)
    if _refusal.get() and (path is not None or not source.startswith(_PACKAGE)):
        raise InputError(f"{reference} is a plug-in, whose code would be run; {_refusal.get()}")
    if path is not None and not path.is_file():
        raise InputError(f"{path} does not exist; give its path relative to the config file")
    try:
        module = importlib.import_module(source) if path is None else _import_file(path)
    except Exception as error:  # a user's module can raise anything
        problem = f"{type(error).__name__}: {error}"
        remedy = "correct or install it, or put the folder of what it imports on PYTHONPATH"
        raise InputError(f"importing {source} failed ({problem}); {remedy}") from error
    if "<locals>" in attribute:
        raise InputError(f"{attribute} lies inside a function; define it at the top of its file")
    if not hasattr(module, attribute):
        own = [
            name
            for name, member in vars(module).items()
            if name[0] != "_" and str(getattr(member, "__module__", "")).startswith(module.__name__)
        ]
        remedy = suggest(attribute, own) if own else "define it there"
        raise InputError(f"{source} defines no {attribute}; {remedy}")
    return getattr(module, attribute)


def _import_file(path: Path) -> ModuleType:
    # Named by content, so that an edited file is never served from the module cache.
    name = f"otaflsim_plugin_{sha256(path)[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
