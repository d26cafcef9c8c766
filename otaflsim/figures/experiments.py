"""Tells apart run folders that are different experiments, although their configs look alike."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from otaflsim.core.errors import warn

KEY = "experiment"
"""The key that separates such runs. Its value is the name of the first folder of each kind."""

_WEIGHTS, _MODEL = "model checksum", "model content"
# These keys partition the samples after their checksum is taken, so they cannot explain a change in
# it.
_DEALING = {
    f"data.{key}"
    for key in (
        *("clients", "concentration", "min_samples", "classes_per_client"),
        *("shards_per_client", "test_fraction", "validation_fraction", "novel_classes", "scaling"),
        "samples_per_client",
    )
}
_CODE = re.compile(" of (file|code) ")
_CHANNEL_GRID = {"link.bandwidth_hz", "link.antennas", "data.clients"}


@dataclass(frozen=True)
class Run:
    """A run folder's name, its config, and the identity in its manifest."""

    name: str
    config: dict[str, str]
    identity: dict[str, str]


def kinds(runs: Sequence[Run]) -> list[str]:
    """Return each run's value of `KEY`. It is empty for a run without hidden differences."""
    unlike: dict[str, set[str]] = {run.name: set() for run in runs}
    for one, other in _differences(runs):
        unlike[one].add(other)
        unlike[other].add(one)
    # Two runs that differ from the same set of others cannot differ from each other.
    first = {frozenset[str](): ""}
    return [first.setdefault(frozenset(unlike[run.name]), run.name) for run in runs]


def names_content(key: str, runs: Sequence[Run]) -> bool:
    """Return whether the key's values stand for data or code, so that no line may join them."""
    is_code = any(_CODE.search(run.identity.get(key, "")) for run in runs)
    return is_code or key in (KEY, "data.name", "data.path", "data.loader", "model.name")


def warn_of_differences(runs: Sequence[Run], shown: set[str]) -> None:
    """Warn about the hidden differences between the runs that are ``shown``."""
    examples: dict[str, tuple[str, str]] = {}
    for pair, entries in _differences(runs).items():
        if shown.issuperset(pair):
            examples = dict.fromkeys(entries, pair) | examples
    if examples:
        found = ", ".join(f"{entry} ({' and '.join(pair)})" for entry, pair in examples.items())
        warn(
            f"these runs are different experiments, and are shown apart: they differ in {found}, "
            "which their configs do not show"
        )


def _differences(runs: Sequence[Run]) -> dict[tuple[str, str], list[str]]:
    """Return, for each pair of runs, the differences in identity that no config key explains."""
    unseeded, found = _unseeded_models(runs), {}
    for one, other in combinations(runs, 2):
        # An entry that only one has follows from a key, which their configs show.
        entries = [
            key for key, value in one.identity.items() if other.identity.get(key, value) != value
        ]
        models = {one.identity.get(_MODEL), other.identity.get(_MODEL)}
        # Where a model's code is not recorded, other weights may be those of another model.
        if None not in models and (len(models) > 1 or not models & unseeded):
            entries = [entry for entry in entries if entry != _WEIGHTS]
        changed = {key for key, _ in one.config.items() ^ other.config.items()}
        if hidden := [e for e in entries if not any(_shows(k, e, one, other) for k in changed)]:
            found[one.name, other.name] = hidden
    return found


def _unseeded_models(runs: Sequence[Run]) -> set[str]:
    """Return the models whose initial weights do not correspond one to one with the seeds."""
    starts = defaultdict(set)
    for run in runs:
        if _MODEL in run.identity and _WEIGHTS in run.identity:
            starts[run.identity[_MODEL]].add((run.config.get("seed"), run.identity[_WEIGHTS]))
    return {
        model
        for model, pairs in starts.items()
        if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True))
    }


def _shows(key: str, entry: str, one: Run, other: Run) -> bool:
    """Return whether a change in the config's ``key`` explains one in the identity's ``entry``."""
    if entry == "data checksum":
        if key == "data.partition":  # the natural one also reads who owns each sample
            return "natural" in (one.config.get(key), other.config.get(key))
        return key == "from_python" or (key.startswith("data.") and key not in _DEALING)
    if entry == "channel checksum":
        return key.startswith("link.channel.") or key in _CHANNEL_GRID
    return key == entry.removesuffix(" content")
