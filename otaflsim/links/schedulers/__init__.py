"""Schedulers, as ``link.scheduling`` chooses them."""

from otaflsim.core.family import Family
from otaflsim.links.schedulers.base import Scheduler, SchedulerCsi

__all__ = ["SCHEDULERS", "Scheduler", "SchedulerCsi"]

SCHEDULERS: Family[Scheduler] = Family(
    "scheduler",
    Scheduler,
    {
        "uniform": "otaflsim.links.schedulers.uniform:Uniform",
        "best-channel": "otaflsim.links.schedulers.best_channel:BestChannel",
        "round-robin": "otaflsim.links.schedulers.round_robin:RoundRobin",
        "proportional-fair": "otaflsim.links.schedulers.proportional_fair:ProportionalFair",
        "best-norm": "otaflsim.links.schedulers.best_norm:BestNorm",
        "energy-queue": "otaflsim.links.schedulers.energy_queue:EnergyQueue",
        "cell-interior": "otaflsim.links.schedulers.cell_interior:CellInterior",
    },
)
