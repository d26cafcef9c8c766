"""Migrates the scores of formats 1 and 2, in which MetaVers and the baselines pooled accuracies.

Today an accuracy is the mean over clients, unless its name ends in ``_pooled``. A pooled score
moves to that name, and the mean takes its place where the run recorded one.
"""

import math
from collections.abc import Callable

import pandas as pd

from otaflsim.core.formats import FORMAT
from otaflsim.core.settings import Table
from otaflsim.experiments.store.migrate.old import Old

_POOLED = "_pooled"
_VALIDATION = "accuracy_validation"
_NEVER_POOLED = ("_mean", _POOLED, "_worst_decile", "_new")
_TOOK_MEANS = ("fomaml", "maml", "fedsgd")


def rows(stored: list[Table], manifest: Table) -> list[Table]:
    """Migrate the rows of the run that has this manifest. Migrating them again changes nothing."""
    format = manifest.get("format", FORMAT)
    if format == FORMAT:
        return stored
    were_pooled = _were_pooled(stored, Old(manifest.get("identity", {}), format))
    migrated = [_moved(row) if were_pooled else dict(row) for row in stored]
    best, selected = -math.inf, Table()
    for row in migrated:
        scores = (row.get(_VALIDATION + ending, math.nan) for ending in ("", _POOLED))
        for score in map(float, filter(_is_given, scores)):
            best, selected = (score, row) if score > best else (best, selected)
            for ending in ("", _POOLED):
                row[f"accuracy_selected{ending}"] = selected.get(f"accuracy{ending}", math.nan)
    return migrated


def table(stored: pd.DataFrame, manifest: Table) -> pd.DataFrame:
    """Migrate a run's ``metrics.csv``, whose cells may be numbers or text."""
    if manifest.get("format", FORMAT) == FORMAT:
        return stored
    migrated = pd.DataFrame(rows(stored.to_dict("records"), manifest), stored.index)
    return migrated.reindex(columns=list(dict.fromkeys([*stored, *migrated])))


def results(
    stored: pd.DataFrame, manifest: Table, identity_of: Callable[[str], Table]
) -> pd.DataFrame:
    """Migrate a sweep's ``results.csv``.

    ``identity_of`` returns a point's identity, which is empty if its folder is gone.
    """
    if manifest.get("format", FORMAT) == FORMAT or not {"point", "accuracy"} <= set(stored):
        return stored
    points = []
    for name, own in stored.groupby("point", sort=False):
        swept = {key: own[key].iloc[0] for key in own if "." in key}
        identity = identity_of(name) or manifest.get("identity", {}) | swept
        points.append(table(own, manifest | {"identity": identity}))
    return pd.concat(points).loc[stored.index]


def _were_pooled(stored: list[Table], old: Old) -> bool:
    scored = [row for row in stored if _is_given(row.get("accuracy"))]
    if not scored or _is_given(scored[0].get("accuracy_ci95")):  # trials on novel classes
        return False
    if not old.is_plug_in("algorithm"):
        return old.algorithm not in _TOOK_MEANS
    if both := [row for row in scored if _is_given(row.get("accuracy_mean"))]:
        return any(row["accuracy"] != row["accuracy_mean"] for row in both)
    return old.has("algorithm.momentum") or old.has("algorithm.shots")  # it derives from one


def _moved(row: Table) -> Table:
    moved = dict(row)
    for name in row:
        if name.startswith("accuracy") and not name.endswith(_NEVER_POOLED):
            pooled = moved.pop(name)
            if _is_given(pooled) and not _is_given(row.get(name + _POOLED)):
                moved[name + _POOLED] = pooled
    return moved | {"accuracy": row.get("accuracy_mean", math.nan)}


def _is_given(cell: object) -> bool:
    return bool(pd.notna(cell) and cell != "")
