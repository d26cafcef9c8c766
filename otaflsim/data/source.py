"""A data set as it was read, before it is split and partitioned among the clients."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.data.copies import first_copies
from otaflsim.data.labels import number_classes, number_clients, number_groups
from otaflsim.data.limits import check_size
from otaflsim.data.targets import as_values, deciles

Part = Literal["train", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "validation", "test")

_BLOCK_VALUES = 2**17


@dataclass(frozen=True)
class Stored:
    """One set of a data set: its inputs [m, channels, ...], targets and any client ids [m].

    The targets are labels [m] or, for an objective without classes, numbers [m, ...].
    """

    x: np.ndarray
    y: np.ndarray
    client: np.ndarray | None = None
    input_names: tuple[str, ...] = ()
    """A table's input columns, in the order of ``x``, if its header tells them apart."""
    group: np.ndarray | None = None
    """The group [m] of each sample. Only the training set has them."""


Parts = dict[Part, Stored]


@dataclass(frozen=True)
class Source:
    """All the samples of a data set, in their stored type, with classes and clients numbered."""

    x: np.ndarray
    y: np.ndarray
    """Each sample's class. If the targets are continuous `values`, it is the sample's bin."""
    rows: dict[Part, np.ndarray]
    """The rows of each part that the data set came with."""
    class_names: list[str]
    client: np.ndarray | None
    client_names: list[str]
    values: np.ndarray | None = None
    """Targets [m, ...] that are not classes."""
    input_names: tuple[str, ...] = ()
    group: np.ndarray | None = None
    """The group of each of the training rows, which come first."""
    group_names: list[str] = field(default_factory=list)
    precision: np.dtype | None = None
    """The coarsest floating-point type in which a part was stored."""

    @classmethod
    def join(cls, parts: Parts, *, classes: bool = True) -> Source:
        """Check that ``parts`` belong together, and number any ``classes`` in sorted order."""
        if "train" not in parts:
            raise InputError("has no training set; add one")
        check_size((sum(len(stored.x) for stored in parts.values()), *parts["train"].x.shape[1:]))
        ordered = {part: parts[part] for part in PARTS if part in parts}
        for part, stored in ordered.items():
            _check(part, stored, parts["train"])
        stops = np.cumsum([len(stored.y) for stored in ordered.values()])
        rows = dict(zip(ordered, np.split(np.arange(stops[-1]), stops[:-1]), strict=True))
        inputs = [stored.x for stored in ordered.values()]
        x = inputs[0] if len(inputs) == 1 else np.concatenate(inputs)
        x = np.ascontiguousarray(x, x.dtype.newbyteorder("="))
        targets = [stored.y for stored in ordered.values()]
        values = None if classes else as_values(np.concatenate(targets))
        y, names = number_classes(targets) if values is None else deciles(values, rows["train"])
        owners = [stored.client for stored in ordered.values() if stored.client is not None]
        client, client_names = (None, []) if len(owners) < len(ordered) else number_clients(owners)
        train = parts["train"]
        group, group_names = (None, []) if train.group is None else number_groups(train.group)
        floats = [np.dtype(own.dtype.type) for own in inputs if own.dtype.kind == "f"]
        source = cls(x, y, rows, names, client, client_names, values, train.input_names)
        return replace(
            source, group=group, group_names=group_names, precision=min(floats, default=None)
        )

    @property
    def targets(self) -> np.ndarray:
        """What a model is trained to predict."""
        return self.y if self.values is None else self.values

    @cached_property
    def checksum(self) -> str:
        """A checksum of the samples, which does not depend on the file that they came from."""
        ids = [own for own in (self.client, self.group) if own is not None]
        return checksum([self.x, self.targets, *self.rows.values(), *ids])

    @cached_property
    def first_copy(self) -> np.ndarray:
        """For each row, the first row that has the same inputs."""
        precision = self.x.dtype if self.precision is None else self.precision
        return first_copies(self.x, blocks(len(self.x), self.x[0].size), precision)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of each channel of each sample, both [m, channels]."""
        if self.x.ndim == 2:
            return self.x, np.broadcast_to(0.0, self.x.shape)
        flat = self.x.reshape(*self.x.shape[:2], -1)
        mean, variance = np.empty((2, *flat.shape[:2]))
        for block in blocks(len(flat), flat[0].size):
            values = flat[block].astype(np.float64)
            mean[block], variance[block] = values.mean(-1), values.var(-1)
        return mean, variance


def blocks(samples: int, sample_size: int) -> Iterator[slice]:
    """Yield slices over ``samples`` rows, each small enough to stay in the processor's cache."""
    step = max(1, _BLOCK_VALUES // sample_size)
    return (slice(start, start + step) for start in range(0, samples, step))


def checksum(arrays: Iterable[np.ndarray]) -> str:
    """Return the SHA-256 of the arrays' types, shapes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _check(part: Part, stored: Stored, train: Stored) -> None:
    x = stored.x
    if x.size == 0:
        raise InputError(f"the {part} set is empty; give it samples")
    for noun, column in [("labels", stored.y), ("client ids", stored.client)]:
        if column is not None and len(column) != len(x):
            raise InputError(
                f"the {part} set has {len(x)} inputs but {len(column)} {noun}; give one for each"
            )
    if x.shape[1:] != train.x.shape[1:]:
        raise InputError(
            f"{part} samples have shape {list(x.shape[1:])} but training samples "
            f"{list(train.x.shape[1:])}; make them alike"
        )
    if stored.y.shape[1:] != train.y.shape[1:]:
        raise InputError(
            f"{part} targets have shape {list(stored.y.shape[1:])} but training targets "
            f"{list(train.y.shape[1:])}; make them alike"
        )
    if (x.dtype == np.uint8) != (train.x.dtype == np.uint8):
        raise InputError(
            f"{part} samples are {x.dtype} but training samples {train.x.dtype}, so their scales "
            "may differ; store them alike"
        )
    if x.dtype.kind == "f":
        axes = tuple(range(1, x.ndim))
        usable = np.maximum(x.max(axes), -x.min(axes)) <= np.finfo(np.float32).max
        if not usable.all():
            raise InputError(
                f"{part} sample {usable.argmin()} (from 0) holds NaN, or a value that is "
                "infinite as float32; remove or fill it"
            )
