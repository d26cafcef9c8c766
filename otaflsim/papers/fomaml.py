"""The experiments of Li, Chen and Yang, "First-order Personalized Federated Meta-Learning via
Over-the-Air Computations", with tuned step sizes and with the controls that the paper lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.kinds import Outcome, Recipe
from otaflsim.papers.request import Request

# The 50 clients, their skew, α and the fading are the defaults, and the paper's. It has no network.
_COMMON = {
    "rounds": 300,
    "eval_every": 300,
    "data.name": "emnist",
    "data.split": "bymerge-test",
    "model.name": "mlp",
    "model.hidden": [64],
    "link.snr_db": 0,
    "tune.algorithm.beta": [0.03, 0.1, 0.3],
    "sweep.seed": [0, 1, 2],
}
_QUICK = {"rounds": 6, "eval_every": 3, "sweep.seed": [0, 1]}
# A larger inner step suits a larger outer one.
_INNER = {"tune.algorithm.alpha": [0.01, 0.03, 0.1], "tune.algorithm.beta": [0.1, 0.3, 1]}
_PERCENT = {"unit": "percent"}

# Each method takes 3,200 gradient samples a round. Training alone takes them five clients a round.
_METHODS: list[Table] = [
    {"label": "OTA-FOMAML"},
    {"label": "OTA-MAML", "algorithm.name": "maml"},
    {"label": "FedSGD, then adapted", "algorithm.name": "fedsgd", "algorithm.batch_size": 64},
    {
        "label": "Training alone",
        "algorithm.name": "local",
        "algorithm.local_steps": 10,
        "link.scheme": "ideal",
        "tune.algorithm.alpha": False,
        "tune.algorithm.beta": False,
        "tune.algorithm.learning_rate": [0.003, 0.01, 0.03],
    },
]


def _recipe(
    name: str,
    description: str,
    changes: Table,
    figures: Mapping[str, Sequence[Mapping[str, Any]]],
    quick: Table | None = None,
) -> Comparison:
    swept = {key.removeprefix("sweep.") for key in changes}
    swept |= {"link.snr_db"} if "link.sigma_g" in swept else set()
    config = {key: value for key, value in _COMMON.items() if key not in swept} | changes
    return Comparison(f"fomaml-{name}", description, config, _QUICK | (quick or {}), figures)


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


def _compressed(name: str, fraction: float, **keys: object) -> Table:
    table = {"name": name, "fraction": fraction, **keys}
    return {f"link.compressor.{key}": value for key, value in table.items()}


# Under fdma a client radiates for the whole round at its full power, as it may over the air.
_DIGITAL = {"link.scheme": "digital", "link.access": "fdma"}
_EDEN = _DIGITAL | {"link.quantiser": "eden", "link.bits": 2}
# EDEN pads a message to a power of two, so these fractions keep just under 256 and 32 entries.
_LINKS: list[Table] = [
    {"label": "Analog"},
    {"label": "Analog, rand-k 10%", **_compressed("rand-k", 0.1)},
    {"label": "Analog, projection 10%", **_compressed("projection", 0.01, measurements=0.1)},
    {"label": "Digital, 4 bit", **_DIGITAL, "link.bits": 4},
    {"label": "Digital, top-k 1%", **_EDEN, **_compressed("top-k", 0.0095)},
    {"label": "Digital, top-k 0.1%", **_EDEN, **_compressed("top-k", 0.0011)},
    {"label": "Ideal", "link.scheme": "ideal"},
]
_RADIOS = [f"label={case['label']}" for case in _LINKS[:-1]]
_BY_SNR = {"column": "link.snr_db", "where": _RADIOS, "log": "x", "width": "page"}
_FADING = {"link.channel.name": "nakagami", "link.fidelity": "symbol", "link.sigma_g": 0.1}

RECIPES: list[Recipe] = [
    _recipe(
        "fig2",
        "Analog against digital, both compressed and tuned, by round, airtime and energy",
        {"rounds": 200, "eval_every": 10, "model.hidden": [32]}
        | {"sweep.link.snr_db": [-10, 0, 20], "sweep.cases": _LINKS},
        {"": [{"x": "round", "where": ["link.snr_db=0"], **_PERCENT}]}
        | {
            f"-{name}": [{"x": cost, **_BY_SNR, **_PERCENT}]
            for name, cost in (("airtime", "airtime_seconds"), ("energy", "energy"))
        },
        {"rounds": 2, "eval_every": 1, "sweep.link.snr_db": [0]},
    ),
    _recipe(
        "fig3",
        "FOMAML against MAML, with adapted FedSGD and training alone",
        _INNER | {"rounds": 600, "eval_every": 100, "sweep.cases": _METHODS},
        {"": [_PERCENT]},
    ),
    _recipe(
        "fig4",
        "Their accuracy against the time and the energy of computing and sending",
        _INNER
        | {"rounds": 2000, "stop_at.elapsed_seconds": 120, "eval_every": 20, "devices": {}}
        | {"algorithm.adapt_samples": 128}
        | {
            "sweep.cases": [
                {"label": "FOMAML"},
                {"label": "MAML", "algorithm.name": "maml", "eval_every": 10},
                {"label": "FedSGD, then adapted", "algorithm.name": "fedsgd", "eval_every": 40},
            ]
        },
        {"": [{"x": cost, **_PERCENT} for cost in ("elapsed_seconds", "total_energy")]},
        {"rounds": 2000, "stop_at.elapsed_seconds": 3},
    ),
    _recipe(
        "fig5",
        "The inner step size",
        {"eval_every": 50, "sweep.algorithm.alpha": [0.001, 0.01, 0.05]},
        {"": [_PERCENT]},
    ),
    _recipe(
        "fig6",
        "The skew of the data",
        _INNER | {"eval_every": 50, "sweep.data.concentration": [0.1, 1, 10]},
        {"": [_PERCENT]},
    ),
    _recipe(
        "fading",
        "Remark 3: accuracy over the mean and the spread of the fading",
        _FADING | {"sweep.link.channel.mu_h": [0.5, 1, 2], "sweep.link.channel.sigma_h": [0, 1, 2]},
        {"": [{"x": "link.channel.mu_h", "y": "link.channel.sigma_h", **_PERCENT}]},
    ),
    _recipe(
        "noise",
        "Remark 3: accuracy against the noise",
        {"sweep.link.sigma_g": [0.001, 0.01, 0.03, 0.1]},
        {"": [{"x": "link.sigma_g", "log": "x", **_PERCENT}]},
    ),
    _recipe(
        "clients",
        "Remark 3: the number of clients in a round, at equal SNR",
        {"tune.algorithm.beta": [0.01, 0.03, 0.1], "link.snr_db": -20}
        | {"sweep.clients_per_round": [2, 5, 10]},
        {"": [{"x": "clients_per_round", **_PERCENT}]},
    ),
    _recipe(
        "crossover",
        "Where meta-learning helps: accuracy against the training samples of a client",
        _INNER | {"sweep.data.samples_per_client": [10, 50, 250, 1250], "sweep.cases": _METHODS},
        {"": [{"x": "data.samples_per_client", "log": "x", **_PERCENT}]},
        {"sweep.data.samples_per_client": [10, 50]},
    ),
]
THEOREM = _Theorem("theorem1", "Both convergence bounds, on a problem with known constants")
