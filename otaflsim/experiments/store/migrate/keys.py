"""Lists the value that each key had in effect where a config of format 1 or 2 leaves it out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otaflsim.core.formats import FORMAT, VARIES
from otaflsim.core.settings import Table
from otaflsim.experiments.store.migrate.old import Old

DEFAULTS_OF = "defaults_of_format"
"""The key of a sweep's config that gives its points the defaults of an earlier format."""


@dataclass(frozen=True)
class Was:
    """The ``value`` that ``key`` had in an old run that did not set it.

    The value may be a function of the run's `Old` settings. The key is written into those settings
    if ``where`` holds. That is wherever the current code takes the key, and either would act
    differently without it or spells it out. Giving the key this value elsewhere changes no
    experiment.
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


def _nowhere(_: Old) -> bool:
    return False


def _spec_version(old: Old) -> str:
    sionna = str(old.versions.get("sionna-no-rt", "2.1"))
    return "16.1" if sionna.startswith(("0.", "1.", "2.0")) else "19.2"


def _reads_data(old: Old) -> bool:
    return old.trains and "clients" not in old.get("from_python", ())


def _reads_own_data(old: Old) -> bool:
    has_source = any(map(old.has, ("data.path", "data.loader", "data checksum")))
    return _reads_data(old) and has_source and not old.has("data.name")


def _may_be_uneven(old: Old) -> bool:
    effects = ("timing", "cfo", "clip_db")
    is_impaired = any(old.get(f"link.impairments.{key}") for key in effects)
    has_hardware = old.has("link.transmitter") or old.has("link.receiver")
    return old.is_over_the_air and (is_impaired or has_hardware or not old.is_flat)


def _inverts(old: Old) -> bool:
    return old.scheme in ("inversion", "obda") and not old.has("link.power")


def _interleaves(experiment: Any) -> bool:
    return bool(getattr(experiment.config.link, "interleaves", False))


def _learns_timing(old: Old) -> bool:
    has_both = old.has("link.pilots") and old.get("link.impairments.timing")
    return bool(old.is_over_the_air and has_both and old.part("link.waveform") != "nr")


def _may_drift(old: Old) -> bool:
    has_hardware = old.has("link.transmitter") or old.has("link.receiver")
    drifts = has_hardware or old.get("link.impairments.cfo") or old.get("link.channel.speed_mps")
    return bool(old.is_over_the_air and old.has("link.pilots") and drifts)


def default_block(old: Old, span: int | None = None) -> int | str:
    """Return the old default block length, for taps that span ``span`` samples.

    That default never shrank to fit a short upload.
    """
    if VARIES in map(old.get, _DECIDE_THE_BLOCK):
        return VARIES
    span = old.get("link.channel.taps", 1) - 1 if span is None else span
    prefix, block = span + 2 * math.ceil(old.get("link.impairments.timing", 0)), 1024
    while block < 4 * old.get("link.waveform.prefix", prefix):
        block *= 2
    return block


def _had_an_idle_scheduler(old: Old) -> bool:
    takes_all = old.algorithm in ("", *_META, "fedsgd") and old.population
    return bool(takes_all) and old.part("link.scheduling") in _FILL_THEIR_COUNT


def _had_one_quantiser(old: Old) -> bool:
    return old.is_digital and old.part("link.quantiser") in ("", "uniform")


def _may_shrink_its_block(old: Old) -> bool:
    return old.is_over_the_air and old.part("link.waveform") != "nr"


def _fills_a_block(experiment: Any) -> bool:
    link = experiment.config.link
    size = sum(p.numel() for p in experiment.module.parameters() if p.requires_grad)
    is_default = hasattr(link, "interleaves") and link.waveform.block is None
    return is_default and link.coder.uses(link.compressed_size(size)) > 512


_DECIDE_THE_BLOCK = ("link.channel.taps", "link.impairments.timing", "link.waveform.prefix")
_ONCE = 10**9  # blocks between soundings
_NO_LOSS = {"exponent": 0.0, "loss_1m_db": 0.0, "shadowing_db": 0.0}
_NO_LOSS |= {"radius_m": 100.0, "min_distance_m": 10.0}
_FILL_THEIR_COUNT = ("round-robin", "best-channel", "proportional-fair", "best-norm")
_CELLULAR = ("umi", "uma")
_META = ("fomaml", "maml")

KEYS = (
    Was("objective.name", "classification", lambda old: old.trains),
    Was("clients_per_round", lambda old: old.population, _had_an_idle_scheduler),
    Was("data.allow_copies", True, _reads_data, lambda new: new.has_same_data(allow_copies=True)),
    Was("data.allow_odd_labels", True, _reads_own_data, lambda _: True),
    Was("data.allow_sorted_inputs", True, _reads_own_data, lambda _: True),
    Was("algorithm.adapt_steps", 1, lambda old: old.algorithm in (*_META, "fedsgd", "per-fedavg")),
    Was("algorithm.inner_steps", 1, lambda old: old.algorithm in _META),
    Was("algorithm.local_steps", 1, lambda old: old.algorithm in _META),
    Was("link.sigma_g", 0.001, _has_default_noise),
    Was(
        "link.error_feedback", False, lambda old: old.part("link.compressor") not in ("", "rand-k")
    ),
    Was(
        "link.compressor.recovery",
        "sparse",
        lambda old: old.part("link.compressor") == "projection",
    ),
    Was("link.interleave", False, _may_be_uneven, lambda new: not _interleaves(new)),
    Was("link.waveform.guard", 0.0, _learns_timing),
    Was("link.waveform.block", default_block, _may_shrink_its_block, _fills_a_block),
    Was("link.pilots.every", _ONCE, _may_drift),
    *(Was(f"link.cell.{k}", v, lambda old: old.lacks_path_loss) for k, v in _NO_LOSS.items()),
    Was("link.budget", "average", _inverts, lambda new: not new.config.link.power),
    Was("link.waveform.name", "ofdm", lambda old: old.is_digital),
    Was("link.waveform.oversampling", 4, lambda old: old.is_digital),
    Was("link.threshold", 0.0, lambda old: old.is_digital and not old.has("link.rate")),
    Was(
        "link.channel.spec_version",
        _spec_version,
        lambda old: old.part("link.channel") in _CELLULAR,
    ),
    # Today's code asks for these only where a file may have been misread, so the user must tell.
    Was("data.test_fraction", 0.2, _nowhere),
    Was("link.channel.domain", "time", _nowhere),
    Was("link.channel.unit", "amplitude", _nowhere),
    Was("link.channel.ignore_delays", True, _nowhere),
    Was("link.scaling", "largest", lambda old: old.is_over_the_air),
    Was("link.client_antennas", 1, lambda old: old.is_over_the_air or old.is_digital),
    Was("link.packing", "complex", lambda old: old.is_over_the_air),
    Was("link.antennas", 1, lambda old: old.is_digital),
    Was("link.coding", "capacity", lambda old: old.is_digital),
    Was("link.max_tries", 4, lambda old: old.is_digital),
    Was("link.quantiser.name", "uniform", _had_one_quantiser),
    Was(
        "link.quantiser.remembered",
        lambda old: not old.get("link.error_feedback"),
        _had_one_quantiser,
    ),
)
"""A row for each key whose default has changed, and for each that old configs did not spell out."""


def spelt_out(flat: Table, format: int, versions: Table | None = None) -> Table:
    """Return the settings of one run of ``format``, with each of the `KEYS` that applies added."""
    if format == FORMAT:
        return flat
    old = Old(flat, format, versions or {})
    rows = (row for row in KEYS if flat.get(row.key) is None and row.where(old))
    return flat | {row.key: row.value_in(old) for row in rows}


def config(flat: Table, manifest: Table) -> Table:
    """Migrate the flat ``config.toml`` of the folder that has this manifest.

    A sweep's config is not resolved, so its points get their keys one by one.
    """
    format = manifest.get("format", FORMAT)
    if manifest.get("kind") == "sweep" and format != FORMAT:
        return {DEFAULTS_OF: format} | flat
    return spelt_out(flat, format, manifest.get("versions"))
