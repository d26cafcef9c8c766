"""Few-shot episodes: a support set and a query set over the same classes."""

from __future__ import annotations

from dataclasses import dataclass

from otaflsim.core.lazy import np
from otaflsim.core.transfer import to_device_of
from otaflsim.data.samples import Samples


@dataclass(frozen=True)
class Episode:
    """A few-shot episode: ``support_size`` support samples, followed by the query samples.

    The labels are renumbered from 0 to ``ways - 1``.
    """

    samples: Samples
    support_size: int
    ways: int

    @property
    def support(self) -> Samples:
        return Samples(self.samples.x[: self.support_size], self.samples.y[: self.support_size])

    @property
    def query(self) -> Samples:
        return Samples(self.samples.x[self.support_size :], self.samples.y[self.support_size :])


def draw_episode(
    data: Samples, rng: np.random.Generator, *, shots: int, queries: int, ways: int | None = None
) -> Episode:
    """Draw an episode without replacement from ``ways`` random classes of ``data`` (None: all).

    Each class gives ``shots`` support samples and ``queries`` queries. If the chosen classes
    together have no more than that needs, all their samples are used, the surplus as queries.
    A class with no more than ``shots`` samples keeps one as a query, unless it has only one.
    """
    labels, classes = data.labels, data.classes
    if ways is not None and ways < len(classes):
        classes = np.sort(rng.choice(classes, ways, replace=False))
    members = [rng.permutation(np.flatnonzero(labels == label)) for label in classes]
    if sum(map(len, members)) > len(classes) * (shots + queries):
        members = [rows[: shots + queries] for rows in members]
    cuts = [max(1, min(shots, len(rows) - 1)) for rows in members]
    support = [rows[:cut] for rows, cut in zip(members, cuts, strict=True)]
    query = [rows[cut:] for rows, cut in zip(members, cuts, strict=True)]
    rows = np.concatenate(support + query)
    chosen = data.take(rows)
    relabelled = to_device_of(chosen.y, np.searchsorted(classes, labels[rows]))
    return Episode(Samples(chosen.x, relabelled), sum(cuts), len(classes))
