"""The batches of rounds and the table of results behind `Link.simulate`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from otaflsim.core.lazy import np, torch
from otaflsim.links.reception import METRICS, Reception
from otaflsim.links.uplink import Measured

_BATCH_VALUES, _MOST_ROUNDS = 2**20, 4096


@dataclass(frozen=True)
class Simulated:
    """The results of some consecutive rounds that have the same senders."""

    rounds: range
    columns: dict[str, Any]
    """The values of each metric and extra: one for each round, or one for all the rounds."""
    chosen: torch.Tensor
    """A mask [N] of the rows that the scheduler chose."""
    estimates: Any
    """The server's estimates [rounds, d], if the updates are rows of a tensor."""

    @classmethod
    def of_batch(cls, rounds: range, measured: Measured, chosen: torch.Tensor) -> Simulated:
        estimates = measured.estimate.expand(len(rounds), -1)
        return cls(rounds, measured.metrics | measured.received.extras, chosen, estimates)

    @classmethod
    def of_round(cls, round: int, reception: Reception) -> Simulated:
        metrics = {name: getattr(reception, name) for name in METRICS}
        chosen = torch.as_tensor(reception.per_client["chosen"])
        estimates = reception.estimate[None] if torch.is_tensor(reception.estimate) else None
        return cls(range(round, round + 1), metrics | reception.extras, chosen, estimates)


def batches(rounds: int, values: int) -> Iterator[range]:
    """Split the rounds into batches of a few megabytes, given the number of ``values`` per round.

    The first batch has one round, so that a caller can check a plug-in early.
    """
    size = min(max(_BATCH_VALUES // values, 1), _MOST_ROUNDS)
    yield range(1)
    yield from (range(first, min(first + size, rounds)) for first in range(1, rounds, size))


def columns_of(results: Iterable[Simulated], rounds: int) -> dict[str, np.ndarray]:
    """Gather ``chosen`` and every column over all rounds. A round without a value gets NaN."""
    columns = {name: np.full(rounds, np.nan) for name in (*METRICS, "chosen")}
    for result in results:
        for name, values in (result.columns | {"chosen": result.chosen.sum()}).items():
            if name not in columns:
                columns[name] = np.full(rounds, np.nan)
            plain = values.numpy(force=True) if torch.is_tensor(values) else values
            columns[name][result.rounds.start : result.rounds.stop] = plain
    return columns
