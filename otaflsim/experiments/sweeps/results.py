"""Builds the tables of a sweep: its runs' metrics, and its candidates' validation scores."""

import json
from collections.abc import Mapping, Sequence

import pandas as pd

from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.sweeps.jobs import Job
from otaflsim.experiments.sweeps.tuning import Search, headline_of, shortfall


def results(searches: Sequence[Search]) -> pd.DataFrame:
    """Build ``results.csv`` from the metrics of each chosen run.

    Each row starts with the run's folder name, label, seed, swept values and status.
    """
    keys, is_tuned = _keys(searches), any(search.is_tuned for search in searches)
    rows, shown = [], []
    for search in searches:
        chosen = search.chosen()
        shown.append(job := chosen or search.jobs[0])
        head = _head(job, keys, _keys_following_choice(search, keys))
        tried = {_column(key, keys): [*map(_choice, own)] for key, own in search.tried().items()}
        if not chosen:
            head |= dict.fromkeys(tried)
        if is_tuned:
            head["tuned"] = json.dumps(tried, ensure_ascii=False, default=str) if tried else None
        head["status"] = search.status()
        metrics = chosen.folder.metrics().to_dict("records") if chosen else []
        rows += [head | row for row in metrics or [{}]]
    table = pd.DataFrame(rows)
    # These attributes tell `plot` what a point's energy means, even if no column shows it.
    for name, key in (("fixed_sigma_g", "link.sigma_g"), ("true_power", "link.power.tx_dbm")):
        table.attrs[name] = [job.folder.path.name for job in shown if key in job.identity]
    return table


def candidates(searches: Sequence[Search]) -> pd.DataFrame:
    """Build ``tuning.csv``, with each candidate's validation score and no test score."""
    keys, rows = _keys(searches), []
    for search in (search for search in searches if search.is_tuned):
        winner, following = search.chosen(), _keys_following_choice(search, keys)
        for job in search.jobs:
            score = {f"{headline_of(job)}_validation": search.score(job)}
            row = {"status": job.status(), **score, "chosen": int(job is winner)}
            if job.point.work.length["stop_at"]:
                row["out_of_rounds"] = int(bool(shortfall(job)))
            rows.append(_head(job, keys, following) | row)
    return pd.DataFrame(rows)


def _keys(searches: Sequence[Search]) -> list[str]:
    crossings = (search.crossing for search in searches)
    named = ([*own.case, *own.on_axes, *(grid.key for grid in own.grids)] for own in crossings)
    keys = dict.fromkeys(key for own in named for key in own if key != "seed")
    for table in keys.keys() & tables.BARE_NAMES:  # one column for both spellings
        keys.pop(f"{table}.name", None)
    return list(keys)


def _column(key: str, keys: list[str]) -> str:
    return key if key in keys else tables.other_spelling(key)


def _keys_following_choice(search: Search, keys: list[str]) -> list[str]:
    """List the keys that change along with the tuned values.

    Their cells are left empty, because different values would split the seeds into several series.
    """
    first, *others = (_cells(job, keys) for job in search.given) if search.is_tuned else [{}]
    return [key for key in first if any(other[key] != first[key] for other in others)]


def _head(job: Job, keys: list[str], following: list[str]) -> Table:
    cells = _cells(job, keys) | dict.fromkeys(following)
    point = job.point
    grids = point.crossing.grids if point.crossing else ()
    for grid, value in zip(grids, point.choice, strict=True):
        cells[_column(grid.key, keys)] = _cell(_choice(value))
    return {"point": job.folder.path.name, "label": point.label, "seed": point.config.seed} | cells


def _cells(job: Job, keys: list[str]) -> Table:
    values = job.point.changes | tables.read(job.point.config)
    return {key: _cell(values.get(key, values.get(tables.other_spelling(key)))) for key in keys}


def _cell(value: object) -> object:
    return str(value) if isinstance(value, list | dict) else value


def _choice(value: object) -> object:
    """Return a grid's value for a cell. A table becomes text: ``(name = sgd, momentum = 0.9)``."""
    if not isinstance(value, Mapping):
        return value
    return f"({', '.join(f'{key} = {own}' for key, own in value.items()) or 'defaults'})"
