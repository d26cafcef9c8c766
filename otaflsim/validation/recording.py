"""Validation of a config's link, on synthetic updates or on those of a real training round."""

from pathlib import Path

from otaflsim.core.files import write_array
from otaflsim.experiments.config import Config
from otaflsim.experiments.first_round import first_round, stated_population
from otaflsim.experiments.trainer import participants
from otaflsim.validation import Report, validate


def validate_config(config: Config, out: Path, *, gradients: bool) -> Report:
    """Validate the link. With ``gradients``, the updates are also saved as ``updates.npy``."""
    if not gradients:
        clients = participants(config, stated_population(config))
        return validate(config.effective_link, clients=clients, seed=config.seed, out=out)
    updates, _, _ = first_round(config)
    report = validate(config.effective_link, updates=updates, seed=config.seed, out=out)
    write_array(out / "updates.npy", updates.numpy())
    return report
