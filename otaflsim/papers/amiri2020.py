"""Amiri and Gündüz, "Machine Learning at the Wireless Edge: Distributed Stochastic Gradient
Descent Over-the-Air" (2020): A-DSGD against D-DSGD and top-k on the same Gaussian channel."""

from __future__ import annotations

import math

from otaflsim.core.settings import Table
from otaflsim.experiments import overrides
from otaflsim.experiments.config import Config, parse_run
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.kinds import Recipe

_MEASUREMENTS = "link.compressor.measurements"


def _at_equal_budget(config: Table) -> Table:
    """Give a digital link the channel uses that the analog link's ``measurements`` take."""
    if config["link.scheme"] == "ideal":
        return overrides.override(config, {"link.compressor": False, "link.error_feedback": False})
    if config["link.scheme"] != "digital":
        return config
    uses = math.ceil(round(config[_MEASUREMENTS] * _entries(parse_run(config))) / 2)
    # D-DSGD's message is one mean, and the other rival's is quantised. The slot decides k.
    name = "top-k" if "link.quantiser" in config else "d-dsgd"
    sized = {"link.compressor.name": name, "link.compressor.fraction": 0.5, "link.slot_uses": uses}
    return {key: v for key, v in config.items() if not key.startswith("link.compressor.")} | sized


def _entries(config: Config) -> int:
    """Count the entries of a gradient."""
    from otaflsim.experiments.experiment import initial_model, load_data

    data = load_data(config)
    model = initial_model(config, data.train[0], data.classes, None)
    return sum(p.numel() for p in model.parameters() if p.requires_grad)


# Under fdma a client radiates for the whole slot, as it does over the air.
_DIGITAL = {"link.scheme": "digital", "link.access": "fdma"}

RECIPES: list[Recipe] = [
    Comparison(
        "amiri2020",
        "Analog compressed SGD against digital, at equal power and channel uses",
        {
            "rounds": 30,
            "eval_every": 30,
            "chunk_size": 25,
            "data.name": "mnist5k",
            "data.partition": "iid",
            "data.clients": 25,
            "model.name": "mlp",
            "model.hidden": [],
            "algorithm.name": "fedsgd",
            "algorithm.alpha": 0,
            "algorithm.batch_size": "full",
            "algorithm.optimizer.name": "adam",
            "link.fidelity": "symbol",
            "link.channel.name": "constant",
            "link.compressor.name": "projection",
            "link.compressor.recovery": "sparse",
            "link.error_feedback": True,
            "tune.algorithm.beta": [0.01, 0.03, 0.1],
            "sweep.seed": [0, 1, 2],
            "sweep.link.snr_db": [-5, 5, 20],
            f"sweep.{_MEASUREMENTS}": [0.1, 0.5],
            "sweep.cases": [
                {"label": "Analog", "link.scheme": "analog", "link.compressor.fraction": 0.05},
                {"label": "D-DSGD", **_DIGITAL},
                {"label": "Top-k", **_DIGITAL, "link.quantiser": "eden", "link.bits": 2},
                {"label": "Ideal", "link.scheme": "ideal"},
            ],
        },
        {
            "rounds": 2,
            "sweep.seed": [0],
            "sweep.link.snr_db": [0],
            f"sweep.{_MEASUREMENTS}": [0.5],
        },
        {"": [{"x": "link.snr_db", "value": "accuracy", "unit": "percent"}]},
        completed=_at_equal_budget,
    )
]
