"""Zhu, Wang and Huang, "Broadband Analog Aggregation for Low-Latency Federated Edge Learning"
(2020): its latency against OFDMA, and its scheduling of the cell's interior."""

from __future__ import annotations

from typing import TYPE_CHECKING

from otaflsim.core.lazy import np
from otaflsim.core.settings import Table
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.kinds import Recipe

if TYPE_CHECKING:
    import pandas as pd

_RATIO, _SNR, _SHARE = "Latency ratio", "Receive SNR (dB)", "Share of the data"
_NOISE = "Noise power in the mean"
_CLIENTS, _RADIUS = "updates.clients", "link.scheduling.radius_m"

_CELL = {
    "link.cell.radius_m": 100,
    "link.cell.min_distance_m": 1,
    "link.channel.name": "multipath",
    "link.channel.taps": 64,
    "link.waveform.block": 64,
    "link.fidelity": "symbol",
}
# 0.1 W over 1,000 subchannels, a path gain of 100⁻³, and −80 dBm of noise on each.
_EDGE_SNR_DB = 10
_ANALOG = {"label": "Analog", "link.scheme": "inversion"}
_OFDMA = {"link.scheme": "digital", "link.access": "fdma"}
_INTERIOR = {"link.scheduling.name": "cell-interior"}


def _with_latency_ratio(results: pd.DataFrame, config: Table) -> pd.DataFrame:
    """Add the ratio of each run's channel uses to the first case's, at equal seed and axes."""
    place = list(results.loc[:, "seed":"status"].columns.drop("status"))
    runs = results.groupby(place, dropna=False)["channel_uses"]
    first = runs.transform(lambda uses: uses.iloc[0])
    return results.assign(**{_RATIO: results["channel_uses"] / first})


def _with_receive_snr(results: pd.DataFrame, config: Table) -> pd.DataFrame:
    """Add one client's SNR at the server. In these runs, ``mse`` consists of noise alone."""
    share = results.get("participation", 1.0)
    clients = results[_CLIENTS].astype(float) if _CLIENTS in results else config[_CLIENTS]
    heard = clients * share * (1 - results["truncated"])
    snr_db = -10 * np.log10(results["mse"] * heard**2)
    return results.assign(**{_SNR: snr_db, _SHARE: share, _NOISE: results["mse"]})


_LATENCY = Comparison(
    "zhu2020-latency",
    "The latency of OFDMA over that of analog aggregation, against the clients",
    _CELL
    | {
        "rounds": 2,
        "updates.size": 16_000,
        "link.snr_db": _EDGE_SNR_DB,
        "sweep.seed": [0, 1, 2, 3, 4],
        f"sweep.{_CLIENTS}": [10, 20, 50, 100, 200],
        "sweep.cases": [
            # One entry to a channel use, at a scale that all know, so nobody reports a level.
            _ANALOG | {"link.packing": "real", "link.scaling": 1},
            {"label": "OFDMA, 16 bit, uncoded QAM", **_OFDMA, "link.bits": 16, "link.ber": 1e-3},
            {"label": "OFDMA, 4 bit, at capacity", **_OFDMA, "link.bits": 4},
        ],
    },
    {"updates.size": 640, "sweep.seed": [0], f"sweep.{_CLIENTS}": [10, 40]},
    {"": [{"x": _CLIENTS, "value": value, "log": "xy"} for value in (_RATIO, "mse")]},
    derived=_with_latency_ratio,
)
_TRADE = Comparison(
    "zhu2020-snr",
    "The receive SNR and the share of the data, against the scheduling radius",
    _CELL
    | _INTERIOR
    | {
        "rounds": 4,
        _CLIENTS: 200,
        "updates.size": 1024,
        "link.snr_db": _EDGE_SNR_DB,
        "sweep.seed": [0, 1, 2, 3, 4],
        "sweep.link.cell.exponent": [3, 5],
        f"sweep.{_RADIUS}": [20, 30, 50, 70, 100],
        # The link is scaled for entries of unit power and sends next to nothing: it hears noise.
        "sweep.cases": [_ANALOG | {"link.scaling": 1, "updates.scale": 1e-9}],
    },
    {"sweep.seed": [0], "sweep.link.cell.exponent": [3], f"sweep.{_RADIUS}": [30, 100]},
    {
        "": [
            {"x": _RADIUS, "value": _SNR, "log": "none"},
            {"x": _RADIUS, "value": _SHARE, "log": "none"},
            {"x": _RADIUS, "value": _NOISE, "log": "y"},
        ]
    },
    derived=_with_receive_snr,
)
_ACCURACY = Comparison(
    "zhu2020-accuracy",
    "Accuracy against the scheduling radius",
    _CELL
    | _INTERIOR
    | {
        "rounds": 30,
        "eval_every": 30,
        "chunk_size": 50,
        "data.name": "mnist5k",
        "data.partition": "shards",
        "data.clients": 200,
        "model.name": "mlp",
        "model.hidden": [],
        "algorithm.name": "fedsgd",
        "algorithm.alpha": 0,
        "algorithm.batch_size": "full",
        "tune.algorithm.beta": [0.03, 0.1, 0.3],
        "sweep.seed": [0, 1, 2],
        "sweep.link.snr_db": [_EDGE_SNR_DB, -40],
        f"sweep.{_RADIUS}": [20, 40, 70, 100],
        "sweep.cases": [_ANALOG, {"label": "Ideal", "link.scheme": "ideal"}],
    },
    {"rounds": 2, "sweep.seed": [0], "sweep.link.snr_db": [_EDGE_SNR_DB], f"sweep.{_RADIUS}": [70]},
    {"": [{"x": _RADIUS, "value": "accuracy", "unit": "percent"}]},
)

RECIPES: list[Recipe] = [_LATENCY, _TRADE, _ACCURACY]
