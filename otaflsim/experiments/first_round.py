"""Provides uploads for studying a link: those of a config's first round, or Gaussian ones."""

import math
import warnings
from dataclasses import replace

import numpy as np
import torch

from otaflsim.core.errors import Diverged, InputError, SimulationWarning
from otaflsim.core.keys import Key
from otaflsim.core.norms import norms
from otaflsim.experiments import memory
from otaflsim.experiments.checks import check_link
from otaflsim.experiments.config import Config
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.trainer import participants
from otaflsim.links.stages.attack import refuse_without_data
from otaflsim.protocols.tap import TappedParties

_GAUSSIAN_RMS, _GAUSSIAN_ENTRIES = 0.01, 16_384
_NOBODY = (
    "link.scheduling: the scheduler chose nobody in the first round; remove it for this command"
)
_NOBODY_IN_TIME = (
    "protocol: nobody sends in the first round; remove [protocol] and [devices] for this command"
)


def first_round(config: Config) -> tuple[torch.Tensor, list[int], int]:
    """Train the first round, and return its uploads, the senders' ids and the number of clients.

    The uploads [senders, d] are on the CPU.
    """
    trainer = Experiment.prepare(config).trainer()
    # The dense route would not form each client's upload.
    parties = TappedParties(**vars(replace(trainer.parties, dense=None)))
    # Once in chunks, and once joined.
    held = 2 * parties.places * parties.task.engine.weights().nbytes
    memory.require({("clients_per_round", "record the updates of fewer clients"): held})
    # The caller sends these uploads again, and reports the link's errors and warnings then.
    quiet = warnings.catch_warnings(action="ignore", category=SimulationWarning)
    with trainer.workers.torch_configured(), quiet:
        try:
            trainer.protocol.step(parties, trainer.start)
        except Diverged:
            if not (parties.taps and parties.taps[0].has_uploads):
                raise
    if not (parties.taps and parties.taps[0].has_uploads):
        raise InputError(_NOBODY_IN_TIME if parties.has_clock else _NOBODY)
    chunks = parties.taps[0].chunks
    clients = [client for ids, _ in chunks for client in ids]
    return torch.cat([rows for _, rows in chunks]), clients, parties.population


def gaussian_round(config: Config) -> tuple[torch.Tensor, list[int], int]:
    """Return what `first_round` does, with Gaussian uploads from the scheduled clients."""
    population = stated_population(config)
    held = 3 * 8 * population * _GAUSSIAN_ENTRIES
    memory.require({("data.clients", "export fewer clients"): held})
    rows = torch.from_numpy(gaussian_updates(config.seed, population, _GAUSSIAN_ENTRIES))
    rows, count = rows.to(getattr(torch, config.dtype)), participants(config, population)
    link, key = config.link, Key(config.seed)
    check_link(link, population, count)
    refuse_without_data(link.attack)
    current = link.open_round(key, 0, population, count, _GAUSSIAN_ENTRIES, link.start())
    if current.needs_reports:
        current.report(current.candidates, norms(rows[current.candidates]))
    if not current.senders:
        raise InputError(_NOBODY)
    return rows[current.senders], current.senders, population


def gaussian_updates(seed: int, clients: int, d: int) -> np.ndarray:
    """Draw Gaussian updates [clients, d]. Half of their power is common to all clients."""
    draws = Key(seed).child("validation", "updates").numpy().normal(size=(clients + 1, d))
    return (draws[0] + draws[1:]) * _GAUSSIAN_RMS / math.sqrt(2)


def stated_population(config: Config) -> int:
    """Return the number of training clients that the config states, without loading its data."""
    return max(1, (config.data.clients or 50) - (config.data.new_clients or 0))
