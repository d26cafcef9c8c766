"""A recipe for a paper's table, in which each cell is the result of one experiment."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table, suggest
from otaflsim.experiments import overrides
from otaflsim.experiments.store.identity import INCIDENTAL
from otaflsim.experiments.sweeps.axes import refuse_clash
from otaflsim.papers.kinds import Outcome, Recipe
from otaflsim.papers.request import Request, matching, with_versions

if TYPE_CHECKING:
    import pandas as pd

_SEEDS = "sweep.seed"


class Cell(NamedTuple):
    row: str
    column: str
    config: Table


@dataclass(frozen=True)
class Cells(Recipe):
    """A table whose cells can be run separately. It keeps those of earlier calls in its folder."""

    columns: Mapping[str, Table]
    """The whole config of each column."""
    rows: Mapping[str, Table | Callable[[Table], Table]]
    """The changes that each row makes to a column's config."""
    seeds: Sequence[int]
    quick: Table
    published: Mapping[str, Sequence[float]] = field(default_factory=dict)
    tuning: Callable[[Table], Table] = lambda config: {}
    """Further settings that suit a cell's config. Unlike the row's, the user may override them."""
    score: str = "accuracy_selected_pooled"
    """The column of a run's last row that fills its cell."""

    def make(self, request: Request) -> Outcome:
        from otaflsim.figures import comparison_table

        cells = self.chosen(request)
        stem = request.out / request.stem(self.name)
        ledger = stem.with_suffix(".csv")
        self._earlier(ledger)  # a damaged one is refused before the training
        seeds = request.changes.get(_SEEDS, self.seeds[:1] if request.quick else self.seeds)
        cases = [{"label": label, **cell.config} for label, cell in cells.items()]
        sweep = request.sweep(self.name, {_SEEDS: seeds, "sweep.cases": cases})
        results = with_versions(sweep.results(), sweep)
        last = results.groupby(["label", "seed"], sort=False).tail(1)
        measured = [
            _entry(cells[run["label"]], run, request, self.score) for run in last.to_dict("records")
        ]
        table = self._merged(measured, self._earlier(ledger))
        files = [stem.with_suffix(suffix) for suffix in (".tex", ".md")]
        for file in files:
            comparison_table(table, file)
        return Outcome(files, bool((last["status"] == "done").all()))

    def chosen(self, request: Request) -> dict[str, Cell]:
        """Return the cells to run, by label. By default, a trial run takes the first column."""
        columns = matching("--column", request.columns, self.columns)
        if request.quick and not request.columns:
            columns = columns[:1]
        self._check(request, columns)
        per_cell = replace(request, changes=_without(request.changes, {_SEEDS}))
        cells = {}
        for row in matching("--row", request.rows, self.rows):
            for column in columns:
                base, change = self.columns[column], self.rows[row]
                change = change(base) if callable(change) else change
                refuse_clash(request.changes, change, f"defines the row {row}; leave it as it is")
                quick = _without(self.quick, set(change))
                if "algorithm.name" in change:  # another method inherits none of the column's
                    base, quick = (
                        {k: v for k, v in table.items() if not k.startswith("algorithm.")}
                        for table in (base, quick)
                    )
                config = per_cell.adapt(overrides.override(base, change), quick)
                config = overrides.override(
                    config, _without(self.tuning(config), set(request.changes))
                )
                cells[f"{row}, {column}"] = Cell(row, column, config)
        return cells

    def _check(self, request: Request, columns: list[str]) -> None:
        for key in _without(request.changes, {_SEEDS}):
            if key.startswith("sweep."):
                raise InputError(f"{key}: a table has no axis but {_SEEDS}; use --row and --column")
        needed = sorted({self.columns[column]["data.name"] for column in columns})
        if request.stand_in and len(needed) > 1:
            raise InputError(
                f"these columns need {', '.join(needed)}, so one path cannot serve; "
                "give --data NAME=PATH for each, or choose with --column"
            )

    def _earlier(self, ledger: Path) -> list[Table]:
        """Read the results of earlier calls from the table's CSV, one for each cell and seed."""
        from otaflsim.figures.cells import numbers, setting
        from otaflsim.figures.tables import comparison_table, read_comparison

        if not ledger.exists():
            return []
        comparison_table(ledger)  # refuses cells that cannot be summarised
        table = read_comparison(ledger)
        for name in ("seed", "rounds", "note"):
            if name not in table:
                raise InputError(f"{ledger} has no {name!r}; restore it, or move the file away")
        table = table[(table["seed"] != "") | (table["value"] != "")]
        for name, headings in [("row", self.rows), ("column", self.columns)]:
            for place, heading in table[name].items():
                if heading not in headings:
                    remedy = suggest(heading, headings)
                    raise InputError(f"{place}: {self.name} has no {name} {heading!r}; {remedy}")
        table = table.assign(seed=table["seed"].map(setting), rounds=numbers(table["rounds"]))
        return table.to_dict("records")

    def _merged(self, measured: list[Table], earlier: list[Table]) -> pd.DataFrame:
        """List every cell in the paper's order, with its new results, earlier ones, or none."""
        import pandas as pd

        entries = []
        for row in self.rows:
            for index, column in enumerate(self.columns):
                now, before = (
                    [entry for entry in source if (entry["row"], entry["column"]) == (row, column)]
                    for source in (measured, earlier)
                )
                published = self.published[row][index] if row in self.published else None
                if now:  # earlier seeds stay only if they had the same settings
                    seeds, note = {entry["seed"] for entry in now}, now[0]["note"]
                    before = [e for e in before if e["seed"] not in seeds and e["note"] == note]
                for entry in now + before or [{"row": row, "column": column}]:
                    entries.append({**entry, "published": published})
        return pd.DataFrame(entries).astype({"rounds": "Int64"})


def _entry(cell: Cell, run: Table, request: Request, score: str) -> Table:
    """Return one seed's result for a cell, with a note of how it departs from the recipe."""
    departures = _without(request.changes, {_SEEDS, *INCIDENTAL} - {"rounds"})
    if "data.name" not in cell.config:
        departures["data"] = Path(cell.config["data.path"]).name
    note = ", ".join(f"{key}={value}" for key, value in departures.items())
    if request.quick:
        note = f"a trial run on {cell.config.get('data.name', 'local data')}, not comparable"
    return {
        "row": cell.row,
        "column": cell.column,
        "seed": str(run["seed"]),
        "status": run["status"],
        "value": 100 * float(run.get(score, math.nan)),
        "rounds": run.get("round"),
        "note": note,
        "version": run["version"],
    }


def _without(table: Table, keys: set[str]) -> Table:
    return {key: value for key, value in table.items() if key not in keys}
