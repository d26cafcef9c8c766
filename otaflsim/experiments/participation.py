"""Counts how many clients take part in a round, and measures how evenly they do over a run."""

from __future__ import annotations

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.links import Link

COLUMNS = ("participation", "fairness")


def places(wanted: int | None, population: int, default: int | None = None) -> int:
    """Return the largest number of clients in a round. ``wanted`` is ``clients_per_round``."""
    if wanted and wanted > population:
        raise InputError(
            f"clients_per_round: there are only {population} clients; ask for no more than that"
        )
    return wanted or min(default or population, population)


def takes_everyone(link: Link, count: int, population: int) -> bool:
    """Return whether every client takes part in every round."""
    return count == population and link.chosen_scheduler.fills_count


def refuse_idle_scheduler(link: Link, wanted: int | None, count: int, population: int) -> None:
    """Refuse a scheduler that has no choice because ``clients_per_round`` (``wanted``) is unset."""
    if not wanted and takes_everyone(link, count, population) and link.scheduling != "uniform":
        raise InputError(
            "link.scheduling: every client takes part, so there is nothing to choose; "
            "set clients_per_round, or remove the scheduler"
        )


def fairness(rounds: torch.Tensor) -> float:
    """Return Jain's fairness index (Σr)²/(N·Σr²) of ``rounds`` [N], each client's rounds sent.

    It is 1 if all clients sent equally often, and K/N if the same K clients always sent. It is NaN
    before any client has sent.
    """
    rounds = rounds.double()
    return float(rounds.sum().square() / (len(rounds) * rounds.square().sum()))
