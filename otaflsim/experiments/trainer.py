"""The one round loop, where an algorithm meets a link."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from otaflsim.core.errors import Diverged, InputError
from otaflsim.core.keys import Key
from otaflsim.core.transfer import to_device_of
from otaflsim.data import Federation, Samples
from otaflsim.experiments.chunks import Chunks
from otaflsim.experiments.config import Config
from otaflsim.experiments.hardware import Workers, choose_threads
from otaflsim.experiments.store.private import PrivateStore
from otaflsim.learning import evaluation
from otaflsim.learning.algorithms import Received, Upload
from otaflsim.learning.algorithms.base import SHARE
from otaflsim.learning.cohort import Cohort, State, Task
from otaflsim.learning.engine import Engine
from otaflsim.learning.novel import NovelTrials
from otaflsim.links import Reception, Uplink
from otaflsim.links.uplink import MAIN_STREAM

Metrics = dict[str, float]

_NOVEL_BATCH = 500


class Trainer:
    """Trains and evaluates. A round takes the server's state and returns the next.

    Call its methods inside ``with trainer.workers.torch_configured()``.
    """

    def __init__(
        self, config: Config, data: Federation, module: torch.nn.Module, private: Path | None
    ) -> None:
        """``data`` and ``module`` share a device and a precision. ``private`` is a folder."""
        self.private = PrivateStore(private)
        self.algorithm, self.link = config.algorithm, config.link
        self.key = Key(config.seed)
        self.engine = Engine(module, compiled=config.compiled)
        self.task = Task(self.engine, data.train, data.classes, self.key)
        self._data, self._novel = data, config.novel
        self._population = len(data.train)
        self._participants = participants(config, self._population)
        largest = max(map(len, data.train))
        round_samples = min(largest, self.algorithm.samples_per_pass(self.task))
        self._round_chunks, self._test_chunks = (
            Chunks(config.chunk_size, self.engine, data.train[0].x, samples)
            for samples in (round_samples, largest)
        )
        side_by_side = self.engine.concurrent and data.train[0].x.device.type == "cpu"
        self.workers = Workers(choose_threads(config.threads), side_by_side=side_by_side)

    def schedule(self, round: int) -> list[int]:
        """Who takes part in the zero-based ``round``."""
        count = self._population if self.algorithm.needs_everyone(round) else self._participants
        return self.link.schedule(self.key, round=round, population=self._population, count=count)

    def uploads(
        self, server: State, clients: Sequence[int], round: int
    ) -> Iterable[tuple[Sequence[int], Upload]]:
        """The local work of ``clients``, a chunk at a time."""

        def work(chunk: Sequence[int]) -> tuple[Sequence[int], Upload]:
            cohort = self._cohort(server, chunk, round, training=True)
            upload = self.algorithm.local(server, cohort)
            if self.algorithm.shares_buffers:
                share = upload.side[SHARE][:, None] if SHARE in upload.side else 1
                upload = replace(upload, side={"buffers": share * cohort.buffers} | upload.side)
            else:
                upload = replace(upload, private={"buffers": cohort.buffers} | upload.private)
            results = upload.update, *upload.streams.values(), *upload.private.values()
            _require_finite("a client's update", results)
            if upload.private:
                self.private.save(chunk, upload.private, round)
            return chunk, upload

        return self.workers.map(work, self._round_chunks.of(clients))

    def step(self, server: State, round: int) -> tuple[State, Metrics]:
        """The server's state after the zero-based ``round``, and what the round measured."""
        started, clients = time.perf_counter(), self.schedule(round)
        work = partial(self._step, server, clients, round)
        server, metrics = self._round_chunks.retrying(work, len(clients))
        return server, metrics | {"train_seconds": time.perf_counter() - started}

    def evaluate(self, server: State, round: int) -> Metrics:
        """Accuracies after ``round`` rounds. Every client takes part, over a perfect downlink."""
        if self._novel:
            accuracies = self._evaluate_novel(server, self._novel)
        else:
            work = partial(self._evaluate_clients, server, round)
            accuracies = self._test_chunks.retrying(work, self._population)
        return accuracies | self.algorithm.report(server)

    def embed(self, server: State, samples: Samples) -> Samples:
        """The shared model's outputs for ``samples``, with their labels."""

        def work(x: torch.Tensor) -> torch.Tensor:
            cohort = self._cohort(server, [0], 0, training=False)
            return cohort.infer(cohort.weights, [x])[0]

        outputs = list(self.workers.map(work, samples.x.split(_NOVEL_BATCH)))
        return Samples(torch.cat(outputs), samples.y)

    def _step(self, server: State, clients: list[int], round: int) -> tuple[State, Metrics]:
        stateful: list[int] = []
        uplinks: dict[str, Uplink] = {}
        side: State = {}
        logs: State = {}
        for chunk, upload in self.uploads(server, clients, round):
            for stream, values in {MAIN_STREAM: upload.update, **upload.streams}.items():
                if values.numel():
                    if stream not in uplinks:
                        uplinks[stream] = self._open(stream, clients, values.shape[1], round)
                    uplinks[stream].add(chunk, values)
            even = [1 / len(clients)] * len(chunk)
            counted = uplinks[MAIN_STREAM].weights(chunk) if MAIN_STREAM in uplinks else even
            _accumulate(side, upload.side, to_device_of(server["weights"], counted))
            _accumulate(logs, upload.logs, to_device_of(server["weights"], even))
            stateful += chunk if upload.private else []
        _require_finite("the loss or a side value", [*logs.values(), *side.values()])

        side_values = {MAIN_STREAM: sum(values.numel() for values in side.values())}
        receptions = {
            name: uplink.close(side_values.get(name, 0)) for name, uplink in uplinks.items()
        }
        if stateful:
            server = server | self.private.commit(server, stateful, round, self._population)
        if MAIN_STREAM not in uplinks or any(uplinks[MAIN_STREAM].weights(clients)):
            server = self._update(server, clients, round, side, receptions)
        _require_finite("the server's state", server.values())

        metrics = {name: float(value) for name, value in logs.items()}
        return server, metrics | _link_metrics(receptions)

    def _update(
        self,
        server: State,
        clients: list[int],
        round: int,
        side: State,
        receptions: dict[str, Reception],
    ) -> State:
        heard = {**side, **{name: reception.estimate for name, reception in receptions.items()}}
        update = heard.pop(MAIN_STREAM, server["weights"][:0])
        each = receptions[MAIN_STREAM].individual if MAIN_STREAM in receptions else None
        if "buffers" in heard:
            server = server | {"buffers": heard.pop("buffers") / heard.get(SHARE, 1)}
        received = Received(self.task, round, clients, update, heard, each)
        return server | self.algorithm.update(server, received)

    def _evaluate_clients(self, server: State, round: int) -> Metrics:
        def work(chunk: Sequence[int]) -> list[evaluation.Score]:
            cohort = self._cohort(server, chunk, round, training=False)
            return evaluation.score(self.algorithm, server, cohort, self._data)

        scored = self.workers.map(work, self._test_chunks.of(range(self._population)))
        scores = (score for chunk in scored for score in chunk)
        return evaluation.accuracies(scores, pooled=self.algorithm.pools_accuracy)

    def _evaluate_novel(self, server: State, trials: NovelTrials) -> Metrics:
        assert self._data.novel_validation and self._data.novel_test
        validation, test = (
            trials.accuracies(self.embed(server, samples), self.key.child("novel", name), count)
            for name, samples, count in (
                ("validation", self._data.novel_validation, trials.validation_trials),
                ("test", self._data.novel_test, trials.test_trials),
            )
        )
        return {
            "accuracy": float(test.mean()),
            "accuracy_ci95": 1.96 * float(test.std()) / math.sqrt(len(test)),
            "accuracy_validation": float(validation.mean()),
        }

    def _cohort(
        self, server: State, clients: Sequence[int], round: int, *, training: bool
    ) -> Cohort:
        weights = self.algorithm.broadcast(server, self.task, clients)
        if training:
            weights = self.link.broadcast(self.key, clients, weights, round=round)
        key = self.key.child("training" if training else "evaluation")
        private = self.private.load(server, clients)
        return Cohort(self.task, clients, weights, server["buffers"], private, key, round)

    def _open(self, stream: str, clients: Sequence[int], size: int, round: int) -> Uplink:
        separate = stream == MAIN_STREAM and self.algorithm.needs_each_upload
        return self.link.open(
            self.key,
            clients,
            size,
            round=round,
            population=self._population,
            stream=stream,
            separate=separate,
        )


def participants(config: Config, population: int) -> int:
    """How many of ``population`` clients take part in a round."""
    if config.clients_per_round and config.clients_per_round > population:
        raise InputError(f"clients_per_round: there are only {population} clients; ask for no more")
    return config.clients_per_round or min(config.algorithm.participants or population, population)


def _accumulate(means: State, entries: State, weights: torch.Tensor) -> None:
    """Add each of ``entries`` [n, ...], weighted by ``weights`` [n], to its running mean."""
    for name, values in entries.items():
        means[name] = means.get(name, 0) + torch.tensordot(weights, values.to(weights.dtype), 1)


def _require_finite(what: str, tensors: Iterable[torch.Tensor]) -> None:
    # A sum is finite only if every term is, and costs one pass with no temporary.
    if not math.isfinite(sum(tensor.sum() for tensor in tensors)):
        raise Diverged(f"{what} is not finite")


def _link_metrics(receptions: dict[str, Reception]) -> Metrics:
    """Costs add over the streams. The other diagnostics are the main stream's."""
    metrics: Metrics = defaultdict(int)
    for stream, reception in receptions.items():
        costs = {
            name: getattr(reception, name) for name in ("channel_uses", "airtime_seconds", "energy")
        }
        extras = dict(reception.extras)
        if "privacy_cost" in extras:
            costs["privacy_cost"] = extras.pop("privacy_cost")
        for name, cost in costs.items():
            metrics[name] += cost
        if stream == MAIN_STREAM:
            metrics |= {"mse": reception.mse, "nmse": reception.nmse, **extras}
        else:
            metrics[f"{stream}_mse"] = reception.mse
    return metrics
