"""The experiments of Li, Chen and Yang, "First-order Personalized Federated Meta-Learning via
Over-the-Air Computations". The defaults are that paper's settings, at an SNR of 20 dB."""

from dataclasses import dataclass
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.papers.kinds import Outcome, Plots, Recipe
from otaflsim.papers.request import Request

_PAPER = {"data.name": "emnist", "rounds": 300, "eval_every": 30, "sweep.seed": [0, 1, 2]}
_QUICK = {"rounds": 10, "eval_every": 5}

_LINKS = [
    {"label": "Analog"},
    {"label": "Digital, 8 bit", "link.scheme": "digital", "link.bits": 8},
    {"label": "Ideal", "link.scheme": "ideal"},
]
_ORDERS = [{"label": "FOMAML"}, {"label": "MAML", "algorithm.name": "maml"}]


def _plots(name: str, description: str, changes: Table, **plots: dict[str, Any]) -> Plots:
    endings = {"" if key == "main" else f"-{key}": options for key, options in plots.items()}
    return Plots(f"fomaml-{name}", description, _PAPER | changes, _QUICK, endings or {"": {}})


@dataclass(frozen=True)
class _Theorem(Recipe):
    def make(self, request: Request) -> Outcome:
        from otaflsim.papers.bound_study import run_study

        self.refuse_cells(request)
        if request.changes or request.data:
            raise InputError(
                f"{self.name} studies a fixed problem, and takes neither --set nor --data; "
                "edit a copy of channels/convergence_bound.py instead"
            )
        out = request.out / "theorem1-quick" if request.quick else request.out
        run_study(out, quick=request.quick)
        return Outcome([out / "theorem1.png", out / "theorem1.pdf"])


RECIPES: list[Recipe] = [
    _plots(
        "fig2",
        "Analog against digital, by round and by airtime",
        {"sweep.cases": _LINKS},
        main={},
        airtime={"x": "airtime_seconds"},
    ),
    _plots(
        "fig3",
        "FOMAML against MAML, with and without the norm layers",
        {"sweep.cases": _ORDERS, "sweep.model.norm": ["group", "none"]},
        main={},
        unadapted={"value": "accuracy_unadapted"},
    ),
    _plots(
        "fig4",
        "Their running time; run it on an idle machine",
        {"sweep.cases": _ORDERS},
        main={"kind": "bars", "value": "train_seconds"},
    ),
    _plots("fig5", "The inner step size", {"sweep.algorithm.alpha": [0.001, 0.01, 0.05]}),
    _plots("fig6", "The skew of the data", {"sweep.data.concentration": [0.1, 1, 10]}),
    _plots(
        "fading",
        "Remark 3: accuracy over the mean and the spread of the fading",
        {
            "rounds": 60,
            "eval_every": 60,
            "sweep.seed": [0, 1],
            "link.channel.name": "nakagami",
            "sweep.link.channel.mu_h": [0.5, 1, 2, 4],
            "sweep.link.channel.sigma_h": [0, 0.5, 1, 2],
        },
        main={"x": "link.channel.mu_h", "y": "link.channel.sigma_h", "value": "accuracy"},
    ),
    _plots(
        "noise",
        "Remark 3: accuracy against the noise",
        {"sweep.link.sigma_g": [0.001, 0.01, 0.03, 0.1, 0.3]},
        main={"x": "link.sigma_g"},
    ),
    _plots(
        "clients",
        "Remark 3: the number of clients in a round, at equal SNR",
        {"link.snr_db": -20, "sweep.clients_per_round": [2, 5, 10]},
    ),
]
THEOREM = _Theorem("theorem1", "Both convergence bounds, on a problem with known constants")
