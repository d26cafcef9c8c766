"""Conversions between the clients' state dicts or lists of layers and flat rows [N, d]."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np, torch


def has_layers(updates: object) -> bool:
    """Return whether any update is a state dict or a list of layers.

    A list of scalars counts as a plain row.
    """
    return isinstance(updates, list | tuple) and any(
        isinstance(own, Mapping)
        or (isinstance(own, list | tuple) and any(getattr(part, "ndim", 0) for part in own))
        for own in updates
    )


class Layers:
    """The clients' updates, flattened into rows in the order of the first client's entries.

    A complex value becomes two real ones.
    """

    def __init__(self, updates: Sequence[Any], *, in_one_order: bool = False) -> None:
        self._first = updates[0]
        clients = [_named(own, row, self._first) for row, own in enumerate(updates)]
        tensors = [{k: _tensor(v, row, k) for k, v in c.items()} for row, c in enumerate(clients)]
        self._given, self._like = clients[0], tensors[0]
        for row, own in enumerate(clients):
            _check_alike(own, row, self._given)
            if in_one_order and list(own) != list(self._given):
                raise InputError(
                    f"updates[{row}]: has its keys in another order than updates[0], and error "
                    "feedback stores its errors by position; give every client's keys in the "
                    "same order"
                )
        self._whole = [k for k, v in self._like.items() if not _is_continuous(v)]
        self._real = [k for k, v in self._like.items() if _is_continuous(v)]
        if not any(self._like[name].numel() for name in self._real):
            raise InputError(
                "updates: there is no floating-point entry to send; cast them to a float type"
            )
        device = self._like[self._real[0]].device
        self.has_tensors = isinstance(self._given[self._real[0]], torch.Tensor)

        self.rows = torch.stack(
            [torch.cat([_flat(own[name]).to(device) for name in self._real]) for own in tensors]
        )
        """The floating-point entries [N, d], in the widest of their dtypes."""
        none = torch.zeros(0, dtype=torch.int64)
        self.integers = torch.stack(
            [
                torch.cat([none, *(own[k].flatten().to(none) for k in self._whole)])
                for own in tensors
            ]
        )
        """The integer and boolean entries [N, m], on the CPU. These are counters and flags, which
        noise would make meaningless."""

    def name_at(self, place: int) -> Any:
        """Return the name of the entry that holds the position ``place`` of a row."""
        parts = self._parts(torch.arange(self.rows.shape[1]), self._real)
        return next(name for name, places in parts.items() if place in places)

    def rounded(self, row: torch.Tensor) -> torch.Tensor:
        """Return ``row`` [d] with each value rounded to the dtype of its entry."""
        parts = self._parts(row, self._real).items()
        return torch.cat(
            [part.to(self._like[name].dtype.to_real()).to(row) for name, part in parts]
        )

    def restored(self, row: torch.Tensor, integers: torch.Tensor) -> Any:
        """Rebuild an update in the caller's form from its ``row`` [d] and its ``integers`` [m]."""
        parts, entries = self._parts(row, self._real) | self._parts(integers, self._whole), {}
        for name, like in self._like.items():
            part = parts[name].to(like.device, like.dtype.to_real(), copy=True)
            part = torch.view_as_complex(part.view(-1, 2)) if like.is_complex() else part
            part = part.view(like.shape)
            is_tensor = isinstance(self._given[name], torch.Tensor)
            entries[name] = part if is_tensor else part.numpy(force=True)
        if isinstance(self._first, Mapping):
            return OrderedDict(entries) if isinstance(self._first, OrderedDict) else entries
        return (tuple if isinstance(self._first, tuple) else list)(entries.values())

    def _parts(self, row: torch.Tensor, names: list[Any]) -> dict[Any, torch.Tensor]:
        sizes = [self._like[name].numel() * (1 + self._like[name].is_complex()) for name in names]
        return dict(zip(names, row.split(sizes), strict=True)) if names else {}


def _named(own: object, row: int, first: object) -> Mapping[Any, Any]:
    if isinstance(own, Mapping) and isinstance(first, Mapping):
        return own
    if isinstance(own, list | tuple) and not isinstance(first, Mapping):
        return dict(enumerate(own))
    raise InputError(
        f"updates[{row}]: is a {type(own).__name__}, unlike another client's; "
        "give a state dict for every client, or a list of layers for every client"
    )


def _tensor(entry: object, row: int, name: object) -> torch.Tensor:
    # The difference of two arrays without dimensions is a numpy scalar.
    if isinstance(entry, np.ndarray | np.generic) and not np.ma.isMaskedArray(entry):
        try:
            return torch.from_numpy(np.require(entry, requirements=["C", "W"]))
        except (TypeError, ValueError):
            found = f"an array of {entry.dtype}"
    elif not isinstance(entry, torch.Tensor):
        found = f"a {type(entry).__name__}"
    elif entry.layout != torch.strided or entry.is_quantized:
        found = "sparse or quantised"
    else:
        return entry
    raise InputError(
        f"updates[{row}][{name!r}]: is {found}; give a dense tensor or array of numbers, "
        "or leave the entry out"
    )


def _check_alike(own: Mapping[Any, Any], row: int, first: Mapping[Any, Any]) -> None:
    for name in (*first, *own):
        if (name in own) != (name in first):
            has, lacks = (row, 0) if name in own else (0, row)
            raise InputError(
                f"updates[{lacks}]: lacks the entry {name!r}, which updates[{has}] has; "
                "give every client the same entries"
            )
    for name, entry in first.items():
        if (found := _described(own[name])) != (wanted := _described(entry)):
            raise InputError(
                f"updates[{row}][{name!r}]: is {found}, but updates[0] has {wanted}; "
                "give every client the same shapes, types and devices"
            )


def _described(entry: Any) -> str:
    place = f" on {entry.device}" if isinstance(entry, torch.Tensor) else ""
    return f"{entry.dtype} {list(entry.shape)}{place}"


def _is_continuous(entry: torch.Tensor) -> bool:
    return entry.is_floating_point() or entry.is_complex()


def _flat(entry: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(entry.resolve_conj()) if entry.is_complex() else entry).flatten()
