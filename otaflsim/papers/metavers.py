"""The tables of the MetaVers paper's supplement, and MetaVers over the air."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path

from otaflsim.core.settings import Table
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.papers.baselines import tuned
from otaflsim.papers.cells import Cells
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.embedding import Embedding
from otaflsim.papers.kinds import Recipe

_PUBLISHED = tomllib.loads(
    Path(__file__).with_name("metavers_published.toml").read_text(encoding="utf-8")
)
_SEEDS = [0, 21, 42]
_QUICK = {"rounds": 4, "eval_every": 4, "clients_per_round": 2}
# A trial run must still reach the triplet loss.
_QUICK_WARMUP = {"algorithm.warmup_rounds": 2}
_COMMON = {
    "rounds": 1000,
    "eval_every": 50,
    "patience": 11,
    "patience_counts": "drops",
    "algorithm.name": "metavers",
    "link.scheme": "ideal",
}


def _benchmark(data: str, clients: int, gamma: float, shots: int, queries: int) -> Table:
    return (
        _COMMON
        | {
            "data.name": data,
            "data.clients": clients,
            "data.partition": "classes",
            "data.classes_per_client": {"cifar10": 2, "cifar100": 10, "cinic10": 4}[data],
            "model.name": "lenet",
            "algorithm.gamma": gamma,
            "algorithm.shots": shots,
            "algorithm.queries": queries,
            "algorithm.weight_decay": 1e-3 if data == "cifar10" else 0.0,
        }
        | ({} if data == "cinic10" else {"data.validation_fraction": 0.2})
    )


_COLUMNS = {
    "CIFAR-10/50": _benchmark("cifar10", 50, 0.4, 20, 30),
    "CIFAR-10/100": _benchmark("cifar10", 100, 0.3, 20, 30),
    "CIFAR-10/500": _benchmark("cifar10", 500, 0.2, 20, 30),
    "CIFAR-100/50": _benchmark("cifar100", 50, 0.6, 10, 20),
    "CIFAR-100/100": _benchmark("cifar100", 100, 0.6, 10, 20),
    "CIFAR-100/500": _benchmark("cifar100", 500, 0.6, 3, 20),
    "CINIC-10/50": _benchmark("cinic10", 50, 0.5, 25, 35),
    "CINIC-10/100": _benchmark("cinic10", 100, 0.5, 25, 35),
    "CINIC-10/500": _benchmark("cinic10", 500, 0.5, 20, 30),
}

# The supplement leaves the width, the episode and the rounds of this benchmark open.
_DIRICHLET = _COMMON | {
    "clients_per_round": 20,
    "data.name": "cifar10",
    "data.clients": 100,
    "data.validation_fraction": 0.2,
    "model.norm": "batch",
    "model.channels": [32, 64],
    "model.padding": 2,
    "model.hidden": 512,
    "algorithm.shots": 5,
    "algorithm.queries": 10,
}

_NOVEL = {
    "rounds": 40_000,
    "eval_every": 500,
    "patience": 11,
    "clients_per_round": 10,
    "data.clients": 64,
    "data.partition": "shards",
    "data.novel_classes": True,
    "data.scaling": "none",
    "model.name": "conv4",
    "algorithm.name": "metavers",
    "algorithm.shots": 5,
    "algorithm.queries": 15,
    "algorithm.warmup_rounds": 50,
    "algorithm.halve_every": 5000,
    "link.scheme": "ideal",
}

_PROTOTYPE_ONLY = {"algorithm.gamma": 1.0, "algorithm.warmup_rounds": 0}


def _baselines(table: str) -> dict[str, Table]:
    """Return the rows of a table that hold methods other than MetaVers."""
    names = {heading: heading.lower() for heading in _PUBLISHED[table] if heading != "MetaVers"}
    return {h: {"algorithm.name": name} for h, name in names.items() if name in ALGORITHMS.builtin}


def _triplet_only(margin: float | str) -> Table:
    return {"algorithm.gamma": 0.0, "algorithm.warmup_rounds": 0, "algorithm.margin": margin}


def _table(
    name: str,
    description: str,
    rows: Mapping[str, Table | Callable[[Table], Table]],
    columns: Mapping[str, Table] = _COLUMNS,
) -> Cells:
    quick = _QUICK | _QUICK_WARMUP
    return Cells(
        f"metavers-{name}", description, columns, rows, _SEEDS, quick, _PUBLISHED[name], tuned
    )


def _case(label: str) -> Table:
    method = {"algorithm.name": label.lower()}
    return {"label": label} | method | tuned(_COLUMNS["CIFAR-10/100"] | method)


def _methods(metavers_changes: Table) -> list[Table]:
    own = {k: v for k, v in _COLUMNS["CIFAR-10/100"].items() if k.startswith("algorithm.")}
    others = map(_case, ("FOMAML", "FedAvg", "FedPer", "FedRep", "Ditto", "FedProto"))
    return [{"label": "MetaVers"} | own | metavers_changes, *others]


def _only(*prefixes: str) -> dict[str, Table]:
    return {name: config for name, config in _COLUMNS.items() if name.startswith(prefixes)}


RECIPES: list[Recipe] = [
    _table(
        "table1",
        "LeNet on the standard benchmarks, and each loss alone",
        {
            **_baselines("table1"),
            "Triplet loss only": _triplet_only(0.75),
            "Prototype loss only": _PROTOTYPE_ONLY,
            "MetaVers": {},
        },
    ),
    _table(
        "table2",
        "The size of the support set",
        {f"K = {shots}": {"algorithm.shots": shots} for shots in range(1, 6)},
        _only("CIFAR-100/500"),
    ),
    _table(
        "table3",
        "The balance of the two losses",
        {f"gamma = {tenths / 10}": {"algorithm.gamma": tenths / 10} for tenths in range(1, 10)},
    ),
    _table(
        "table4",
        "Fixed and adaptive margins, with the triplet loss alone",
        {f"margin = {m:g}": _triplet_only(m) for m in (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 3.0)}
        | {"adaptive margin": _triplet_only("adaptive")}
        # This row is ours. Without the warm-up, the embedding can collapse.
        | {"adaptive margin after a warm-up": {"algorithm.gamma": 0.0}, "MetaVers": {}},
    ),
    _table(
        "table5",
        "The classes in an episode",
        {
            "All ways": {},
            "5 or 3 ways": lambda base: {
                "algorithm.ways": 3 if base["data.name"] == "cinic10" else 5
            },
            "2 ways": {"algorithm.ways": 2},
            "Random ways": {"algorithm.ways": "random"},
        },
        _only("CIFAR-100", "CINIC-10"),
    ),
    _table(
        "table6",
        "Centralised training",
        {"Centralised": {"algorithm.centralised": True}, "MetaVers": {}},
    ),
    _table(
        "table7",
        "The Dirichlet benchmark",
        {**_baselines("table7"), "MetaVers": {}},
        {f"Dir = {a:g}": _DIRICHLET | {"data.concentration": a} for a in (0.1, 0.5, 5.0)},
    ),
    _table(
        "table8",
        "ResNet18",
        {**_baselines("table8"), "MetaVers": {}},
        {name: config | {"model.name": "resnet18"} for name, config in _COLUMNS.items()},
    ),
    _table(
        "fine-tuning",
        "One step of fine-tuning before the test",
        {"MetaVers": {}, "One fine-tuning step": {"algorithm.fine_tune_rate": 0.01}},
        _only("CIFAR-100/100"),
    ),
    Cells(
        "metavers-novel",
        "New clients with classes that training never saw",
        columns={
            "CIFAR-100": _NOVEL | {"data.name": "cifar100", "model.pools": 2},
            "miniImageNet": _NOVEL | {"data.name": "miniimagenet", "model.init": "xavier"},
        },
        rows={"MetaVers": {}},
        seeds=[42],
        score="accuracy_selected",  # a mean over trials, as in the paper
        quick=_QUICK
        | {"rounds": 2, "novel.ways": 2, "novel.validation_trials": 5, "novel.test_trials": 5}
        | {"algorithm.warmup_rounds": 1, "algorithm.halve_every": 1},
    ),
    Comparison(
        "metavers-snr",
        "Accuracy against SNR on CIFAR-10, with the gradient and the margin over the air",
        _COLUMNS["CIFAR-10/50"]
        | {
            "algorithm.margin_uplink": "air",
            "sweep.seed": _SEEDS,
            "sweep.link.snr_db": [-30, -20, -10, 0, 10],
            "sweep.cases": [
                {"label": "Analog", "link.scheme": "analog"},
                {"label": "Truncated inversion", "link.scheme": "inversion"},
                {"label": "Ideal", "link.scheme": "ideal"},
            ],
        },
        _QUICK | _QUICK_WARMUP | {"sweep.seed": _SEEDS[:1]},
        {"": [{"x": "link.snr_db", "value": "accuracy_selected_pooled"}]},
    ),
    Comparison(
        "metavers-methods-snr",
        "Accuracy against SNR for seven methods, over the same channel and data",
        {key: v for key, v in _COLUMNS["CIFAR-10/100"].items() if not key.startswith("algorithm.")}
        | {
            "clients_per_round": 5,
            "link.scheme": "analog",
            "sweep.seed": _SEEDS,
            "sweep.link.snr_db": [-30, -20, -10, 0, 10],
            "sweep.cases": _methods({}),
        },
        _QUICK
        | {"sweep.seed": _SEEDS[:1], "sweep.cases": _methods(_QUICK_WARMUP)}
        | {"sweep.link.snr_db": [-20, -10, 0, 10]},  # at −30 dB two methods diverge
        {"": [{"x": "link.snr_db", "value": "accuracy_selected_pooled"}]},
    ),
    Embedding(
        "metavers-embedding",
        "What the margin does to the embedding",
        _COLUMNS["CIFAR-10/50"]
        | {
            "sweep.cases": [
                {"label": "Prototype loss only", **_PROTOTYPE_ONLY},
                {"label": "MetaVers"},
            ]
        },
        _QUICK | _QUICK_WARMUP,
    ),
]
