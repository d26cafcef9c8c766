"""The value that each key had in effect where a config of format 1 or 2 leaves it out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otaflsim.core.formats import FORMAT
from otaflsim.core.settings import Table
from otaflsim.experiments.store.migrate.old import Old

DEFAULTS_OF = "defaults_of_format"
"""The key of a sweep's config that gives its points the defaults of an earlier format."""


@dataclass(frozen=True)
class Was:
    """An old run without ``key`` had ``value``, which may be a function of its `Old` settings.

    The key is written into the run's settings ``where`` today's code takes it and would otherwise
    do something else, or spells it out. Giving it elsewhere at this value changes no experiment.
    """

    key: str
    value: object
    where: Callable[[Old], object] = lambda _: True
    unless: Callable[[Any], bool] | None = None
    """Whether today's `Experiment` computes the same as it would with the key at that value."""

    def value_in(self, old: Old) -> object:
        return self.value(old) if callable(self.value) else self.value


def _has_default_noise(old: Old) -> bool:
    return old.scheme == "analog" and not (old.has("link.snr_db") or old.has("link.power"))


_META = ("fomaml", "maml")

KEYS = (
    Was("objective.name", "classification", lambda old: old.trains),
    Was("algorithm.adapt_steps", 1, lambda old: old.algorithm in (*_META, "fedsgd", "per-fedavg")),
    Was("algorithm.inner_steps", 1, lambda old: old.algorithm in _META),
    Was("algorithm.local_steps", 1, lambda old: old.algorithm in _META),
    Was("link.sigma_g", 0.001, _has_default_noise),
    Was("link.error_feedback", False),
    Was("link.interleave", False, lambda old: old.is_over_the_air),
    Was("link.waveform.guard", 0.0, lambda old: old.is_over_the_air),
    Was("link.scaling", "largest", lambda old: old.is_over_the_air),
    Was("link.packing", "complex", lambda old: old.is_over_the_air),
    Was("link.antennas", 1, lambda old: old.is_digital),
    Was("link.coding", "capacity", lambda old: old.is_digital),
    Was("link.max_tries", 4, lambda old: old.is_digital),
)
"""A row for each key whose default has changed, and for each that old configs did not spell out."""


def spelt_out(flat: Table, format: int, versions: Table | None = None) -> Table:
    """The settings of one run of this format, with each of the `KEYS` that applies to it."""
    if format == FORMAT:
        return flat
    old = Old(flat, format, versions or {})
    rows = (row for row in KEYS if flat.get(row.key) is None and row.where(old))
    return flat | {row.key: row.value_in(old) for row in rows}


def config(flat: Table, manifest: Table) -> Table:
    """The flat ``config.toml`` of the folder that has this manifest.

    A sweep's config is not resolved, so its points get their keys one by one.
    """
    format = manifest.get("format", FORMAT)
    if manifest.get("kind") == "sweep" and format != FORMAT:
        return {DEFAULTS_OF: format} | flat
    return spelt_out(flat, format, manifest.get("versions"))
