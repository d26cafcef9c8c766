"""Wen, Xing and Simeone, "Pre-Training and Personalized Fine-Tuning via Over-the-Air Federated
Meta-Learning: Convergence-Generalization Trade-Offs" (2024)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from otaflsim.core.settings import Table
from otaflsim.experiments import overrides
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.kinds import Recipe

if TYPE_CHECKING:
    import pandas as pd

_GAP = "Generalisation gap"
_AIR, _IDEAL = {"link.scheme": "analog", "link.debias": True}, {"link.scheme": "ideal"}
_MAML, _FEDSGD = {"algorithm.name": "maml"}, {"algorithm.name": "fedsgd"}
_CASES: list[Table] = [
    {"label": "MAML, over the air", **_MAML, **_AIR},
    {"label": "MAML, ideal", **_MAML, **_IDEAL},
    {"label": "FedSGD, over the air", **_FEDSGD, **_AIR},
    {"label": "FedSGD, ideal", **_FEDSGD, **_IDEAL},
]


def _at_equal_work(config: Table) -> Table:
    """Make FedSGD's batch as large as MAML's two, and let the ideal link send every entry."""
    if config["algorithm.name"] == "fedsgd" and config["algorithm.batch_size"] != "full":
        config = config | {"algorithm.batch_size": 2 * config["algorithm.batch_size"]}
    if config["link.scheme"] != "ideal":
        return config
    return overrides.override(config, {"link.compressor": False, "link.error_feedback": False})


def _with_gap(results: pd.DataFrame, config: Table) -> pd.DataFrame:
    """Add the gap from the training loss to new clients' test loss. MAML adapts for both."""
    return results.assign(**{_GAP: results["test_loss_new"] - results["loss"]})


_CONFIG = {
    "rounds": 60,
    "eval_every": 20,
    "chunk_size": 10,
    "data.name": "mnist5k",
    "data.partition": "classes",
    "data.classes_per_client": 5,
    "data.clients": 40,
    "data.new_clients": 30,
    "model.name": "mlp",
    "model.hidden": [16],
    "algorithm.batch_size": 16,
    "algorithm.adapt_samples": 16,
    "link.fidelity": "symbol",
    "link.compressor.name": "projection",
    "link.compressor.recovery": "sparse",
    "link.compressor.fraction": 0.04,
    "link.compressor.measurements": 0.4,
    "link.error_feedback": True,
    "sweep.seed": [0, 1, 2],
    "sweep.link.snr_db": [-20, -10, 10],
    "sweep.cases": _CASES,
}
_QUICK = {"rounds": 2, "data.new_clients": 15, "sweep.seed": [0], "sweep.link.snr_db": [10]}
# All links share the steps with which the ideal link had the best mean validation accuracy in the
# first recipe, so that only the link moves the gap.
# The training loss is a mean since the last score, so scores are close together.
_SAME_STEPS = {"algorithm.alpha": 0.1, "algorithm.beta": 0.3, "eval_every": 5}
_LOSSES = ("loss", "test_loss_new", _GAP)

RECIPES: list[Recipe] = [
    Comparison(
        "wen2024-accuracy",
        "Over-the-air meta-learning with sparsification, judged on new clients",
        _CONFIG | {"tune.algorithm.alpha": [0.01, 0.03, 0.1], "tune.algorithm.beta": [0.1, 0.3, 1]},
        _QUICK,
        {"": [{"x": "link.snr_db", "value": "accuracy_new", "unit": "percent"}]},
        completed=_at_equal_work,
    ),
    Comparison(
        "wen2024-gap",
        "Its training loss and its generalisation gap, against the SNR",
        _CONFIG | _SAME_STEPS | {"sweep.cases": _CASES[:2]},
        _QUICK,
        {"": [{"x": "link.snr_db", "value": value, "log": "none"} for value in _LOSSES]},
        completed=_at_equal_work,
        derived=_with_gap,
    ),
]
