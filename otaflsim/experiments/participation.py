"""How many clients take part in a round, and how evenly they do over a run."""

from __future__ import annotations

from otaflsim.core.errors import InputError, warn
from otaflsim.core.lazy import torch
from otaflsim.links import Link

COLUMNS = ("participation", "fairness")


def places(wanted: int | None, population: int, default: int | None = None) -> int:
    """The most clients in a round, for the key ``clients_per_round``."""
    if wanted and wanted > population:
        raise InputError(f"clients_per_round: there are only {population} clients; ask for no more")
    return wanted or min(default or population, population)


def takes_everyone(link: Link, count: int, population: int) -> bool:
    """Whether every client is in every round."""
    return count == population and link.chosen_scheduler.fills_count


def warn_of_idle_scheduler(link: Link, count: int, population: int) -> None:
    if takes_everyone(link, count, population) and link.scheduling != "uniform":
        warn("link.scheduling: every client takes part, so it has no effect; set clients_per_round")


def fairness(rounds: torch.Tensor) -> float:
    """Jain's index (Σr)²/(N·Σr²) of the ``rounds`` [N] that each client has sent in.

    It is 1 if all sent equally often, and K/N if the same K always did. NaN before anyone has.
    """
    rounds = rounds.double()
    return float(rounds.sum().square() / (len(rounds) * rounds.square().sum()))
