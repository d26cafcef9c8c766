"""Decides which points of a sweep can train in lockstep."""

from typing import NamedTuple

from otaflsim.channels.flat import FlatChannel
from otaflsim.experiments import memory
from otaflsim.experiments.dense_route import dense_work
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.mutation import plug_ins
from otaflsim.experiments.tables import flatten
from otaflsim.experiments.trainer import participants

# More points gain little, and would crowd each other out of the channels' caches.
_MOST_POINTS = 16
_MOST_BYTES, _MEMORY_SHARE = 2**29, 1 / 16
_WEIGHT_COPIES = 8  # a point's model, its engine, its state and its share of the stacked weights
_FREE = {"rounds", "stop_at", "patience", "patience_counts", "link"}
_FREE |= {f"algorithm.{key}" for key in ("alpha", "beta", "schedule", "optimizer")}


class Kinship(NamedTuple):
    """Points with equal values of this can train together, up to ``most`` at a time."""

    shared: str
    most: int


def kinship(experiment: Experiment) -> Kinship | None:
    """Return the settings that a point must share with its team, or None if it trains alone."""
    config, (data, task, server) = experiment.config, experiment.on_cpu
    link, work = config.link, dense_work(config.algorithm, config.link, task, data)
    # A plug-in's module may keep a cache, which another point would seem to change between rounds.
    if work is None or any(key != "model" for key, _ in plug_ins(config)):
        return None
    if config.stop_at and config.stop_at.train_seconds:  # a team would share the time out
        return None
    if config.protocol or config.devices:  # its senders and its channel follow its own clock
        return None
    flat = flatten(config.to_table())
    shared = {k: v for k, v in flat.items() if not _FREE & _prefixes(k)}
    # Other schedulers choose other clients, and only a few traces or scenes stay in memory.
    shared["link"] = (
        link.scheduling,
        None if isinstance(link.channel, FlatChannel) else link.channel,
    )

    values = work.values_of_run(participants(config, len(data.train)))
    values += _WEIGHT_COPIES * task.engine.size
    room = min(_MOST_BYTES, memory.limit() * _MEMORY_SHARE)
    most = min(_MOST_POINTS, int(room // (values * server["weights"].element_size())))
    return Kinship(repr(sorted(shared.items())), most) if most > 1 else None


def _prefixes(key: str) -> set[str]:
    parts = key.split(".")
    return {parts[0], ".".join(parts[:2])}
