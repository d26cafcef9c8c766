"""Finds out whether runs measure their energy in joules, and whether it is meaningful."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from otaflsim.core.errors import warn
from otaflsim.figures.cells import Source
from otaflsim.figures.chart import Chart
from otaflsim.figures.folders import read_identity
from otaflsim.figures.results import POINT_NAME, Results

_NOISE, _POWER = "link.sigma_g", "link.power.tx_dbm"
# Maps a config key to the entry of a DataFrame's ``attrs`` that lists the points which set it.
_ATTRS = {_NOISE: "fixed_sigma_g", _POWER: "true_power"}


def unit_of_energy(results: Results) -> str:
    """Return ``J`` if every run that spends energy sets ``link.power``, or else an empty string.

    Without that table, the transmit power has no physical scale.
    """
    has_power = _spenders_with(_POWER, results)
    return "J" if has_power and all(has_power) else ""


def warn_of_fixed_noise(charts: Sequence[Chart], results: Results | None = None) -> None:
    """Warn if a chart shows the energy of runs with a fixed ``link.sigma_g``.

    ``results`` are the runs that the charts show. They are None for charts redrawn from a CSV.
    """
    charts = [chart for chart in charts if chart.shows_energy]
    if not charts:
        return
    if results is None:
        is_fixed = any(any(_stated(_NOISE, chart.rows)) for chart in charts)
    else:
        is_fixed = any(_spenders_with(_NOISE, results))
    if is_fixed:
        warn(
            f"energy says nothing about transmit power under a fixed {_NOISE}, since that noise "
            "ignores the clients' transmit power; set link.snr_db in its place"
        )


def _spenders_with(key: str, results: Results) -> list[bool]:
    """Return, for each run that spends energy, whether it sets ``key``."""
    # A run that spends no energy, as over the ideal link, may have the key without using it.
    runs = results.rows[results.rows["energy"] > 0].drop_duplicates("point")
    return [
        has_key
        for name, source in results.sources.items()
        for has_key in _recorded(key, source, runs[runs["source"] == name])
    ]


def _stated(key: str, runs: pd.DataFrame) -> list[bool]:
    return list(runs[key] != "") if key in runs else [False] * len(runs)


def _recorded(key: str, source: Source, runs: pd.DataFrame) -> Iterator[bool]:
    """Yield whether each run of one source sets ``key``, using the best record available."""
    if isinstance(source, pd.DataFrame):
        named = source.attrs.get(_ATTRS[key])
        yield from _stated(key, runs) if named is None else runs[POINT_NAME].isin(map(str, named))
        return
    path = Path(source)
    # Only these two files belong to their folder. Any other file may just happen to lie there.
    folder = path.parent if path.name in ("results.csv", "metrics.csv") else path
    shared = read_identity(folder).get(key) not in (None, "None", "(varies)")
    points = {point.name: point for point in folder.glob("points/*")}
    for name, stated in zip(runs[POINT_NAME], _stated(key, runs), strict=True):
        identity = read_identity(points[name]) if name in points else {}
        yield identity.get(key, "None") != "None" if identity else shared or stated
