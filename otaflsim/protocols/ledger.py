"""Records a round's costs in time and energy, as columns of the metrics."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from otaflsim.protocols.collector import Delivery
from otaflsim.protocols.parties import Parties
from otaflsim.protocols.pooling import Metrics, merged, pooled
from otaflsim.protocols.state import Job

ALIVE = "alive"
COSTS = ("elapsed_seconds", "compute_energy", "total_energy", "downlink_seconds")
COLUMNS = (*COSTS, "late", "staleness", ALIVE)


def first_totals(parties: Parties) -> Metrics:
    """Return the initial time and energy columns of this run, and the fraction of clients alive."""
    devices = parties.devices
    present = {
        "elapsed_seconds": parties.has_clock,
        "compute_energy": devices,
        "total_energy": devices,
        "downlink_seconds": parties.has_real_downlink,
    }
    totals = {name: 0.0 for name, is_present in present.items() if is_present}
    return totals | ({ALIVE: 1.0} if devices and devices.battery_joules else {})


def unspent_joules(jobs: Iterable[Job], time: float) -> float:
    """Return the joules that ``jobs`` have yet to spend at ``time``, each at a constant power."""
    return sum(j.joules * (j.finish - time) / (j.finish - j.start) for j in jobs if j.finish > time)


@dataclass
class Ledger:
    """Adds up the costs and measurements of one round."""

    compute_energy: float = 0.0
    downlink_seconds: float = 0.0
    missed: int = 0
    """The number of chosen clients that missed the broadcast, lacked energy or were dropped."""
    staleness: list[int] = field(default_factory=list)
    """The staleness of each job that reached the uplink."""
    snr_db: float | None = None
    _steps: list[Metrics] = field(default_factory=list)

    def add_step(self, deliveries: list[Delivery], *, at_once: bool) -> None:
        """Count the cells' uplinks of one step."""
        if deliveries:
            whole = pooled(deliveries, at_once=at_once)
            self._steps.append(whole.metrics)
            self.snr_db = whole.snr_db if self.snr_db is None else self.snr_db

    def metrics(self, parties: Parties, seconds: float, alive: float) -> Metrics:
        """Return the metrics of a round that lasted ``seconds``."""
        metrics = merged(self._steps, [1] * len(self._steps))
        if not (totals := first_totals(parties)):
            return metrics
        measured = {
            "elapsed_seconds": seconds,
            "compute_energy": self.compute_energy,
            "total_energy": self.compute_energy + metrics.get("energy", 0.0),
            "downlink_seconds": self.downlink_seconds,
            ALIVE: alive,
        }
        own = {name: measured[name] for name in totals}
        if chosen := self.missed + len(self.staleness):
            own["late"] = self.missed / chosen
        if self.staleness and parties.has_clock:
            own["staleness"] = fmean(self.staleness)
        return metrics | own
