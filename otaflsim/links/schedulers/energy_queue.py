"""Scheduling under energy budgets, after Sun, Zhou, Niu and Gündüz (arXiv 2106.00490)."""

from __future__ import annotations

from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveFloat

from otaflsim.core.lazy import torch
from otaflsim.links.round import Round
from otaflsim.links.schedulers.base import Choice, Scheduler, SchedulerCsi, best
from otaflsim.links.state import Tensors


class EnergyQueue(Scheduler):
    """Lyapunov scheduling, in which a virtual queue holds each client to a mean energy per round.

    After each round, a client's queue becomes q ← max(q + spent − Ē, q_min). With q in units of one
    upload's energy, the cost of choosing a client is q/|H|². The scheduler takes the k ≤ K cheapest
    clients, for the k that minimises V·K²·(1/k + b/k²) + Σ q/|H|².
    """

    reads_channels: ClassVar[bool] = True
    reads_energy: ClassVar[bool] = True

    budget_joules: PositiveFloat | None = None
    """Each client's energy budget Ē in joules per round, or per edge round. The default is half of
    what a client would spend on average by sending at its power budget in K of every N rounds."""
    tradeoff: PositiveFloat = 1.0
    """The Lyapunov weight V of the error against the energy. A larger one admits more clients
    early, and meets the budget later."""
    noise_weight: NonNegativeFloat = 0.0
    """The weight b of the channel noise, which falls as 1/k² for k senders, against the gradient
    noise, which falls as 1/k."""
    floor: NonNegativeFloat = 0.01
    """The least queue length q_min, in units of one upload's energy. It keeps clients in deep fades
    from being chosen."""

    def start(self, population: int) -> Tensors:
        return {"queue": torch.zeros(population, dtype=torch.float64)}

    def candidates(self, round: Round, csi: SchedulerCsi, state: Tensors) -> Choice:
        queue = (state["queue"][csi.ids] / round.upload_joules).clamp_min(self.floor)
        cost = torch.where(csi.gain > 0, queue / csi.gain, torch.inf)
        k = torch.arange(1, round.count + 1, dtype=torch.float64)
        error = self.tradeoff * round.count**2 * (1 / k + self.noise_weight / k**2)
        penalty = error + cost.sort().values[: round.count].cumsum(0)
        # The scheduler may choose nobody, so that long queues can silence every client. It counts
        # the error of such a round as twice that of a round with one client.
        chosen = int(torch.cat([2 * error[:1], penalty]).argmin())
        return best(-cost, chosen, round, csi)

    def update(self, round: Round, spent: torch.Tensor, state: Tensors) -> Tensors:
        share = round.count / (round.reachable or round.population)
        budget = self.budget_joules or round.upload_joules * share / 2
        least = self.floor * round.upload_joules
        return {"queue": (state["queue"] + spent - budget).clamp_min(least)}
