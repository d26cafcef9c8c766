"""How many clients take part in a round, and how evenly they do over a run."""

from __future__ import annotations

from otaflsim.core.errors import InputError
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


def refuse_idle_scheduler(link: Link, wanted: int | None, count: int, population: int) -> None:
    """A scheduler has no choice if ``clients_per_round``, which is ``wanted``, was forgotten."""
    if not wanted and takes_everyone(link, count, population) and link.scheduling != "uniform":
        raise InputError(
            "link.scheduling: every client takes part, so there is nothing to choose; "
            "set clients_per_round, or remove the scheduler"
        )


def fairness(rounds: torch.Tensor) -> float:
    """Jain's index (Σr)²/(N·Σr²) of the ``rounds`` [N] that each client has sent in.

    It is 1 if all sent equally often, and K/N if the same K always did. NaN before anyone has.
    """
    rounds = rounds.double()
    return float(rounds.sum().square() / (len(rounds) * rounds.square().sum()))
