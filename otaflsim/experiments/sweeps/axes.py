"""Reads the axes and the cases of a ``[sweep]`` table, as changes to its base config."""

import itertools
from collections.abc import Mapping

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.experiments import overrides, tables
from otaflsim.experiments.sweeps.grids import grids_of, without_tune


def swept_keys(flat: Table) -> set[str]:
    """Return the keys that an axis or a case sets."""
    settings = [*itertools.chain(*axes_of(flat)), *(case for _, case in cases_of(flat))]
    return {key for setting in settings for key in setting}


def apply_assignments(flat: Table, changes: Table) -> Table:
    """Apply ``--set`` changes to a sweep, and refuse one that every point would override."""
    result = overrides.assign(flat, changes)
    on_axes = {key: v for axis in axes_of(result) for value in axis for key, v in value.items()}
    cases = [case for _, case in cases_of(result)]
    in_all_cases = set.intersection(*(set(without_tune(case)) for case in cases))
    remedy = "the sweep sets it at every point; change the axis, as in --set sweep.seed=[0,1]"
    refuse_clash(changes, on_axes | {key: cases[0][key] for key in in_all_cases}, remedy)
    tuned = [{grid.key for grid in grids_of(result, case)} for case in cases]
    for key in changes.keys() & set.union(*tuned):
        if all(key in own or key in case for own, case in zip(tuned, cases, strict=True)):
            raise InputError(
                f"{key}: this key is tuned, so a single value would be ignored; change its grid, "
                f"as in --set tune.{key}=[1,2]"
            )
    return result


def refuse_clash(changes: Table, taken: Table, problem: str) -> None:
    for key, value in changes.items():
        own = overrides.noise_keys({key: value})
        if key in taken or (own and overrides.noise_keys(taken) - own):
            raise InputError(f"{key}: {problem}")


def axes_of(flat: Table) -> list[list[Table]]:
    axes = []
    for key, values in flat.items():
        if key == "sweep" and values != {}:
            raise InputError("sweep: should be a table of axes, as in [sweep] seed = [0, 1]")
        if key.startswith("sweep.") and key != "sweep.cases":
            if not (isinstance(values, list | tuple) and values):
                raise InputError(f"{key}: an axis is a list of values, as in [0.1, 1]")
            axes.append([tables.flatten({key.removeprefix("sweep."): value}) for value in values])
    return axes


def cases_of(flat: Table) -> list[tuple[str, Table]]:
    if "sweep.cases" not in flat:
        return [("", {})]
    listed = flat["sweep.cases"]
    if not (listed and isinstance(listed, list) and all(isinstance(c, Mapping) for c in listed)):
        raise InputError("sweep.cases: should be a list of tables, each under [[sweep.cases]]")
    cases: dict[str, Table] = {}
    for number, case in enumerate(map(tables.flatten, listed), start=1):
        label = str(case.pop("label", "")).strip()
        if not label or label in cases:
            raise InputError(f"sweep.cases: case {number} needs a label that no other case has")
        cases[label] = case
    return list(cases.items())
