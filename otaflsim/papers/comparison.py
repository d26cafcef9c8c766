"""A recipe that compares methods in one sweep, with each method's settings chosen by `[tune]`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.experiments import overrides
from otaflsim.experiments.sweeps.axes import axes_of, cases_of
from otaflsim.experiments.sweeps.grids import grids_of, without_tune
from otaflsim.papers.kinds import Outcome, Recipe
from otaflsim.papers.request import Request, with_versions

if TYPE_CHECKING:
    import pandas as pd

_SEEDS = "sweep.seed"


@dataclass(frozen=True)
class Setting:
    """One case of a sweep, at one value of each of its axes."""

    label: str
    place: Table
    config: Table
    """The whole flat config except for the seed. Its tuning grids are under ``tune``."""

    def __str__(self) -> str:
        values = (f"{key}={value}" for key, value in self.place.items())
        return ", ".join(filter(None, [self.label, *values])) or "the only case"


@dataclass(frozen=True)
class Comparison(Recipe):
    """A sweep and its figures. A tuned key that the user sets is fixed at that value."""

    config: Table
    quick: Table
    figures: Mapping[str, Sequence[Mapping[str, Any]]]
    """Maps the suffix of each figure's name to the `otaflsim.plot` options of its panels."""
    completed: Callable[[Table], Table] = lambda config: config
    """Adds to a run's flat config the keys that follow from its others, as for an equal budget."""
    derived: Callable[[pd.DataFrame, Table], pd.DataFrame] = lambda results, config: results
    """Adds further metrics to the results, given the recipe's flat config."""

    def make(self, request: Request) -> Outcome:
        from otaflsim.figures.cells import write_cells

        self.refuse_cells(request)
        flat, settings = self.settings(request)
        cases = [{"label": str(setting), **setting.config} for setting in settings]
        sweep = request.sweep(self.name, {_SEEDS: flat[_SEEDS], "sweep.cases": cases})
        results = self.derived(_by_place(sweep.results(), settings), flat)
        files = []
        tables = {"runs": results, "tuning": _by_place(sweep.candidates(), settings)}
        for ending, table in tables.items():
            if len(table):
                files.append(request.out / f"{request.stem(f'{self.name}-{ending}')}.csv")
                write_cells(with_versions(table, sweep), files[-1])
        for ending, panels in self.figures.items():
            files += _draw(results, panels, request.out / request.stem(self.name + ending))
        return Outcome(files, bool((results["status"] == "done").all()))

    def settings(self, request: Request) -> tuple[Table, list[Setting]]:
        """Return the flat config as requested, and each of its cases at each place on its axes."""
        tuned = {g.key for _, case in cases_of(self.config) for g in grids_of(self.config, case)}
        fixed = {key: value for key, value in request.changes.items() if key in tuned}
        others = {key: value for key, value in request.changes.items() if key not in tuned}
        flat = replace(request, changes=others).adapt(self.config, self.quick)
        base = {k: v for k, v in without_tune(flat).items() if not k.startswith("sweep.")}
        axes = axes_of({key: values for key, values in flat.items() if key != _SEEDS})
        settings, unused = [], set(fixed)
        for (label, case), values in itertools.product(cases_of(flat), itertools.product(*axes)):
            place = {key: value for on_axis in values for key, value in on_axis.items()}
            grids = {g.key: list(g.values) for g in grids_of(flat, case) if g.key not in place}
            own = {key: fixed[key] for key in fixed.keys() & grids.keys()}
            unused -= own.keys()
            config = self.completed(overrides.override(base, without_tune(case) | place | own))
            for key in [key for key in grids if key not in own]:
                grid = grids[key]
                config = {name: value for name, value in config.items() if name != key}
                # A trial run takes the middle of each grid, which has no edge to extend.
                config[f"tune.{key}"] = [grid[len(grid) // 2]] if request.quick else grid
            settings.append(Setting(label, place, config))
        for key in sorted(unused):
            raise InputError(f"{key}: none of these cases takes it; remove it")
        return flat, settings


def _by_place(rows: pd.DataFrame, settings: list[Setting]) -> pd.DataFrame:
    """Label a sweep's rows by the recipe's own cases and axes, and keep the keys that are tuned."""
    import pandas as pd

    if rows.empty:
        return rows
    places = pd.DataFrame([s.place for s in settings], [str(s) for s in settings], dtype=object)
    labels = rows["label"].map({str(setting): setting.label for setting in settings})
    axes = places.loc[rows["label"]].reset_index(drop=True)
    tuned = {key.removeprefix("tune.") for s in settings for key in s.config if "tune." in key}
    chosen = rows[[key for key in rows if key in {*tuned, "tuned"} and key not in axes]]
    head = rows[["point", "label", "seed"]].assign(label=labels)
    table = pd.concat([head, axes, chosen, rows.loc[:, "status":]], axis="columns")
    # An axis that a case ignores, as the ideal link does the SNR, gave the same runs all along it.
    for (_, own), axis in itertools.product(table.groupby("label"), axes):
        along = own.groupby(["seed", *axes.columns.drop(axis), axis], dropna=False)["point"]
        points = along.agg(frozenset).groupby(["seed", *axes.columns.drop(axis)], dropna=False)
        if own[axis].nunique() > 1 and (points.nunique() == 1).all():
            table.loc[own.index, axis] = None
    identity = ["point", "label", *axes, *(["round"] if "round" in table else [])]
    return table.drop_duplicates(identity).reset_index(drop=True)


def _draw(results: pd.DataFrame, panels: Sequence[Mapping[str, Any]], stem: Path) -> list[Path]:
    from otaflsim.figures.plotting import publish
    from otaflsim.figures.request import make_chart
    from otaflsim.figures.results import gather

    gathered, charts, width = gather([results]), [], None
    for panel in map(dict, panels):
        shown, log = gathered.where(panel.pop("where", ())), panel.pop("log", "auto")
        width = panel.pop("width", width)
        charts.append(replace(make_chart(shown, **panel), log=log))
    files = [stem.with_suffix(suffix) for suffix in (".png", ".pdf")]
    for file in files:
        publish(charts, width or ("page" if len(charts) > 1 else None), file)
    return files
