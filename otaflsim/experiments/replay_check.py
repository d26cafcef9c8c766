"""Checks that a replay reproduces the metrics that a run folder records."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from otaflsim.core.errors import InputError
from otaflsim.experiments.store.history import History, Row
from otaflsim.protocols import ledger

_COLUMNS = (
    "loss",
    "grad_norm",
    "mse",
    "nmse",
    "channel_uses",
    "airtime_seconds",
    "energy",
    *ledger.COLUMNS,
)
# Training amplifies differences in rounding, so the tolerance is tightest for the early rows.
_FIRST_TOLERANCE, _TOLERANCE_PER_ROUND, _MOST_TOLERANCE = 1e-3, 1e-3, 0.1
_ROUNDING_NMSE = 1e-9
"""An NMSE below this is only rounding error, so a replay need not reproduce it."""
_EXACT = 1e-12


def recorded_rows(history: History) -> dict[int, Row]:
    """Return a run's rows by round. Any rounds after the last evaluation form one more row."""
    rows = [*history.rows, history.latest if history.is_evaluated else history.next_row({})]
    return {int(row["round"]): row for row in rows if row["round"]}


@dataclass
class ReplayCheck:
    """Compares each replayed row of training measurements with the recorded one."""

    folder: Path
    rows: dict[int, Row]
    history: History
    """The history of the replay."""
    checked: list[int] = field(default_factory=list)
    """The rounds whose recorded rows the replay has matched."""
    worst: float = 0.0
    """The largest relative difference in those rows."""

    def add_round(self, measured: Row) -> None:
        """Count one more round, and refuse the replay if its row differs beyond rounding."""
        history = self.history
        history.add_round(measured)
        if (recorded := self.rows.get(history.round)) is None:
            return
        replayed = history.next_row({})
        history.add_row(replayed, regular=True)
        allowed = min(_FIRST_TOLERANCE + _TOLERANCE_PER_ROUND * history.round, _MOST_TOLERANCE)
        is_rounding = all(row.get("nmse", 1) < _ROUNDING_NMSE for row in (recorded, replayed))
        for name in (name for name in _COLUMNS if not (is_rounding and name.endswith("mse"))):
            old, new = (row.get(name, math.nan) for row in (recorded, replayed))
            if (difference := _difference(old, new)) > allowed:
                self.refuse(f"{name} at round {history.round} is {new:.6g}, not {old:.6g}")
            self.worst = max(self.worst, difference)
        self.checked.append(history.round)

    def refuse(self, problem: str) -> NoReturn:
        if self.checked:
            remedy = (
                f"it matched the rows up to round {self.checked[-1]}, so rounding errors have "
                "probably grown since then; choose a round up to that one"
            )
        else:
            remedy = "use the release, the files and the kind of machine that the run had"
        raise InputError(
            f"{self.folder}: the replay is not the recorded run, as {problem}; {remedy}"
        )

    def summary(self) -> str:
        """Say in a sentence or two what was checked."""
        if not self.checked:
            return "The replay has the run's settings and data. The run recorded no round to check."
        first, last = self.checked[0], self.checked[-1]
        rows = f"the {len(self.checked)} recorded rows from round {first} to {last}"
        rows = f"the recorded row of round {last}" if first == last else rows
        how = "exactly" if self.worst < _EXACT else f"to a relative {self.worst:.0e}"
        return f"The replay meets the losses, errors and costs of {rows} {how}."


def _difference(old: float, new: float) -> float:
    if old == new or (math.isnan(old) and math.isnan(new)):
        return 0.0
    ratio = abs(new - old) / max(abs(old), abs(new))
    return ratio if math.isfinite(ratio) else math.inf
