"""Sery, Shlezinger, Cohen and Eldar, "Over-the-Air Federated Learning from Heterogeneous Data"
(2021): COTAF's time-varying scale, on a linear regression."""

from __future__ import annotations

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.core.settings import Table
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.kinds import Recipe


def least_squares() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Draw noisy training samples of a linear map, and label test samples by the best fit.

    So ``test_nmse`` is the distance to the optimum of the loss over all these samples. Holding out
    a twentieth for validation moves the optimum, which puts a floor of about 10⁻⁵ under it.
    """
    rng, samples, features = Key(0).child("least squares").numpy(), 4000, 90
    x, x_test = rng.standard_normal((samples, features)), rng.standard_normal((1000, features))
    y = x @ rng.standard_normal(features) / np.sqrt(features) + 0.1 * rng.standard_normal(samples)
    fit = np.linalg.lstsq(np.c_[x, np.ones(samples)], y)[0]
    return x, y, x_test, x_test @ fit[:-1] + fit[-1]


_AIR = {"link.scheme": "cotaf", "link.threshold": 1}
_Y = "NMSE from the least-squares fit"
# Only the rival is tuned. The other two end so near the optimum that noisy validation labels cannot
# rank their steps. They take the step of the analysis of local SGD, 4/(16L + μt) after t steps,
# where the loss's curvature lies between μ = 1.45 and L = 2.67. That decay would harm the rival:
# under a fixed scale, a smaller step corrects less of the same noise.
_DECAY = {"algorithm.schedule.name": "inverse-time", "algorithm.schedule.rounds": 7.4}
_STEPS = {"algorithm.learning_rate": [0.003, 0.01, 0.03]}
_CASES: list[Table] = [
    {"label": "Time-varying scale", **_AIR, **_DECAY, "link.scaling": "largest"},
    {"label": "Fixed scale", **_AIR, "link.scaling": "first-round", "tune": _STEPS},
    {"label": "Ideal", **_DECAY, "link.scheme": "ideal"},
]

RECIPES: list[Recipe] = [
    Comparison(
        "sery2021",
        "COTAF's time-varying scale against a fixed one, on a linear regression",
        {
            "rounds": 100,
            "eval_every": 5,
            "chunk_size": 20,
            "clients_per_round": 20,
            "objective": "regression",
            "data.loader": f"{__name__}:{least_squares.__name__}",
            "data.partition": "iid",
            "data.clients": 20,
            "data.validation_fraction": 0.05,
            "model.name": "mlp",
            "model.hidden": [],
            "algorithm.name": "fedavg",
            "algorithm.weighting": "uniform",
            "algorithm.local_steps": 4,
            "algorithm.batch_size": 32,
            "algorithm.learning_rate": 0.094,
            "algorithm.momentum": 0,
            "link.fidelity": "symbol",
            "link.channel.name": "constant",
            "sweep.seed": [0, 1, 2],
            "sweep.link.snr_db": [-6, 6],
            "sweep.cases": _CASES,
        },
        {"rounds": 10, "sweep.seed": [0], "sweep.link.snr_db": [-6]},
        {"": [{"x": "round", "value": "test_nmse", "log": "y", "ylabel": _Y}]},
    )
]
