"""Whole studies, against an earlier release and against a plain torch loop.

Each contender has a process of its own with one thread, and the contenders take turns. A time is
the CPU time of one whole call, or the wall-clock time on a GPU.

- For otaflsim, the call is `run` or `sweep` into a new folder. It reads and partitions the data,
  checks the config, trains over the default waveform link, evaluates before the first round, after
  every tenth and after the last, and writes the checkpoints, the tables and a run's figure.
  For a link, the call is `make_link` and one `aggregate` for each round.
- The plain loop has the same clients, initial weights and evaluations, with fading and noise at
  symbol level. It finds its data ready, logs nothing and writes nothing. A convolutional network
  runs in both memory layouts, and the faster counts.
- Starting Python, importing and building the C kernels are left out. They happen in a warm-up call
  of one round.
"""

import io
import itertools
import math
import multiprocessing
import pickle
import statistics
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import contenders, link, networks, plain
from otaflsim import Config, data
from otaflsim.core.keys import Key
from otaflsim.experiments.tables import flatten, nest

ROOT, RELEASE = Path(__file__).parents[1], "1458591"
HEADER = (
    "| Name | Work | Rounds | Release, s | Plain loop, s | Ours, s | Against the release | "
    "Against the loop | Scores: release, loop, ours |\n|:--|:--|--:|--:|--:|--:|--:|--:|--:|"
)
Clients = list[tuple[Tensor, Tensor, Tensor, Tensor]]
Work = Callable[[int, str, str], float]


@cache
def digits(count: int = 50, seed: int = 0) -> Clients:
    """The clients of the default data and partition."""
    dealt = data.load(Config.parse({"data": {"clients": count}}).data, Key(seed))
    pairs = zip(dealt.train, dealt.test, strict=True)
    return [(own.x.clone(), own.y.clone(), test.x.clone(), test.y.clone()) for own, test in pairs]


def few_digits(count: int, shape: tuple[int, ...] = (1, 28, 28)) -> Clients:
    """The first of the default clients, for a costly model."""
    return [(x.view(-1, *shape), y, u.view(-1, *shape), v) for x, y, u, v in digits()[:count]]


def sinusoids() -> Clients:
    """100 regression tasks with MAML's amplitudes and phases, of 40 training and 20 test points."""
    uniform = partial(torch.rand, generator=Key(0).torch())
    x = 10 * uniform(100, 60, 1) - 5
    y = (0.1 + 4.9 * uniform(100, 1, 1)) * torch.sin(x + math.pi * uniform(100, 1, 1))
    tasks = zip(x[:, :40], y[:, :40], x[:, 40:], y[:, 40:], strict=True)
    return [tuple(each.clone() for each in task) for task in tasks]


@dataclass(frozen=True)
class Training:
    """A run or a sweep. ``model`` and ``clients`` make the arguments of those names."""

    title: str
    rounds: int
    config: dict
    model: Callable[[], nn.Module] | None = None
    clients: Callable[[], Clients] | None = None

    def works(self) -> tuple[Work, list[Work]]:
        """Return otaflsim's work, and the plain loop's in each memory layout."""
        torch.manual_seed(0)
        makers = {"model": self.model, "clients": self.clients}
        given = {name: make() for name, make in makers.items() if make}
        points = [_plain_point(config, **given) for config in self._points()]
        layouts = [points]
        if any(isinstance(layer, nn.Conv2d) for layer in points[0][0].modules()):
            layouts.append([(plain.channels_last(model), *rest) for model, *rest in points])
        loops = [partial(contenders.plain_loops, each) for each in layouts]
        return partial(contenders.training, self.config, given), loops

    def _points(self) -> Iterator[Config]:
        fixed = flatten({key: value for key, value in self.config.items() if key != "sweep"})
        axes = self.config.get("sweep", {})
        for values in itertools.product(*axes.values()):
            yield Config.parse(nest(fixed | dict(zip(axes, values, strict=True))))


@dataclass(frozen=True)
class Aggregation:
    """A link alone, with updates of the default network's size."""

    title: str
    rounds: int
    table: dict

    def works(self) -> tuple[Work, list[Work]]:
        updates = link.synthetic(link.CLIENTS, link.ENTRIES)
        return partial(contenders.aggregation, self.table, updates), []


def _dense(*hidden: int) -> dict:
    return {"model": {"name": "mlp", "hidden": list(hidden)}}


_AXES = {"seed": [0, 1], "algorithm.beta": [0.03, 0.1], "link.sigma_g": [0.001, 0.01, 0.03, 0.1]}
_SWEEP = {"data": {"clients": 20}, "sweep": _AXES}
_MAML = {"algorithm": {"name": "maml", "batch_size": 10, "beta": 0.003}, "clients_per_round": 25}
STUDIES = {
    "sweep-dense": Training("16 points of dense 784-64-10, 20 clients", 100, _dense(64) | _SWEEP),
    "sweep-linear": Training("16 points of a linear model, 20 clients", 100, _dense() | _SWEEP),
    "dense": Training("Dense 784-64-10", 100, _dense(64)),
    "two-layers": Training("Dense 784-64-64-10", 100, _dense(64, 64)),
    "million": Training("Dense 784-1258-10, a million weights", 20, _dense(1258)),
    "layernorm": Training("Dense 784-64-10 with LayerNorm", 100, {}, networks.layernorm),
    "transformer": Training("A transformer layer of width 32", 20, {}, networks.Transformer),
    "maml": Training(
        "MAML on 1-40-40-1, 25 of 100 sinusoids a round",
        300,
        _dense(40, 40) | _MAML | {"objective": "regression"},
        clients=sinusoids,
    ),
    "beamforming": Aggregation(
        "Beamforming over TDL-A, 16 antennas", 10, link.LINKS["beamforming over TDL-A"]
    ),
    # The release interleaves only when it is told to.
    "nr": Aggregation(
        "NR over UMi with pilots, a carrier offset and an amplifier",
        10,
        link.NR | {"interleave": True},
    ),
    "mlp": Training("The built-in 784-128-10", 50, {"model": "mlp"}),
    "cnn": Training("The default network", 20, {}),
    "lenet": Training("LeNet", 20, {"model": "lenet"}),
    "cnn1d": Training(
        "Digits as signals of 2 × 392, 10 clients",
        10,
        {"model": "cnn1d"},
        clients=partial(few_digits, 10, (2, 392)),
    ),
    "conv4": Training("Conv4, 10 clients", 10, {"model": "conv4"}, clients=partial(few_digits, 10)),
    "resnet18": Training(
        "ResNet18, 5 clients", 4, {"model": "resnet18"}, clients=partial(few_digits, 5)
    ),
}


def _plain_point(
    config: Config, model: nn.Module | None = None, clients: Clients | None = None
) -> tuple[nn.Module, Clients, dict]:
    """Return the initial model, the clients and the settings of `plain.Loop` for one run."""
    clients = clients or digits(config.data.clients, config.seed)
    if model is None:
        x, y = clients[0][:2]
        outputs = 1 if y.is_floating_point() else 1 + max(int(own[1].max()) for own in clients)
        model = config.model.initialise(x.shape[1:], outputs, Key(config.seed).child("weights"))
    settings = {
        "beta": config.algorithm.beta,
        "batch_size": config.algorithm.batch_size,
        "second_order": config.algorithm.name == "maml",
        "clients_per_round": config.clients_per_round,
        "sigma_g": config.link.sigma_g,
    }
    return model, clients, settings


def unpack(commit: str, folder: Path) -> Path:
    """Put the package of a commit of this repository into ``folder``, and return that."""
    command = ["git", "-C", ROOT, "archive", commit, "otaflsim"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit(
            f"git finds no commit {commit} in {ROOT}. Use a full clone (git fetch --unshallow), "
            "or leave the release out with --no-release."
        ) from None
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        members.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        members.extractall(folder)
    return folder


def table(
    names: Sequence[str], repeats: int, device: str, release: str | None, rounds: int | None = None
) -> Iterator[str]:
    """Yield the header and then a row for each study. ``rounds`` replaces the studies' own."""
    with ExitStack() as stack:
        trees = {"loop": ROOT, "ours": ROOT}
        if release:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            trees = {"release": unpack(release, folder)} | trees
        spawn = multiprocessing.get_context("spawn")
        processes = {
            side: stack.enter_context(ProcessPoolExecutor(1, spawn, contenders.start, (tree,)))
            for side, tree in trees.items()
        }
        yield HEADER
        for name in names:
            yield _row(name, processes, repeats, device, rounds or STUDIES[name].rounds)


def _row(name: str, processes: dict[str, Executor], repeats: int, device: str, rounds: int) -> str:
    ours, loops = STUDIES[name].works()
    works = {"release": [ours], "loop": loops, "ours": [ours]}
    entries = [(side, pickle.dumps(work), []) for side in processes for work in works[side]]
    for length in [1] + repeats * [rounds]:
        for side, work, turns in entries:
            turns.append(processes[side].submit(contenders.timed, work, length, device).result())
    medians, times, scores = {}, dict.fromkeys(works, ""), dict.fromkeys(works, "–")
    for side, _, turns in entries:
        seconds = [each for each, _ in turns[1:]]
        if statistics.median(seconds) < medians.get(side, math.inf):
            medians[side], scores[side] = statistics.median(seconds), f"{turns[-1][1]:.3g}"
            extremes = f" ({min(seconds):.1f}–{max(seconds):.1f})" if repeats > 1 else ""
            times[side] = f"{medians[side]:.1f}{extremes}"
    ratios = [
        f"{medians[side] / medians['ours']:.2f}×" if side in medians else ""
        for side in ("release", "loop")
    ]
    cells = [f"`{name}`", STUDIES[name].title, str(rounds), *times.values(), *ratios]
    return f"| {' | '.join(cells)} | {', '.join(scores.values())} |"
