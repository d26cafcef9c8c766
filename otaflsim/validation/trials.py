"""Independent trials of a link, computed in batches of rounds wherever those are independent."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from otaflsim.links import AirLink, Link
from otaflsim.links.simulation import Simulated
from otaflsim.validation.bench import Bench, changed, recording_plans

# A trial of a link with a state runs for this many rounds, and ignores this many at the start.
_RUN, _SETTLING = 32, 16
_FEWEST_RUNS = 8


@dataclass(frozen=True)
class Batch:
    """Consecutive rounds of one seed.

    The last two arrays are empty unless the link is over the air.
    """

    link: Link
    seed: int
    result: Simulated
    known: np.ndarray
    """The channels [batch, N, antennas, K or 1] as the scheme first knew them in each round."""
    precoder: np.ndarray
    """The precoder [batch, N, K or 1] that the scheme chose for them."""


Measure = Callable[[Batch], np.ndarray]
"""A function that measures something in each round of a batch, and returns [batch, ...]."""


def trials(
    bench: Bench, link: Link, updates: np.ndarray, measure: Measure, count: int, doublings: int = 0
) -> Iterator[np.ndarray]:
    """Yield the measurements [trials, ...] of ``count`` independent trials.

    Each further result, up to ``doublings`` of them, has twice as many trials. The trials are
    rounds of one seed, with ``correlation`` switched off. If a seed fixes a geometry, each trial
    has its own seed. If the link has a state, all rounds of a seed depend on each other. A trial is
    then the mean over the later rounds of a run, and there are fewer trials.
    """
    seeds, found = (bench.trial_seed("trials", n) for n in itertools.count()), list[np.ndarray]()
    runs = max(math.ceil(count / (_RUN - _SETTLING)), _FEWEST_RUNS) if link.has_state else count
    for _ in range(doublings + 1):
        more = range(len(found) or runs)
        if link.has_state:
            each = (measured(link, updates, measure, next(seeds), _RUN) for _ in more)
            found += [run[_SETTLING:].mean(axis=0) for run in each]
        elif link.channel.has_common_distribution:
            fresh = changed(link, channel=changed(link.channel, correlation=0.0))
            found += list(measured(fresh, updates, measure, next(seeds), len(more)))
        else:
            found += [measured(link, updates, measure, next(seeds), 1)[0] for _ in more]
        yield np.stack(found)


def measured(
    link: Link, updates: np.ndarray, measure: Measure, seed: int, rounds: int
) -> np.ndarray:
    """Send ``updates`` in the first ``rounds`` of ``seed``, and measure each."""
    (link, seen), found = recording_plans(link) if isinstance(link, AirLink) else (link, []), []
    for result in link.simulate_batches(torch.from_numpy(updates), rounds, seed):
        size, known, precoder = len(result.rounds), np.empty(0), np.empty(0)
        if seen:
            # A scheme is called for the whole batch or for each round, and again at each sounding.
            first = seen[: size // len(seen[0][0].response)]
            known = np.concatenate([csi.response for csi, _ in first])
            each = np.broadcast_arrays(*(plan.precoder.numpy(force=True) for _, plan in first))
            precoder = np.broadcast_to(np.concatenate(each), (size, *each[0].shape[1:]))
            seen.clear()
        found.append(measure(Batch(link, seed, result, known, precoder)))
    return np.concatenate(found)
