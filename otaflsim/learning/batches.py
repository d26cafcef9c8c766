"""Draws the samples that the clients put in a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.data.samples import Samples


def draw_rows(
    key: Key,
    round: int,
    number: int,
    clients: Sequence[int],
    held: Sequence[int],
    size: int | Literal["full"],
) -> list[np.ndarray]:
    """Draw each client's batch ``number`` of a round, out of the ``held`` samples that it has.

    There is no replacement, and a client that has no more than ``size`` gives them all. One call
    of the generator serves all clients, and a client's rows do not depend on the others.
    """
    if size == "full" or size >= max(held):
        return [np.arange(count) for count in held]
    [signed] = Draws(key.child("batch", number), range(round, round + 1), clients).symmetric(size)
    steps = np.arange(size)
    left = np.array(held)[:, None] - steps
    picks = steps + np.minimum(((signed.numpy() + 1) / 2 * left).astype(np.int64), left - 1)
    pairs = zip(held, picks.tolist(), strict=True)
    return [_shuffled(own) if count > size else steps[:count] for count, own in pairs]


def batch_length(held: int, size: int | Literal["full"]) -> int:
    """Return how many rows `draw_rows` gives a client that has ``held`` samples."""
    return held if size == "full" else min(held, size)


def first_rows(key: Key, client: int, held: Samples, count: int) -> np.ndarray:
    """Return the first ``count`` rows of a client's fixed order. A larger count only adds rows."""
    if held.ordered:
        return np.arange(min(count, len(held)))
    return key.child("adaptation", client).numpy().permutation(len(held))[:count]


def _shuffled(picks: list[int]) -> np.ndarray:
    """Take the first steps of a Fisher–Yates shuffle, in which step i swaps i and ``picks[i]``."""
    moved: dict[int, int] = {}
    rows = []
    for step, pick in enumerate(picks):
        rows.append(moved.get(pick, pick))
        moved[pick] = moved.get(step, step)
    return np.array(rows)
