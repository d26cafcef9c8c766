"""Pins the public names, signatures, config keys and flags to ``interface.txt``.

A line may be added there, but one that changes or goes breaks someone's script or config.
To refresh the file: ``python tests/test_interface.py``.
"""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path
from typing import get_args

import typer

import otaflsim
from otaflsim.cli import app
from otaflsim.core.settings import Settings
from otaflsim.data import DATASETS
from otaflsim.experiments.link_study import LinkStudy
from otaflsim.experiments.tables import FAMILIES, read
from otaflsim.links import SCHEMES
from otaflsim.papers import RECIPES

SNAPSHOT = Path(__file__).with_name("interface.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
CHOICES = {**FAMILIES, "link": SCHEMES}


def signature(function):
    """Without annotations, whose text differs between Python versions."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def names():
    """The top-level names, and the API reference's with the members that it lists."""
    entries = re.findall(r"^::: (\S+)(?:\s+options:\s+members: \[(.*)\])?", text(REFERENCE), re.M)
    listed = {f"otaflsim.{name}": "" for name in otaflsim.__all__} | dict(entries)
    for name, members in sorted(listed.items()):
        thing = pkgutil.resolve_name(name)
        if not inspect.isclass(thing):
            yield f"{name}{signature(thing)}"
            continue
        yield f"{name}{signature(thing) if dataclasses.is_dataclass(thing) else ''}"
        for member in sorted(members.split(", ") if members else vars(thing)):
            if member.startswith(("_", "model_")) or member in getattr(thing, "__match_args__", ()):
                continue
            value = getattr(thing, member, None)
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def keys(kind, path="", choice="", inherited=()):
    """Each key with its default. A part lists only what differs from its base class."""
    for key, field in sorted(kind.model_fields.items()):
        default = field.get_default(call_default_factory=True)
        if isinstance(default, Settings):
            default = {k: v for k, v in default.to_table().items() if k in ("name", "scheme")}
        line = f"{path}{key} = {'required' if field.is_required() else repr(default)}"
        if line not in inherited:
            yield f"{line}{choice}"
            for inner in (field.annotation, *get_args(field.annotation)):
                is_table = inspect.isclass(inner) and issubclass(inner, Settings)
                if is_table and path + key not in CHOICES:
                    yield from keys(inner, f"{path}{key}.", choice)


def config_keys():
    yield from keys(otaflsim.Config)
    yield from keys(LinkStudy, choice="  # in a link-only sweep")
    for table, family in CHOICES.items():
        common = list(keys(family.base, f"{table}."))
        yield from common
        for name in family.builtin:
            yield f"{table}: {name}"
            yield from keys(family.resolve(name), f"{table}.", f"  # {name}", common)
    yield from (f"data: {name}" for name in DATASETS)
    # Some defaults depend on other keys, and are filled in only when a config is resolved.
    resolved = read(LinkStudy().updates), read(otaflsim.Config())
    for table, entries in zip(("updates.", ""), resolved, strict=True):
        yield from (f"{table}{key} = {value!r}  # resolved" for key, value in entries.items())


def commands():
    program = typer.main.get_command(app)
    for name, command in {"otaflsim": program, **program.commands}.items():
        yield name
        for option in command.params:
            default = (
                option.default.as_posix() if isinstance(option.default, Path) else option.default
            )
            yield f"{name} {option.opts[0]} = {'required' if option.required else default}"
    yield from (f"reproduce: {name}" for name in RECIPES)


def interface():
    parts = {"Python": names(), "Config keys": config_keys(), "Command line": commands()}
    return "\n".join(f"# {title}\n" + "\n".join(lines) + "\n" for title, lines in parts.items())


def text(path):
    return path.read_text(encoding="utf-8")


def test_the_public_interface_is_as_pinned():
    present, pinned = set(interface().splitlines()), set(text(SNAPSHOT).splitlines())
    assert not pinned - present, "these were public; keep them working"
    assert not present - pinned, "these are new; run python tests/test_interface.py"


if __name__ == "__main__":
    SNAPSHOT.write_text(interface(), encoding="utf-8", newline="\n")
