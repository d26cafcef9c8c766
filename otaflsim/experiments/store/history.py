"""Keeps the rows of ``metrics.csv``, so that a resumed or extended run equals an unbroken one."""

import json
import math
from dataclasses import dataclass, field, fields

import pandas as pd

from otaflsim.experiments import participation
from otaflsim.learning.evaluation import NEW, SUMMARIES, TEST_LOSS
from otaflsim.learning.objectives import Classification, merit
from otaflsim.links import costs
from otaflsim.protocols.ledger import ALIVE

Row = dict[str, float]

CUMULATIVE = ("channel_uses", "airtime_seconds", "energy", "train_seconds")
STANDARD = ("loss", "grad_norm", "mse", "nmse", *CUMULATIVE)
"""The columns that every run has, after its round and its scores."""


@dataclass
class History:
    """Holds everything measured in the first ``round`` rounds. Adding to it takes constant time."""

    round: int = 0
    rows: list[Row] = field(default_factory=list)
    """A row for each regular evaluation."""
    closing: Row | None = None
    """The row of a final round that is not a multiple of ``eval_every``.

    A further round drops it.
    """
    recent: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The sum and count of each per-round measurement since the last regular row."""
    totals: Row = field(default_factory=lambda: dict.fromkeys(CUMULATIVE, 0))
    """The cumulative costs, and the share of the clients that is still alive."""
    headline: str = Classification.headline
    """The name of the objective's main score."""
    earlier: Row | None = None
    """The `totals` before the last round, which tell whether a cost was reached sooner."""

    def __post_init__(self) -> None:
        self._validation = f"{self.headline}_validation"
        self._best: Row | None = None
        self._since_best = self._drops = 0
        rows, self.rows = self.rows, []
        for row in rows:
            self._append(row)

    def to_json(self) -> str:
        return json.dumps({entry.name: getattr(self, entry.name) for entry in fields(self)})

    def add_round(self, measured: Row) -> None:
        """Count one more round."""
        self.round += 1
        self.closing, self.earlier = None, dict(self.totals)
        for name, value in measured.items():
            if name == ALIVE and name in self.totals:
                self.totals[name] = value
            elif name in self.totals or name in costs.CUMULATIVE:
                self.totals[name] = self.totals.get(name, 0) + value
            else:
                total, count = self.recent.get(name, (0.0, 0))
                self.recent[name] = (total + value, count + 1)

    @property
    def means(self) -> Row:
        """The mean of each per-round measurement since the last regular row."""
        return {name: total / count for name, (total, count) in self.recent.items()}

    def next_row(self, evaluated: Row) -> Row:
        """Build the row of the present round from the scores in ``evaluated``."""
        row = {"round": self.round, **evaluated, **self.means, **self.totals}
        if self._validation in row:
            best = self._best_with(row)
            for ending in ("", "_pooled"):
                if self.headline + ending in best:
                    row[f"{self.headline}_selected{ending}"] = best[self.headline + ending]
        return row

    def add_row(self, row: Row, *, regular: bool) -> None:
        if regular:
            self._append(row)
            self.recent = {}
        else:
            self.closing = row

    @property
    def latest(self) -> Row:
        """The last row, which is empty before the first evaluation."""
        return self.closing or (self.rows[-1] if self.rows else {})

    @property
    def is_evaluated(self) -> bool:
        """Whether the present round has its row."""
        return self.latest.get("round") == self.round

    @property
    def selected_round(self) -> int | None:
        """The first round with the best validation score, or None without validation data."""
        return int(self._best_with(self.latest)["round"]) if self._best else None

    def setbacks(self, *, drops_only: bool) -> int:
        """Count the regular evaluations since the best one, for ``patience``.

        With ``drops_only``, count only those that were worse than the one before.
        """
        return self._drops if drops_only else self._since_best

    def table(self) -> pd.DataFrame:
        """Return the rows as a table, with the standard columns first and always present."""
        frame = pd.DataFrame([*self.rows, self.closing] if self.closing else self.rows)
        leading = "round", self.headline, f"{self.headline}_unadapted", *STANDARD
        found = sorted(frame.columns, key=self._column_rank)
        return frame.reindex(columns=list(dict.fromkeys([*leading, *found])))

    def _column_rank(self, column: str) -> int:
        """Return a column's sort rank.

        Participation comes after the ordinary columns, then the further scores, and last the scores
        of new clients.
        """
        if column.endswith(NEW):
            return 3
        if column in (TEST_LOSS, *(self.headline + end for end in SUMMARIES)):
            return 2
        return column in participation.COLUMNS

    def _merit(self, row: Row) -> float:
        return merit(self.headline, self._validation_score(row))

    def _validation_score(self, row: Row) -> float:
        """Return the mean score over clients, or else the pooled one, or NaN without validation."""
        return row.get(self._validation, row.get(f"{self._validation}_pooled", math.nan))

    def _best_with(self, row: Row) -> Row:
        return row if not self._best or self._merit(row) > self._merit(self._best) else self._best

    def _append(self, row: Row) -> None:
        if row.keys() & {self._validation, f"{self._validation}_pooled"}:
            self._best = self._best_with(row)
            if self._best is row:
                self._since_best = self._drops = 0
            else:
                self._since_best += 1
                self._drops += self._merit(row) < self._merit(self.rows[-1])
        self.rows.append(row)
