"""Gathers sweep folders, run folders and tables into one table of runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.core.settings import suggest
from otaflsim.figures import experiments, tuning
from otaflsim.figures.cells import (
    Source,
    check_settings,
    number,
    numbers,
    ordered,
    read_cells,
    setting,
    texts,
)
from otaflsim.figures.folders import migrated_cells, read_config, read_identity, read_status
from otaflsim.figures.labels import METRICS, SCORES, TUNED
from otaflsim.figures.names import find_key

STATUSES = ("done", "diverged", "failed", "pending")
POINT_NAME = "point name"
"""The column that keeps what a source calls a run, once ``point`` numbers the runs."""
_IDENTITY = ("point", "source", "label", "seed", "status", TUNED)
_KNOWN = ("seed", "status", *METRICS, "point", "source", "label", "runaway")
_LAYOUT = "lay the columns out as in results.csv: seed, the swept keys, status, the metrics"


@dataclass(frozen=True)
class Results:
    """The evaluations of several runs. Each run has its own ``point``, and rows in round order."""

    rows: pd.DataFrame
    keys: tuple[str, ...]
    """The columns of text that hold settings. No mean is taken across their values."""
    metrics: tuple[str, ...]
    """The columns of floats."""
    sources: Mapping[str, Source] = field(default_factory=dict)
    """The sources, keyed by their names in the column ``source``."""
    folders: Sequence[experiments.Run] = ()
    """The sources that are run folders."""
    apart: tuple[str, ...] = ()
    """The keys whose values may not be joined by a line either."""
    is_named: bool = False
    """Whether the user named the sources, whose names are then always shown."""

    def find_key(self, name: str) -> str | None:
        """Return the key that ``name`` gives in full or by its ending (``mu_h``), or None."""
        return find_key(name, [*self.keys, "source", "seed", "status"])

    def key(self, name: str, option: str) -> str:
        """Do as `find_key`, but raise an `InputError` that names ``option`` if there is no key."""
        found = self.find_key(name)
        if found is None:
            remedy = suggest(name, [*self.keys, "seed"])
            raise InputError(f"{option} {name}: not a swept key of these results; {remedy}")
        return found

    def metric(self, name: str, option: str) -> str:
        """Return the metric ``name`` in any letter case, or raise an error naming ``option``."""
        alike = (metric for metric in self.metrics if metric.lower() == name.lower())
        found = name if name in self.metrics else next(alike, None)
        if found is None:
            remedy = suggest(name, self.metrics)
            raise InputError(f"{option} {name}: not a metric of these results; {remedy}")
        return found

    @property
    def headline(self) -> str:
        """The metric that is shown unless another is asked for."""
        known = (*SCORES, "accuracy_pooled", *(f"{score}_validation" for score in SCORES), "mse")
        present = [metric for metric in known if metric in self.metrics]
        measured = [metric for metric in present if self.rows[metric].notna().any()]
        return [*measured, *present, "accuracy"][0]

    def where(self, conditions: Iterable[str]) -> "Results":
        """Keep the runs that meet ``KEY=VALUE`` conditions. Values of one key are alternatives."""
        wanted: dict[str, list[str]] = {}
        for condition in conditions:
            name, equals, value = (part.strip() for part in condition.partition("="))
            if not equals:
                raise InputError(f"--where {condition}: write KEY=VALUE, as in link.sigma_g=0.01")
            is_round = name.lower() == "round" and "round" in self.metrics
            wanted.setdefault("round" if is_round else self.key(name, "--where"), []).append(value)
        rows, rounds = self.rows, wanted.pop("round", None)
        for key, values in wanted.items():
            rows = rows[rows[key].isin([_match(rows[key], value) for value in values])]
        return replace(self, rows=rows if rounds is None else self._until(rows, rounds))

    def _until(self, rows: pd.DataFrame, rounds: list[str]) -> pd.DataFrame:
        """Cut the runs at one round. A run that never reached it is kept, so that it is marked."""
        if len(rounds) > 1:
            raise InputError("--where round: give one round, at which the runs are cut")
        last = float(_match(rows["round"].dropna().map(setting), rounds[0]))
        arrived = rows["point"].isin(rows.loc[rows["round"] == last, "point"])
        rows = rows.assign(status=rows["status"].mask(arrived, "done"))
        blank = ~arrived & (rows["status"] == "done")
        rows.loc[blank, list(self.metrics)] = np.nan
        return rows[~(rows["round"] > last) | ~rows["point"].duplicated()]


def _match(column: pd.Series, value: str) -> str:
    known = ordered(column)
    same = [cell for cell in known if setting(cell.strip()).lower() == setting(value).lower()]
    if not same:
        choices = ", ".join(map(repr, known))
        raise InputError(f"--where {column.name}={value}: no run has it; choose from {choices}")
    return value if value in same else same[0]


def gather(sources: Sequence[Source], names: Sequence[str] = ()) -> Results:
    """Read and join the sources, under their ``names`` or else the endings of their paths.

    If all sources are run folders, they form a sweep over the keys in which their configs differ.
    If their manifests differ in more than that, ``experiment`` becomes a key too. Other sources may
    differ in ways that no column shows, so ``source`` becomes a key.
    """
    parts = [_read(source) for source in sources]
    is_named, names = bool(names), names or _names(sources)
    configs = [read_config(source) for source in sources]
    folders = [
        experiments.Run(name, config, read_identity(Path(source)))
        for source, name, config in zip(sources, names, configs, strict=True)
        if config
    ]
    if all(configs) and any(kinds := experiments.kinds(folders)):
        configs = [one | {experiments.KEY: kind} for one, kind in zip(configs, kinds, strict=True)]
    tables = [part.rows.assign(source=name) for part, name in zip(parts, names, strict=True)]
    keys = [key for part in parts for key in part.keys]
    is_sweep = all(configs) and all(configs.count(config) == 1 for config in configs)
    if is_sweep:
        tables = [table.assign(**config) for table, config in zip(tables, configs, strict=True)]
        keys += [key for config in configs for key in config if key != "seed"]
    if is_named or (len(sources) > 1 and not is_sweep):
        keys.insert(0, "source")
    keys = list(dict.fromkeys(keys))
    metrics = tuple(dict.fromkeys(metric for part in parts for metric in part.metrics))
    rows = pd.concat(tables)
    rows[keys] = rows[keys].fillna("")
    identity = list(dict.fromkeys(["source", "point", "seed", *keys]))
    rows[POINT_NAME] = rows["point"]
    rows["point"] = rows.groupby(identity, sort=False).ngroup()
    order = ["point", "round"] if "round" in metrics else ["point"]
    repeated = rows.index[rows.duplicated(order)]
    if len(repeated):
        raise InputError(f"{repeated[0]} repeats an earlier row's run and round; {_LAYOUT}")
    apart = tuple(key for key in keys if folders and experiments.names_content(key, folders))
    rows = rows.sort_values(order).reset_index(drop=True)
    named = dict(zip(names, sources, strict=True))
    return Results(rows, tuple(keys), metrics, named, folders, apart, is_named)


def _read(source: Source) -> Results:
    if isinstance(source, pd.DataFrame):
        return _typed(read_cells(source, _KNOWN), "the DataFrame")
    path = Path(source)
    if path.is_file():
        return _typed(migrated_cells(read_cells(path, _KNOWN), path), str(path))
    if (path / "results.csv").is_file():
        sweep = _read(path / "results.csv")
        if not sweep.metrics and (sweep.rows["status"] == "pending").all():
            raise InputError(
                f"{path} has no results yet, as its sweep is running or was killed; wait for it, "
                "or resume it with the same command"
            )
        if not sweep.metrics:
            raise InputError(
                f"{path} has no results, as its points failed or diverged; run the sweep again to "
                "see why"
            )
        return sweep
    if not (path / "metrics.csv").is_file():
        problem = "has no results.csv or metrics.csv" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}; give the --out folder of a run or sweep, or a CSV")
    # Read the status first, so that a run which ends meanwhile is not taken as done too early.
    status, run = read_status(path), _read(path / "metrics.csv")
    return replace(run, rows=run.rows.assign(status=status if status in STATUSES else "pending"))


def _typed(cells: pd.DataFrame, name: str) -> Results:
    columns = list(cells.columns)
    if not {"seed", "status"} <= set(columns) and not set(columns) & set(METRICS):
        raise InputError(f"{name} is not a table of results; {_LAYOUT}")
    if ("seed" in columns) != ("status" in columns):
        raise InputError(f"{name} has only one of the columns seed and status; {_LAYOUT}")
    swept = columns[columns.index("seed") : columns.index("status")] if "seed" in columns else []
    others = [column for column in columns if column not in _IDENTITY]
    # Joining two sweeps with pandas.concat moves the second one's keys behind the metrics.
    keys = [column for column in others if column in swept or "." in column]
    metrics = [column for column in others if column not in keys and _is_metric(cells[column])]
    rows = cells.reindex(columns=["point", "label", "seed", *keys], fill_value="").apply(texts)
    for key in keys:
        check_settings(rows[key])
    rows[["seed", *keys]] = rows[["seed", *keys]].map(setting)
    rows["status"] = statuses(texts(cells["status"])) if "status" in columns else "done"
    rows = rows.assign(**{metric: numbers(cells[metric]) for metric in metrics})
    if "point" in columns and "round" in metrics:
        _check_whole(rows, ["point", "label", "seed", *keys, "status"])
    if TUNED in columns:
        rows = tuning.without_choices(rows, keys, texts(cells[TUNED]))
    return Results(rows, ("label", *keys), tuple(metrics))


def _check_whole(rows: pd.DataFrame, identity: list[str]) -> None:
    """Refuse a run that an edited cell has cut in two: its first part would pass for a result."""
    starts = rows.groupby(identity)["round"].transform("min")
    late = rows.index[starts > rows.groupby("point")["round"].transform("min")]
    if len(late):
        row = rows.loc[late[0]]
        first = rows[rows["point"] == row["point"]].sort_values("round").iloc[0]
        key = next(key for key in identity if row[key] != first[key])
        raise InputError(
            f"{late[0]} differs in {key} from its point's first row, with {row[key]!r} for "
            f"{first[key]!r}; make them agree"
        )


def statuses(cells: pd.Series) -> pd.Series:
    """Convert a column of cells to `STATUSES`, and refuse any other value."""
    unknown = cells[~cells.str.lower().isin(STATUSES)]
    if len(unknown):
        status = unknown.iloc[0]
        raise InputError(f"{unknown.index[0]}: status is {status!r}; {suggest(status, STATUSES)}")
    return cells.str.lower()


def _is_metric(column: pd.Series) -> bool:
    return column.name in METRICS or any(
        number(str(cell)) is not None for cell in column.dropna() if cell != ""
    )


def _names(sources: Sequence[Source]) -> list[str]:
    """Return the shortest endings of the sources' paths that tell them apart."""
    paths = [
        Path(f"table {index + 1}") if isinstance(source, pd.DataFrame) else Path(source).resolve()
        for index, source in enumerate(sources)
    ]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            return names
    raise InputError(f"{max(paths, key=paths.count)} is given twice; give each source once")
