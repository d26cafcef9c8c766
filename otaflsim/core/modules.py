"""Tells a user's own Python files from libraries, and follows their imports."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from otaflsim.core.errors import InputError
from otaflsim.core.files import sha256

SCRIPTS = ("__main__", "__mp_main__")
"""What a script or notebook is called, in its own process and in a worker."""

_loaded: dict[str, tuple[ModuleSpec, str]] = {}


def is_library(name: str) -> bool:
    """Return whether a module belongs to otaflsim, to Python or to an installed package."""
    if name.partition(".")[0] in ("otaflsim", "torch", *sys.builtin_module_names):
        return True
    spec = None if name in SCRIPTS else _find(name)
    if spec is None:
        return False
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    is_installed = bool({"site-packages", "dist-packages"} & set(place.parts))
    is_standard = spec.origin == "frozen" or place.is_relative_to(sysconfig.get_path("stdlib"))
    return is_installed or is_standard


def checksums(root: str | Path) -> dict[str, str]:
    """Return the checksum of each user's file that ``root`` can import, by module name.

    If ``root`` is a module's name, that module counts too. So does its own package, even if that is
    installed.
    """
    is_file = isinstance(root, Path)
    waiting = list(_imports(Path(root), "") if is_file else _with_parents(str(root)))
    package, found, seen = "" if is_file else str(root).partition(".")[0], {}, set(SCRIPTS)
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        top = name.partition(".")[0]
        spec = _find(name) if top == package or not is_library(top) else None
        if spec and spec.origin and Path(spec.origin).is_file():
            found[name] = _as_loaded(spec, Path(spec.origin))
            if spec.origin.endswith(".py"):
                waiting += _imports(Path(spec.origin), spec.parent or "")
    return dict(sorted(found.items()))


def _as_loaded(spec: ModuleSpec, path: Path) -> str:
    """Return the checksum of a module's file, or raise if the file changed since its import."""
    now = sha256(path)[:16]
    if spec.name not in _loaded or _loaded[spec.name][0] is not spec:
        _loaded[spec.name] = spec, now
    if _loaded[spec.name][1] != now:
        raise InputError(
            f"{path} was edited after it was imported, so the old code would run; restart Python"
        )
    return now


def _imports(path: Path, package: str) -> Iterator[str]:
    """Yield every name that may be a module which the file imports, inside its functions too."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # it cannot be imported, so nothing that runs depends on it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_parents(alias.name)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            source = ".".join(filter(None, [above, node.module]))
            for alias in node.names:
                yield from _with_parents(f"{source}.{alias.name}")


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _find(name: str) -> ModuleSpec | None:
    """Find a module's spec, without running the module or its packages."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if "." not in name:
        return importlib.util.find_spec(name)
    parent = _find(name.rpartition(".")[0])
    folders = parent.submodule_search_locations if parent else None
    return PathFinder.find_spec(name, list(folders)) if folders else None
