"""Detects a runaway, in which the shared weights are useful only after the clients adapt them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from otaflsim.core.runaway import HARMFUL_DROP, has_suffered


@dataclass
class RunawayWatch:
    """Detects that the unadapted accuracy has fallen to chance while the gradient norm has grown.

    To resume a run, let a new watch `observe` the earlier rows.
    """

    chance: float
    """The accuracy of a blind guess."""
    rows: int = 0
    best_accuracy: float = -math.inf
    lowest_norm: float = math.inf
    flag: int = 0
    """The ``runaway`` value of the last row that was observed."""
    best_personalised: float = -math.inf
    has_harmed: bool = False
    """Whether `harms` was true for any row that was observed."""

    def peek(self, row: Mapping[str, float]) -> int:
        """Return the ``runaway`` value of ``row``, without remembering the row."""
        if self.rows < 2 or not {"accuracy_unadapted", "grad_norm"} <= row.keys():
            return 0
        best_gain, gain = self.best_accuracy - self.chance, row["accuracy_unadapted"] - self.chance
        has_fallen = best_gain > self.chance and gain < best_gain / 4
        return int(self.flag or (has_fallen and row["grad_norm"] > 3 * self.lowest_norm))

    def harms(self, row: Mapping[str, float]) -> bool:
        """Return whether ``row`` shows a runaway that has lowered the personalised accuracy."""
        accuracy = row.get("accuracy", math.nan)
        return bool(self.peek(row)) and has_suffered(accuracy, self.best_personalised)

    def observe(self, row: Mapping[str, float]) -> int:
        """Return the ``runaway`` value of a regular evaluation's ``row``, and remember the row."""
        self.has_harmed |= self.harms(row)
        self.flag = self.peek(row)
        self.best_personalised = max(self.best_personalised, row.get("accuracy", -math.inf))
        self.rows += 1
        self.best_accuracy = max(self.best_accuracy, row.get("accuracy_unadapted", -math.inf))
        self.lowest_norm = min(self.lowest_norm, row.get("grad_norm", math.inf))
        return self.flag


def runaway_warning(round: int, advice: str) -> str:
    """Return the warning for the first harmful runaway, ending in ``Algorithm.runaway_advice``."""
    return (
        f"runaway by round {round}: the unadapted accuracy fell back to chance "
        "while the gradient norm grew, and the personalised accuracy is now "
        f"{HARMFUL_DROP:g} or more below its best. {advice}"
    )
