"""Chen and Bozorgasl, "Resource-Element Energy Difference for Noncoherent Over-the-Air Federated
Learning" (2026): chip diversity on heterogeneous data."""

import math

from otaflsim.core.settings import Table
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.kinds import Recipe

_SNR = "link.snr_db"
_X = "Energy of an entry over the noise (dB)"
_CASES: list[Table] = [
    *({"label": f"REED, M = {m}", "link.scheme": "reed", "link.chips": m} for m in (1, 2, 4)),
    {"label": "Ideal", "link.scheme": "ideal"},
]


def _at_equal_energy(config: Table) -> Table:
    """Lower the SNR by 10·log₁₀(2M), since an entry's 2M symbols share its energy budget."""
    if "link.chips" not in config:
        return config
    return config | {_SNR: config[_SNR] - 10 * math.log10(2 * config["link.chips"])}


RECIPES: list[Recipe] = [
    Comparison(
        "chen2026",
        "REED with one, two and four chips at equal energy, on heterogeneous data",
        {
            "rounds": 30,
            "eval_every": 30,
            "chunk_size": 10,
            "clients_per_round": 10,
            "data.name": "mnist5k",
            "data.partition": "dirichlet",
            "data.concentration": 0.3,
            "data.clients": 10,
            "model.name": "mlp",
            "model.hidden": [],
            "algorithm.name": "fedavg",
            "algorithm.weighting": "uniform",
            "algorithm.local_steps": 5,
            "algorithm.batch_size": 64,
            "algorithm.momentum": 0,
            "algorithm.learning_rate": 0.05,
            "link.fidelity": "symbol",
            # As many taps as bins, so that the chips fade independently, as in the paper.
            "link.channel.name": "multipath",
            "link.channel.taps": 128,
            "link.waveform.block": 128,
            "sweep.seed": [0, 1, 2, 3, 4],
            f"sweep.{_SNR}": [-10, 0, 20],
            "sweep.cases": _CASES,
        },
        {"rounds": 2, "sweep.seed": [0], f"sweep.{_SNR}": [20]},
        {
            "": [
                {"x": _SNR, "value": "accuracy", "unit": "percent", "xlabel": _X},
                {"x": _SNR, "value": "nmse", "log": "y", "xlabel": _X},
            ]
        },
        completed=_at_equal_energy,
    )
]
