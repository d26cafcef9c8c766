"""Builds a federation from tensors that the user already holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.data.encoding import Encoding, kind_of
from otaflsim.data.federation import Federation
from otaflsim.data.limits import MAX_CLASSES, MAX_CLIENTS
from otaflsim.data.samples import Samples

_FORM = "(x_train, y_train, x_test, y_test)"


def from_tensors(
    clients: Iterable[Sequence[Any]], *, classes: bool = True, new_clients: int | None = None
) -> Federation:
    """Build a federation from one ``(x_train, y_train, x_test, y_test)`` tuple per client.

    The entries are tensors or arrays. Inputs are [m, ...], and are neither scaled nor rearranged.
    Labels are integers [m] from 0. With ``classes=False`` the targets are continuous values
    [m, ...]. The last ``new_clients`` clients are held out of training.
    """
    from otaflsim.data.dealing import hold_out
    from otaflsim.data.source import checksum

    clients = list(clients) if isinstance(clients, Iterable) else []
    if not 1 <= len(clients) <= MAX_CLIENTS:
        raise InputError(f"clients: give a list of 1 to {MAX_CLIENTS:,} tuples {_FORM}")
    train: list[Samples] = []
    test: list[Samples] = []
    for index, client in enumerate(clients):
        if not isinstance(client, Sequence) or len(client) != 4:
            raise InputError(f"clients[{index}]: give the four tensors {_FORM}")
        for part, sets, pair in [("train", train, client[:2]), ("test", test, client[2:])]:
            try:
                sets.append(_samples(pair[0], pair[1], part, classes))
                _check_alike(sets[-1].x, train[0].x, f"x_{part}")
                _check_alike(sets[-1].y, train[0].y, f"y_{part}")
            except InputError as error:
                raise InputError(f"clients[{index}]: {error}") from None
    everything = train + test
    count = 1 + max(int(samples.y.max()) for samples in everything) if classes else 0
    # As bytes, because numpy has no bfloat16.
    tensors = (tensor.cpu().contiguous() for s in everything for tensor in (s.x, s.y))
    digest = checksum(t.flatten().view(torch.uint8).view(*t.shape, -1).numpy() for t in tensors)
    training, new = hold_out(len(train), new_clients, None)
    names = {"class_names": range(count), "clients": training, "new_clients": new}
    encoding = Encoding.of(train[0].x, train[0].y, **{k: [*map(str, v)] for k, v in names.items()})
    cut = len(training)
    federation = Federation(train[:cut], test[:cut], count, digest, encoding=encoding)
    return replace(federation, new_train=train[cut:], new_test=test[cut:])


def split_validation(federation: Federation, fraction: float, key: Key) -> Federation:
    """Move a random ``fraction`` of each client's training samples to its validation set."""
    train, validation = [], []
    for client, samples in enumerate(federation.train):
        if len(samples) < 2:
            raise InputError(
                f"clients[{client}]: has one training sample, so none can be held out for "
                "validation; give it more"
            )
        count = min(max(round(fraction * len(samples)), 1), len(samples) - 1)
        is_held = key.child("validation", client).numpy().permutation(len(samples)) < count
        train.append(samples.take(np.flatnonzero(~is_held)))
        validation.append(samples.take(np.flatnonzero(is_held)))
    return replace(federation, train=train, validation=validation)


def keep_at_most(federation: Federation, most: int, key: Key) -> Federation:
    """Keep at most ``most`` random training samples of each client, new clients included."""
    from otaflsim.data.dealing import kept_rows

    everyone, cut = [*federation.train, *federation.new_train], len(federation.train)
    kept = [own.take(kept_rows(len(own), most, key, i)) for i, own in enumerate(everyone)]
    return replace(federation, train=kept[:cut], new_train=kept[cut:])


def _samples(inputs: Any, labels: Any, part: str, classes: bool) -> Samples:
    from otaflsim.data.labels import FOR_VALUES

    x, y = _tensor(inputs, f"x_{part}"), _tensor(labels, f"y_{part}")
    if not y.ndim or x.shape[:1] != y.shape[:1] or (classes and y.ndim > 1):
        wanted = f"labels [m] or, {FOR_VALUES}" if classes else "targets [m, ...]"
        raise InputError(
            f"x_{part} has shape {list(x.shape)} and y_{part} {list(y.shape)}; "
            f"give inputs [m, ...] and {wanted}"
        )
    if x.numel() == 0:
        raise InputError(f"x_{part} is empty; give every client at least one {part} sample")
    if not x.isfinite().all():
        raise InputError(f"x_{part} holds NaN or infinity; remove or fill it")
    if not classes:
        if not y.isfinite().all():
            raise InputError(f"y_{part} holds NaN or infinity; remove or fill it")
        y = y.long() if y.dtype == torch.bool else y
        return Samples(x, y[:, None] if y.ndim == 1 else y)
    if y.is_complex() or (y.long() != y.double()).any() or y.long().min() < 0:
        raise InputError(
            f"y_{part} holds a negative or fractional label; number classes from 0 or, {FOR_VALUES}"
        )
    if y.long().max() >= MAX_CLASSES:
        raise InputError(f"y_{part} is over the limit of {MAX_CLASSES:,} classes; number from 0")
    return Samples(x, y.long())


def _tensor(value: Any, name: str) -> torch.Tensor:
    try:
        return torch.as_tensor(value).detach().resolve_conj().resolve_neg()
    except (TypeError, ValueError, RuntimeError) as error:
        problem = str(error).splitlines()[0]
        raise InputError(f"{name} is not a tensor ({problem}); convert it to one") from None


def _check_alike(values: torch.Tensor, first: torch.Tensor, name: str) -> None:
    if values.shape[1:] != first.shape[1:] or kind_of(values) != kind_of(first):
        raise InputError(
            f"{name} has {values.dtype} samples of shape {list(values.shape[1:])} but the first "
            f"client {first.dtype} of shape {list(first.shape[1:])}; make them alike"
        )
