"""Validation of a config's link, on synthetic updates or on those of a real training round."""

from pathlib import Path

import numpy as np
import torch

from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.experiments import memory
from otaflsim.experiments.config import Config
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.trainer import participants
from otaflsim.validation import Report, validate


def first_round_updates(config: Config) -> torch.Tensor:
    """The uploads [participants, d] of the config's first round, on the CPU."""
    trainer = Experiment.prepare(config).trainer()
    server = trainer.start()
    with trainer.workers.torch_configured():
        clients = trainer.open_round(server, 0)[0].senders
    if not clients:
        raise InputError("link.scheduling: chose nobody in the first round; validate without it")
    held = 2 * len(clients) * trainer.engine.weights().nbytes  # in chunks, and then joined
    memory.require({("clients_per_round", "record the updates of fewer clients"): held})
    with trainer.workers.torch_configured():
        uploads = trainer.uploads(server, clients, 0)
        return torch.cat([upload.update.cpu() for _, upload in uploads])


def validate_config(config: Config, out: Path, *, gradients: bool) -> Report:
    """Validate the link. With ``gradients``, the updates are also saved as ``updates.npy``."""
    if not gradients:
        population = config.data.clients or 50
        return validate(
            config.link, clients=participants(config, population), seed=config.seed, out=out
        )
    updates = first_round_updates(config)
    report = validate(config.link, updates=updates, seed=config.seed, out=out)
    with replacing(out / "updates.npy") as scratch:
        np.save(scratch, updates.numpy())
    return report
