"""Decides when a run is evaluated, and when it ends."""

from dataclasses import dataclass
from pathlib import Path

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.experiments.config import Config
from otaflsim.experiments.stop_at import StopAt
from otaflsim.experiments.store.history import History
from otaflsim.protocols.ledger import ALIVE


@dataclass(frozen=True)
class Timetable:
    rounds: int
    stop_at: StopAt | None
    eval_every: int
    patience: int | None
    drops_only: bool
    """Whether `patience` counts only the evaluations that fall below the one before."""

    @classmethod
    def of(cls, config: Config) -> "Timetable":
        drops_only = config.patience_counts == "drops"
        return cls(config.rounds, config.stop_at, config.eval_every, config.patience, drops_only)

    @property
    def length(self) -> Table:
        """The entries of a manifest that say how far the run was asked to go."""
        return {"rounds": self.rounds, "stop_at": self.stop_at and self.stop_at.to_table()}

    def is_regular(self, round: int) -> bool:
        """Return whether ``round`` is a multiple of ``eval_every``, and so is always evaluated."""
        return round % self.eval_every == 0

    def is_over(self, history: History) -> bool:
        """Return whether the run has used up its rounds, one of its costs or all its batteries."""
        return history.round == self.rounds or bool(self.cost_reached(history))

    def cost_reached(self, history: History) -> str:
        """Return a message if a cost limit or empty batteries stop the run, or else ""."""
        if history.totals.get(ALIVE) == 0:
            return f"stopped after round {history.round}, as every client's battery is empty"
        for cost, limit in self.stop_at.reached(history.totals).items() if self.stop_at else ():
            return f"stopped after round {history.round}, in which {cost} reached {limit:g}"
        return ""

    def early_stop_message(self, history: History) -> str:
        """Return why the run stops early, or an empty text if it goes on."""
        if self.patience and history.setbacks(drops_only=self.drops_only) >= self.patience:
            score, best = history.headline.removeprefix("test_"), history.selected_round
            return f"stopped early: no better validation {score} since round {best}"
        return ""

    def shortfall(self, history: History, *, may_be_free: bool) -> str:
        """Return a warning if the rounds ran out before any limit of `stop_at` was reached.

        With ``may_be_free``, a run that spends nothing gets no warning. The ideal link in a sweep
        is such a run.
        """
        if not self.stop_at or history.round < self.rounds or self.cost_reached(history):
            return ""
        limits = self.stop_at.to_table()
        cost = max(limits, key=lambda cost: history.totals[cost] / limits[cost])
        if spent := history.totals[cost]:
            needed = self.rounds * limits[cost] / spent
            return (
                f"stop_at.{cost}: the {self.rounds} rounds ran out at {spent:.3g} of "
                f"{limits[cost]:g}; raise rounds, to about {needed:,.0f} or more"
            )
        return (
            ""
            if may_be_free
            else f"stop_at.{cost}: this run spends none of this cost; remove the key"
        )

    def refuse_passed_cost(self, folder: Path, history: History) -> None:
        """Refuse to end the run in ``folder`` at a cost that it reached before its last round."""
        before = history.earlier or history.totals
        for cost, limit in self.stop_at.reached(before).items() if self.stop_at else ():
            raise InputError(
                f"stop_at.{cost}: {folder} has already spent {history.totals[cost]:.6g}, more than "
                f"{limit:g}; read it there with plot --at, or choose another output folder"
            )
