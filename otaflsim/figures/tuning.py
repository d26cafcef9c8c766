"""Reads the column ``tuned`` of a tuned sweep's results, and describes the tuning in a caption."""

import json
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.figures import labels
from otaflsim.figures.cells import number, ordered, setting
from otaflsim.figures.display import Name, texts_of
from otaflsim.figures.labels import TUNED

Grids = dict[str, list[str]]
"""The values that one run tried, for each key that it tuned."""


@dataclass(frozen=True)
class Tuning:
    """One key, and the values over which some series tuned it."""

    key: str
    values: tuple[str, ...]
    series: tuple[tuple[Name, ...], ...]
    """The keys and values that name each series. An entry without any stands for all series."""
    is_uneven: bool
    """Whether some run tried only some of the values."""


def without_choices(rows: pd.DataFrame, keys: Sequence[str], cells: pd.Series) -> pd.DataFrame:
    """Replace each value that a seed chose by `TUNED`, so that the seeds count as repeats.

    ``cells`` is the column ``tuned``, which the returned rows keep.
    """
    grids = {}
    for place, cell in cells.drop_duplicates().items():
        try:
            grids[cell] = _grids(cell)
        except (TypeError, ValueError):
            raise InputError(
                f'{place}: tuned is {cell!r}; write JSON such as {{"algorithm.beta": [0.1, 0.3]}}, '
                "or leave the cell empty"
            ) from None
    chosen = {key: cells.isin([cell for cell in grids if key in grids[cell]]) for key in keys}
    chosen = {key: is_chosen for key, is_chosen in chosen.items() if is_chosen.any()}
    # A seed that has not chosen yet belongs with those of its setting that have.
    fixed = [rows[key] for key in ("label", *keys) if key not in chosen]
    for key, is_chosen in chosen.items():
        is_waiting = (rows["status"] == "pending") & (rows[key] == "")
        is_waiting &= is_chosen.groupby(fixed).transform("any")
        rows = rows.assign(**{key: rows[key].mask(is_chosen | is_waiting, TUNED)})
    return rows.assign(**{TUNED: cells})


def _grids(cell: str) -> Grids:
    parsed = json.loads(cell or "{}")
    if not isinstance(parsed, dict) or not all(isinstance(v, list) and v for v in parsed.values()):
        raise ValueError(cell)
    return {key: [setting(value) for value in values] for key, values in parsed.items()}


def summarise(rows: pd.DataFrame, keys: Sequence[str]) -> tuple[Tuning, ...]:
    """Summarise what these runs tuned, naming each series by as few ``keys`` as possible."""
    if TUNED not in rows:
        return ()
    runs = rows.drop_duplicates("point").fillna({TUNED: ""})
    runs = runs[(runs["status"] != "pending") | (runs[TUNED] != "")]
    keys = [key for key in keys if key not in ("seed", "status")]
    keys.sort(key=lambda key: (runs[key] == TUNED).any())  # the last are the first to be dropped
    keys = keys if "label" in keys else ["label", *keys]
    tried: dict[tuple[str, ...], list[Grids]] = {}
    for *place, cell in runs[[*keys, TUNED]].to_numpy():
        tried.setdefault(tuple(place), []).append(_grids(cell))
    found = []
    for key in dict.fromkeys(key for grids in tried.values() for grid in grids for key in grid):
        unions = {place: _union(grids, key) for place, grids in tried.items()}
        naming = _distinguishing_keys(unions)
        for values in dict.fromkeys(filter(None, unions.values())):
            places = [place for place in unions if unions[place] == values]
            series = dict.fromkeys(tuple((keys[at], p[at]) for at in naming) for p in places)
            is_uneven = any(set(g.get(key, ())) != set(values) for p in places for g in tried[p])
            found.append(Tuning(key, values, tuple(series), is_uneven))
    return tuple(found)


def _short(value: str) -> str:
    """Round a long computed number, such as one from ``logspace``, to four digits."""
    amount = number(value)
    return setting(float(f"{amount:.4g}")) if amount and len(value) > 12 else value


def _union(grids: list[Grids], key: str) -> tuple[str, ...]:
    values = [value for grid in grids for value in grid.get(key, ())]
    return tuple(ordered(pd.Series(values, dtype=object)))


def _distinguishing_keys(unions: dict[tuple[str, ...], tuple[str, ...]]) -> list[int]:
    """Return the indices of a set of keys that suffices to tell which values a place tried."""
    kept = list(range(len(next(iter(unions)))))
    for dropped in kept[::-1]:
        rest = [at for at in kept if at != dropped]
        pairs = {(tuple(place[at] for at in rest), values) for place, values in unions.items()}
        # A control such as the ideal link sets no SNR, so it needs its label to be named.
        is_name = bool(rest) and any(p[dropped] and not any(p[at] for at in rest) for p in unions)
        if len(pairs) == len(dict(pairs)) and not is_name:
            kept = rest
    return kept


def notes(
    tunings: Sequence[Tuning],
    name: Callable[[Sequence[str], Sequence[str]], str],
    escape: labels.Escape,
) -> list[str]:
    """Return sentences on what was tuned. ``name`` names a series from its keys and values."""
    sentences = []
    for tuning in tunings:
        subject = labels.title(tuning.key, escape)
        if names := [name(*zip(*series, strict=True)) for series in tuning.series if series]:
            subject = f"For {_joined(names)}, {labels.lower_first(subject)}"
        values = [labels.value_text(tuning.key, _short(value), escape) for value in tuning.values]
        sentences.append(f"{subject} was tuned over {_joined(values)}.")
    if tunings:
        uneven = ", and not every run tried every value" * any(one.is_uneven for one in tunings)
        sentences.append(f"Each seed chose on its own validation data{uneven}.")
    return sentences


def _joined(words: list[str]) -> str:
    *first, last = words
    comma = "; " if any("," in word for word in words) else ", "
    return f"{comma.join(first)} and {last}" if first else last


def to_cell(tunings: Sequence[Tuning]) -> str:
    """Return the tunings as JSON for a figure's CSV, or an empty string if nothing was tuned."""
    return json.dumps(list(map(astuple, tunings)), ensure_ascii=False) if tunings else ""


def from_cell(cell: str) -> tuple[Tuning, ...]:
    """Parse the output of `to_cell`. A damaged cell raises ValueError or TypeError."""
    found = []
    for key, (first, *values), series, is_uneven in json.loads(cell or "[]"):
        names = tuple(tuple((k, value) for k, value in texts_of(one, 2)) for one in series)
        found.append(Tuning(str(key), tuple(map(str, (first, *values))), names, bool(is_uneven)))
    return tuple(found)
