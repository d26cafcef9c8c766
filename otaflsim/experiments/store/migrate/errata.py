"""The runs of formats 1 and 2 whose results were wrong, and which are therefore not extended."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from otaflsim.core.errors import InputError
from otaflsim.core.formats import FORMAT
from otaflsim.core.settings import Table
from otaflsim.core.transfer import in_precision
from otaflsim.data import Federation
from otaflsim.experiments.config import Config
from otaflsim.experiments.store.migrate.clashes import clashing_keys
from otaflsim.experiments.store.migrate.old import Old
from otaflsim.learning.engine import Engine
from otaflsim.learning.engine.modules import is_complex, placed


class Prepared(Protocol):
    """An experiment of today, with its data loaded and its model built."""

    @property
    def config(self) -> Config: ...
    @property
    def federation(self) -> Federation: ...
    @property
    def module(self) -> torch.nn.Module: ...


_TOP_LAYERS = ("head_layers", "global_layers", "private_head")


def _has_head_out_of_order(experiment: Prepared) -> bool:
    config = experiment.config
    count = max(int(getattr(config.algorithm, key, None) or 0) for key in _TOP_LAYERS)
    if not (count and config.has_own_model):
        return False
    dtype = getattr(torch, config.dtype)
    x = in_precision(experiment.federation.train[0].x[:2].cpu(), dtype)
    engine = Engine(placed(experiment.module, "cpu", dtype), compiled=False, sample=x)
    return set(engine.layers[-count:]) != set(engine.declared_layers[-count:])


WRONG_SETTINGS: dict[str, Callable[[Old], object]] = {}
"""Each reason, with the condition on a run's settings under which it holds."""

WRONG_MODELS: dict[str, Callable[[Old, Prepared], object]] = {
    "only the real parts of its complex weights were trained": lambda old, experiment: (
        old.format == 1 and is_complex(experiment.module)
    ),
    "its head was the last layer to be declared, and not the last to run": lambda old, experiment: (
        old.format == 1 and _has_head_out_of_order(experiment)
    ),
}
"""The same for conditions that need the model or the data."""


def why_wrong(manifest: Table, experiment: Prepared | None = None) -> str:
    """The reasons that a run's results were wrong; empty if they were sound.

    ``manifest`` is in today's form, and ``experiment`` is the run's own, if it is at hand.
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
