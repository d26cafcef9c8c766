"""Assigns the rows of a data set to the clients."""

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.data import partitions
from otaflsim.data.config import DataConfig
from otaflsim.data.limits import MAX_CLASS_CLIENT_PAIRS
from otaflsim.data.source import Part, Source

_NOBODY = -1


def deal(
    source: Source, rows: dict[Part, np.ndarray], config: DataConfig, key: Key
) -> dict[Part, list[np.ndarray]]:
    """Return each client's shuffled rows of each set. Every client gets at least one row."""
    shuffled = {part: key.child(part).numpy().permutation(rows[part]) for part in rows}
    if config.clients is None:
        clients = len(source.client_names)
        owners = _natural_owners(source, shuffled)
    else:
        clients = config.clients
        counts = _counts(source, rows, config, clients, key.child("counts"))
        owners = {part: _owners(source.y[shuffled[part]], counts[part]) for part in rows}
    return {part: _group(shuffled[part], owners[part], clients) for part in rows}


def hold_out(clients: int, new: int | None, key: Key | None) -> tuple[list[int], list[int]]:
    """Return the ids of the clients that train, and those of the ``new`` held-out clients.

    The new clients are drawn by ``key``. Without a key they are the last ones.
    """
    if new and new >= clients:
        raise InputError(
            f"data.new_clients: {new} leaves none of the {clients} clients to train; hold out fewer"
        )
    order = np.arange(clients) if key is None else key.numpy().permutation(clients)
    training, held = np.split(order, [clients - (new or 0)])
    return sorted(training.tolist()), sorted(held.tolist())


def kept_rows(held: int, most: int | None, key: Key, client: int) -> np.ndarray:
    """Return the rows that a client keeps when it may keep ``most`` of its ``held`` samples.

    The rows for a larger ``most`` include those for a smaller one.
    """
    if most is None or most >= held:
        return np.arange(held)
    return np.sort(key.child("kept", client).numpy().permutation(held)[:most])


def _natural_owners(source: Source, rows: dict[Part, np.ndarray]) -> dict[Part, np.ndarray]:
    if source.client is None:
        raise InputError(
            "data.partition: natural needs a client id for every sample, test samples included; "
            "store them as client (and client_test), or choose another partition"
        )
    # Only the stored sets can be labelled inconsistently. A randomly drawn set may take all samples
    # of a rare class, which is no error.
    stored = {part: own for part, own in source.rows.items() if part in rows}
    if source.values is None:
        _check_trained(_sizes(source, stored), source.class_names)
    owners = {part: source.client[rows[part]] for part in rows}
    for part in rows:
        sizes = np.bincount(owners[part], minlength=len(source.client_names))
        if not sizes.all():
            raise InputError(
                f"data.partition: client {source.client_names[sizes.argmin()]!r} is left with no "
                f"{part} sample; give it more samples, or remove it from the data"
            )
    return owners


def _counts(
    source: Source, rows: dict[Part, np.ndarray], config: DataConfig, clients: int, key: Key
) -> dict[Part, np.ndarray]:
    sizes = _sizes(source, rows)
    _check_supply(sizes, clients, source.class_names)
    _check_trained(sizes, source.class_names)
    rng = key.numpy()
    if config.classes_per_client:
        shares = partitions.class_shares(sizes["train"], rng, clients, config.classes_per_client)
        counts = {part: (shares * sizes[part][:, None]).astype(np.int64) for part in rows}
        lacking = ((shares > 0) & (counts["train"] == 0)).any(1)
        if lacking.any():
            raise InputError(
                f"data.clients: class {source.class_names[lacking.argmax()]!r} has too few "
                "training samples for all its clients; use fewer clients or classes_per_client"
            )
    else:
        counts = {"train": _train_counts(sizes["train"], config, clients, rng)}
        for part in rows.keys() - {"train"}:
            counts[part] = partitions.follow(counts["train"], sizes[part], key.child(part).numpy())
    for part in rows:
        if empty := np.count_nonzero(counts[part].sum(0) == 0):
            raise InputError(
                f"data.clients: {empty} of {clients} clients get no {part} sample of their own "
                f"classes; use fewer clients or more {part} samples"
            )
    return counts


def _sizes(source: Source, rows: dict[Part, np.ndarray]) -> dict[Part, np.ndarray]:
    classes = len(source.class_names)
    return {part: np.bincount(source.y[rows[part]], minlength=classes) for part in rows}


def _train_counts(
    sizes: np.ndarray, config: DataConfig, clients: int, rng: np.random.Generator
) -> np.ndarray:
    if config.concentration:
        return partitions.dirichlet(sizes, rng, clients, config.concentration, config.min_samples)
    if config.shards_per_client:
        return partitions.shards(sizes, rng, clients, config.shards_per_client)
    return partitions.iid(sizes, rng, clients)


def _check_supply(sizes: dict[Part, np.ndarray], clients: int, class_names: list[str]) -> None:
    scarcest = min(sizes, key=lambda part: sizes[part].sum())
    if (samples := sizes[scarcest].sum()) < clients:
        raise InputError(
            f"data.clients: {samples} {scarcest} samples cannot give one to each of {clients} "
            f"clients; use fewer clients or more {scarcest} samples"
        )
    if clients * len(class_names) > MAX_CLASS_CLIENT_PAIRS:
        raise InputError(
            f"data.clients: {clients:,} clients times {len(class_names):,} classes is over the "
            f"limit of {MAX_CLASS_CLIENT_PAIRS:,}; use fewer clients"
        )


def _check_trained(sizes: dict[Part, np.ndarray], class_names: list[str]) -> None:
    for part, size in sizes.items():
        untrained = (size > 0) & (sizes["train"] == 0)
        if untrained.any():
            raise InputError(
                f"data: class {class_names[untrained.argmax()]!r} has {part} samples but no "
                "training sample; label the sets alike, or give it more samples"
            )


def _owners(y: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each sample's client, such that the clients hold ``counts`` [classes, clients]."""
    leftovers = np.bincount(y, minlength=len(counts)) - counts.sum(1)
    takers = np.tile(np.r_[: counts.shape[1], _NOBODY], len(counts))
    owners = np.empty_like(y)
    owners[np.argsort(y, kind="stable")] = np.repeat(takers, np.c_[counts, leftovers].ravel())
    return owners


def _group(rows: np.ndarray, owners: np.ndarray, clients: int) -> list[np.ndarray]:
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(clients))
    return np.split(rows[order], starts)[1:]
