"""Identifies the runs of formats 1 and 2 whose results were wrong, so that none is extended."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch.nn.utils.parametrize import is_parametrized

from otaflsim.core.errors import InputError
from otaflsim.core.formats import FORMAT
from otaflsim.core.settings import Table
from otaflsim.core.transfer import in_precision
from otaflsim.data import Federation
from otaflsim.experiments.config import Config
from otaflsim.experiments.store.migrate.clashes import clashing_keys
from otaflsim.experiments.store.migrate.link_errata import WRONG_LINKS, lost_size_weights
from otaflsim.experiments.store.migrate.old import Old
from otaflsim.learning.engine import Engine
from otaflsim.learning.engine.looped import training_state
from otaflsim.learning.engine.modules import is_complex, placed
from otaflsim.links import AirLink


class Prepared(Protocol):
    """An experiment of the current release, with its data loaded and its model built."""

    @property
    def config(self) -> Config: ...
    @property
    def federation(self) -> Federation: ...
    @property
    def module(self) -> torch.nn.Module: ...


_TOP_LAYERS = ("head_layers", "global_layers", "private_head")


def _engine(experiment: Prepared) -> Engine:
    dtype = getattr(torch, experiment.config.dtype)
    x = in_precision(experiment.federation.train[0].x[:2].cpu(), dtype)
    return Engine(placed(experiment.module, "cpu", dtype), compiled=False, sample=x)


def _top_layers(config: Config) -> int:
    """Return how many layers of a user's model the algorithm treats apart from the rest."""
    count = max(int(getattr(config.algorithm, key, None) or 0) for key in _TOP_LAYERS)
    return count if config.has_own_model else 0


def _has_head_out_of_order(experiment: Prepared) -> bool:
    if not (count := _top_layers(experiment.config)):
        return False
    engine = _engine(experiment)
    return set(engine.layers[-count:]) != set(engine.declared_layers[-count:])


def _has_parametrised_head(experiment: Prepared) -> bool:
    count, module = _top_layers(experiment.config), experiment.module
    head = _engine(experiment).layers[-count:] if count else []
    return any(is_parametrized(module.get_submodule(name)) for name in head)


def _has_unnamed_state(experiment: Prepared) -> bool:
    if not experiment.config.has_own_model:
        return False
    return bool(_engine(experiment).buffer_layout.keys() - training_state(experiment.module).keys())


def _keeps_spectral_norm_private(experiment: Prepared) -> bool:
    leaves = {name.rpartition(".")[2] for name in training_state(experiment.module)}
    return experiment.config.algorithm.name == "fedbn" and bool(leaves & {"_u", "weight_u"})


def _differ_in_size(experiment: Prepared) -> bool:
    return len(set(map(len, experiment.federation.train))) > 1


def _plug_in_raised_the_step(old: Old, experiment: Prepared) -> bool:
    link, has_plug_in = (
        experiment.config.link,
        any(map(old.is_plug_in, ("link", "link.scheduling"))),
    )
    if not (has_plug_in and isinstance(link, AirLink)):
        return False
    population = len(experiment.federation.train)
    senders = experiment.config.clients_per_round or experiment.config.algorithm.participants
    is_deferred = old.get("link.error_feedback") and link.transceiver.defers_silent_bins
    choice = senders or population, population
    by_channel = link.chosen_scheduler.sounds_everyone(*choice)
    return link.changes_gain(*choice, by_channel) and not is_deferred


def _clipped_its_padding(old: Old, experiment: Prepared) -> bool:
    """Return whether the padding lowered the clipping level by a decibel or more."""
    link = experiment.config.link
    if not (isinstance(link, AirLink) and old.has("link.impairments.clip_db")):
        return False
    size = link.compressed_size(_engine(experiment).size)
    uses, frame = link.transceiver.uses(size), link.bank.frame()
    return uses < 0.8 * frame.blocks(uses) * frame.symbols


WRONG_SETTINGS: dict[str, Callable[[Old], object]] = dict(WRONG_LINKS)
"""Maps each reason to the condition on a run's settings under which it holds."""

WRONG_MODELS: dict[str, Callable[[Old, Prepared], object]] = {
    "only the real parts of its complex weights were trained": lambda old, experiment: (
        old.format == 1 and is_complex(experiment.module)
    ),
    "its head was the last layer to be declared, and not the last to run": lambda old, experiment: (
        old.format == 1 and _has_head_out_of_order(experiment)
    ),
    "a parametrised layer of its head was split in two": lambda _, experiment: (
        _has_parametrised_head(experiment)
    ),
    "the state that its model keeps between passes was lost": lambda _, experiment: (
        _has_unnamed_state(experiment)
    ),
    "FedBN kept its spectrally normalised layers private": lambda _, experiment: (
        _keeps_spectral_norm_private(experiment)
    ),
    "its link lost the weights of the clients' sizes": lambda old, experiment: (
        lost_size_weights(old) and _differ_in_size(experiment)
    ),
    "its scheduler raised the step size": _plug_in_raised_the_step,
    "its clipping level counted the padding": _clipped_its_padding,
}
"""Maps further reasons to conditions that need the model or the data."""


def why_wrong(manifest: Table, experiment: Prepared | None = None) -> str:
    """Return the reasons why a run's results were wrong, or an empty string if they were sound.

    ``manifest`` is in the current format. ``experiment`` is the run's own, if it is available.
    """
    if manifest.get("format", FORMAT) == FORMAT or manifest["kind"] != "run":
        return ""
    old = Old(manifest["identity"], manifest["format"], manifest["versions"])
    reasons = [reason for reason, holds in WRONG_SETTINGS.items() if holds(old)]
    if experiment is not None:
        reasons += [reason for reason, holds in WRONG_MODELS.items() if holds(old, experiment)]
    return ", and ".join(reasons)


def refuse_wrong(
    folder: Path,
    manifest: Table,
    experiment: Prepared | None = None,
    remedy: str = "train it again in another output folder",
) -> None:
    is_old_run = manifest.get("format", FORMAT) != FORMAT and manifest["kind"] == "run"
    if is_old_run and (keys := clashing_keys(Old(manifest["identity"], manifest["format"]))):
        raise InputError(
            f"{folder} is not continued, as its plug-ins have fields whose names are now keys of "
            f"otaflsim: {', '.join(keys)}; rename the fields, and {remedy}"
        )
    if reasons := why_wrong(manifest, experiment):
        raise InputError(
            f"{folder} is not continued, as its results were wrong: {reasons}; {remedy}"
        )
