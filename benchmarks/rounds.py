"""One training round, with the default waveform link, against rivals that have no link."""

import copy
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import plain
from benchmarks.race import Row, Work, race
from otaflsim import Config
from otaflsim.core.devices import repeatable
from otaflsim.data import Federation, Samples
from otaflsim.data.episodes import draw_episode
from otaflsim.experiments.experiment import Experiment
from otaflsim.learning import prototypes


def synthetic(
    shape: tuple[int, ...], classes: int, own: int, clients: int = 50, size: int = 400
) -> Federation:
    """Clients with ``size`` random samples each, in ``own`` of the classes."""
    x = torch.randn(clients, size, *shape, generator=torch.Generator().manual_seed(0))
    held = [Samples(x[n], (torch.arange(size) % own + n) % classes) for n in range(clients)]
    return Federation(held, held, classes, "synthetic")


def ours(table: dict, data: Federation) -> Work:
    """A call is a round, counted from after MetaVers's warm-up."""
    trainer = Experiment.prepare(Config.parse(table), federation=data).trainer()
    state = replace(trainer.start, round=100)

    def step() -> None:
        nonlocal state
        with trainer.workers.torch_configured():
            state = trainer.step(state).state

    return step


class Contest:
    def __init__(self, table: dict, data: Federation, device: str, repeats: int) -> None:
        self.table, self.data = table | {"device": device}, data
        self.device, self.repeats = device, repeats
        self.experiment = Experiment.prepare(Config.parse(self.table), federation=data)
        self.clients = data.to(torch.device(device), torch.float32).train
        self.pairs = [(client.x, client.y) for client in self.clients]

    def row(self, work: str, against: str, rival: Callable[[nn.Module], Work]) -> Row:
        """The rival runs in both memory layouts, and its faster one counts.

        It has our arithmetic, which on a GPU means no TF32, and deterministic cuDNN.
        """
        model = copy.deepcopy(self.experiment.module).to(self.device)
        contenders = {
            against: rival(model),
            f"{against}, channels-last": rival(plain.channels_last(model)),
            "ours": ours(self.table, self.data),
            "uncompiled": ours(self.table | {"compiled": False}, self.data),
        }
        with repeatable():
            times = race(contenders, self.repeats, self.device)
        own = times.pop("ours"), times.pop("uncompiled")
        best = min(times, key=lambda name: statistics.median(times[name]))
        return Row(work, best, times[best], *own)


def meta(device: str, repeats: int) -> Iterator[Row]:
    for name in ("fomaml", "maml"):
        contest = Contest({"algorithm": name}, _letters(), device, repeats)
        loop = partial(_meta_loop, contest.pairs, name == "maml")
        yield contest.row(f"{name.upper()} round", "Plain loop", loop)


def fedsgd(device: str, repeats: int, python: str) -> Row:
    """``python`` is an interpreter that has pfl."""
    contest = Contest({"algorithm": "fedsgd"}, _letters(), device, repeats)

    def pfl(model: nn.Module) -> Work:
        problem = Path(stack.enter_context(tempfile.TemporaryDirectory()), "problem.pt")
        threads = torch.get_num_threads()
        torch.save({"model": model, "train": contest.pairs, "threads": threads}, problem)
        peer = subprocess.Popen(
            [python, Path(__file__).with_name("pfl_fedsgd.py"), problem],
            env=os.environ | {"PFL_PYTORCH_DEVICE": device},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        stack.enter_context(peer).stdout.readline()

        def step() -> None:
            peer.stdin.write(b"\n")
            if peer.stdout.readline() != b"done\n":
                raise RuntimeError("pfl did not finish its round")

        return step

    with ExitStack() as stack:
        return contest.row("FedSGD round", "pfl 0.6", pfl)


def metavers(device: str, repeats: int) -> Iterator[Row]:
    for classes, own, shots, queries in ((10, 2, 20, 30), (100, 10, 10, 20)):
        episode = {"shots": shots, "queries": queries}
        table = {"algorithm": {"name": "metavers", **episode}, "model": "lenet"}
        data = synthetic((3, 32, 32), classes, own)
        for note, link in (("", {}), (", ideal link", {"scheme": "ideal"})):
            contest = Contest(table | {"link": link}, data, device, repeats)
            loop = partial(_episode_loop, contest.clients, episode)
            yield contest.row(f"MetaVers round, CIFAR-{classes} size{note}", "Plain loop", loop)


def _letters() -> Federation:
    return synthetic((1, 28, 28), 47, 47)


def _meta_loop(clients: list[plain.Client], second_order: bool, model: nn.Module) -> Work:
    return plain.Loop(model, clients, second_order=second_order, fading=False).step


def _episode_loop(clients: list[Samples], sizes: dict[str, int], model: nn.Module) -> Work:
    rng, optimizer = np.random.default_rng(0), torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        for client in rng.choice(len(clients), 5, replace=False):
            episode = draw_episode(clients[client], rng, **sizes)
            z, y = model(episode.samples.x), episode.samples.y
            centroids = prototypes.class_means(z, y, episode.ways)
            loss = prototypes.prototype_loss(z, y, episode.support_size, episode.ways)
            loss += prototypes.triplet_loss(z, y, centroids, prototypes.local_margin(centroids))
            (loss / 10).backward()
        optimizer.step()

    return step
