"""The tables of a sweep: its runs' metrics, and its candidates' validation scores."""

import json
from collections.abc import Sequence

import pandas as pd

from otaflsim.core.settings import Table
from otaflsim.experiments import tables
from otaflsim.experiments.sweeps.jobs import Job
from otaflsim.experiments.sweeps.tuning import Search, headline_of


def results(searches: Sequence[Search]) -> pd.DataFrame:
    """Each chosen run's rows, behind its folder's name, label, seed, swept values and status."""
    keys, is_tuned = _keys(searches), any(search.is_tuned for search in searches)
    rows, shown = [], []
    for search in searches:
        chosen, tried = search.chosen(), search.tried()
        head = _head(job := chosen or search.jobs[0], keys)
        if not chosen:
            head |= dict.fromkeys(head.keys() & tried.keys())
        if is_tuned:
            named = {k if k in head else tables.other_spelling(k): v for k, v in tried.items()}
            head["tuned"] = json.dumps(named, ensure_ascii=False, default=str) if named else None
        head["status"] = search.status()
        metrics = chosen.folder.metrics().to_dict("records") if chosen else []
        rows += [head | row for row in metrics or [{}]]
        shown.append(job)
    table = pd.DataFrame(rows)
    # `plot` reads from these what a point's energy means, which no column need show.
    for name, key in (("fixed_sigma_g", "link.sigma_g"), ("true_power", "link.power.tx_dbm")):
        table.attrs[name] = [job.folder.path.name for job in shown if key in job.identity]
    return table


def candidates(searches: Sequence[Search]) -> pd.DataFrame:
    """A row for each candidate of a tuned crossing, with its validation score and no test score."""
    keys, rows = _keys(searches), []
    for search in (search for search in searches if search.is_tuned):
        winner = search.chosen() if search.status() == "done" else None
        for job in search.jobs:
            score = {f"{headline_of(job)}_validation": search.score(job)}
            outcome = {"status": job.status(), **score, "chosen": int(job is winner)}
            rows.append(_head(job, keys) | outcome)
    return pd.DataFrame(rows)


def _keys(searches: Sequence[Search]) -> list[str]:
    jobs = (job for search in searches for job in search.given)
    keys = dict.fromkeys(key for job in jobs for key in job.point.changes if key != "seed")
    for table in keys.keys() & tables.BARE_NAMES:  # one column for both spellings
        keys.pop(f"{table}.name", None)
    return list(keys)


def _head(job: Job, keys: list[str]) -> Table:
    config = job.point.config
    values = job.point.changes | tables.read(config)
    head = {"point": job.folder.path.name, "label": job.point.label, "seed": config.seed}
    for key in keys:
        value = values.get(key, values.get(tables.other_spelling(key)))
        head[key] = str(value) if isinstance(value, list | dict) else value
    return head
