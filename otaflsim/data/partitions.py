"""Decides how many samples of each class each client gets.

The functions here work on counts [classes, clients]. ``sizes`` [classes] is the number of samples
in each class. No function uses rejection sampling, so each ends in bounded time.
"""

import numpy as np

from otaflsim.core.errors import InputError

_MIN_SAMPLES = 10


def dirichlet(
    sizes: np.ndarray,
    rng: np.random.Generator,
    clients: int,
    concentration: float,
    min_samples: int | None = None,
) -> np.ndarray:
    """Divide each class by a symmetric Dirichlet draw, then top up clients with too few samples."""
    even_share = sizes.sum() // clients
    minimum = min_samples or max(1, min(_MIN_SAMPLES, even_share // 2))
    if minimum > even_share:
        raise InputError(
            f"data.min_samples: {sizes.sum()} training samples cannot give {minimum} to each of "
            f"{clients} clients; use at most {even_share}"
        )
    # Gamma(a) is Gamma(a + 1)·U^(1/a). Its logarithm does not underflow when a is small.
    shape = (len(sizes), clients)
    log_shares = np.log(rng.standard_gamma(concentration + 1, shape))
    log_shares -= rng.standard_exponential(shape) / concentration
    log_shares -= np.logaddexp.reduce(log_shares, axis=1, keepdims=True)
    counts = _apportion(sizes, np.exp(log_shares), rng)
    _top_up(counts, minimum, log_shares)
    return counts


def iid(sizes: np.ndarray, rng: np.random.Generator, clients: int) -> np.ndarray:
    """Shuffle all samples and divide them evenly among the clients."""
    return _count(sizes, rng.permutation(sizes.sum()) % clients, clients)


def shards(
    sizes: np.ndarray, rng: np.random.Generator, clients: int, shards_per_client: int
) -> np.ndarray:
    """Sort by label, cut into even shards, and give each client some at random."""
    samples, pieces = sizes.sum(), clients * shards_per_client
    if pieces > samples:
        raise InputError(
            f"data.shards_per_client: {samples} training samples cannot make {pieces} shards; "
            "use fewer shards or clients"
        )
    shard = np.arange(samples) * pieces // samples
    return _count(sizes, rng.permutation(pieces)[shard] % clients, clients)


def class_shares(
    sizes: np.ndarray, rng: np.random.Generator, clients: int, classes_per_client: int
) -> np.ndarray:
    """Return each client's share [classes, clients] of each class.

    It is 0 for a class that the client does not hold.

    The clients in turn take the classes with the fewest holders, and ties are broken at random. The
    shares are drawn from U(0.4, 0.6) and normalised within each class.
    """
    present = np.flatnonzero(sizes)
    if not len(present) / clients <= classes_per_client <= len(present):
        raise InputError(
            f"data.classes_per_client: to share {len(present)} classes among {clients} clients, "
            f"use from {-(-len(present) // clients)} to {len(present)}"
        )
    shares = np.zeros((len(sizes), clients))
    taken = np.zeros(len(present))
    for client in range(clients):
        chosen = np.argsort(taken + rng.random(len(present)))[:classes_per_client]
        taken[chosen] += 1
        shares[present[chosen], client] = rng.uniform(0.4, 0.6, classes_per_client)
    shares[present] /= shares[present].sum(1, keepdims=True)
    return shares


def follow(train: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Divide held-out samples in proportion to the ``train`` counts.

    Each client is first given one.
    """
    due = sizes[:, None] * train / np.maximum(train.sum(1, keepdims=True), 1)
    first = np.zeros_like(train)
    left = sizes.copy()
    for client in np.argsort((train > 0).sum(0), kind="stable"):
        claim = due[:, client] * (left > 0)
        if claim.any():
            first[claim.argmax(), client] = 1
            left[claim.argmax()] -= 1
    return first + _apportion(left, np.maximum(due - first, 0), rng)


def _apportion(sizes: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Round shares by ``weights`` to whole numbers that sum to ``sizes``.

    Each number is unbiased, and within 1 of its exact share.
    """
    edges = np.cumsum(weights, axis=1)
    edges = np.divide(edges, edges[:, -1:], out=np.zeros_like(edges), where=edges[:, -1:] > 0)
    edges = np.floor(edges * sizes[:, None] + rng.random((len(sizes), 1)))
    return np.diff(np.minimum(edges, sizes[:, None]).astype(np.int64), axis=1, prepend=0)


def _top_up(counts: np.ndarray, minimum: int, preference: np.ndarray) -> None:
    """Give each client below ``minimum`` samples of its likeliest classes.

    They are taken from the clients that hold the most of those classes.
    """
    totals = counts.sum(0)
    donors: dict[int, list[int]] = {}
    for client in np.flatnonzero(totals < minimum).tolist():
        for label in np.argsort(-preference[:, client]):
            if label not in donors:
                holders = np.flatnonzero(counts[label])
                donors[label] = holders[np.argsort(counts[label, holders], kind="stable")].tolist()
            while donors[label] and totals[client] < minimum:
                donor = donors[label][-1]
                spare = max(0, min(counts[label, donor], totals[donor] - minimum))
                moved = min(spare, minimum - totals[client])
                counts[label, [client, donor]] += moved, -moved
                totals[[client, donor]] += moved, -moved
                if moved == spare:
                    donors[label].pop()
            if totals[client] == minimum:
                break


def _count(sizes: np.ndarray, owners: np.ndarray, clients: int) -> np.ndarray:
    """Return the counts [classes, clients], given the owner of each sample in label order."""
    counts = np.zeros((len(sizes), clients), np.int64)
    np.add.at(counts, (np.repeat(np.arange(len(sizes)), sizes), owners), 1)
    return counts
