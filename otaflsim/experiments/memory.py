"""Estimates the memory of an experiment's largest arrays, before they are allocated.

The estimates are on the low side, because refusing a run that would have fitted is the worse
mistake.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from otaflsim.core.errors import InputError
from otaflsim.experiments.config import Config
from otaflsim.learning.algorithms.one_step import OneStep
from otaflsim.learning.cohort import Task
from otaflsim.links.air_link import AirLink
from otaflsim.links.link import Link
from otaflsim.links.resending import has_signals

Needs = dict[tuple[str, str], float]
"""Maps (the config key that decides a size, the remedy if it is too large) to bytes."""

VARIABLE = "OTAFLSIM_MEMORY_GIB"
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MODEL = "model", "choose a smaller model"
# This many arrays of each size exist at the peak of a round.
_MODEL_COPIES, _CLIENT_COPIES, _WAVEFORM_COPIES = 3, 3, 2


def limit() -> float:
    """Return the memory limit in bytes: the machine's, or that of a container or batch job."""
    if text := os.environ.get(VARIABLE):
        try:
            if (chosen := float(text)) > 0:
                return chosen * 2**30
        except ValueError:
            pass
        raise InputError(f"{VARIABLE}: expected a positive number, as in 64, got {text!r}")
    if not hasattr(os, "sysconf"):
        return math.inf
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_quotas()])


def require(needs: Needs) -> None:
    """Raise `InputError` if ``needs`` together exceed the `limit`.

    The error names the first need that exceeds the limit alone, since later ones may follow from
    it. If there is none, it names the largest.
    """
    total, room = sum(needs.values()), limit()
    if total > room:
        key, remedy = max(needs, key=lambda cause: min(needs[cause], room))
        raise InputError(
            f"{key}: needs at least {total / 2**30:,.1f} GiB of memory, over the limit of "
            f"{room / 2**30:,.1f} GiB here; {remedy} (the environment variable {VARIABLE} sets "
            "another limit)"
        )


class ModelBudget(TorchFunctionMode):
    """A context for building a model, which raises once the weights leave no room to train.

    Building the model on the meta device first would also count the weights. But convolutions there
    import torch's compiler, and a plug-in's ``build`` would run twice.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._bytes_each, self._values = _MODEL_COPIES * dtype.itemsize, 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # All of torch's layers allocate their weights with torch.empty.
        if func is torch.empty and args:
            self._values += math.prod(args[0] if isinstance(args[0], Sequence) else args)
            require({_MODEL: self._values * self._bytes_each})
        return func(*args, **kwargs or {})


def of_training(config: Config, task: Task, sending: int) -> Needs:
    """Estimate the memory of training.

    It is that of the data and the weights, plus the larger of the backward pass and the link's
    signals.
    """
    algorithm, dtype = config.algorithm, getattr(torch, config.dtype)
    upload, largest = algorithm.upload_size(task), max(map(len, task.train))
    model = max(task.engine.size, upload) * dtype.itemsize
    chunk = min(sending, config.chunk_size or 1)  # an automatic chunk is chosen to fit
    held: Needs = {
        _MODEL: (_MODEL_COPIES + _CLIENT_COPIES) * model,
        ("chunk_size", "lower or remove it"): (chunk - 1) * _CLIENT_COPIES * model,
        ("data", "use fewer or smaller samples"): sum(data.x.nbytes for data in task.train),
    }
    if algorithm.needs_each_upload:  # once as rows, and once stacked
        held["clients_per_round", "let fewer clients take part"] = 2 * sending * model

    sample, batch = _activation_bytes(task), min(largest, algorithm.samples_per_pass(task))
    together = chunk * min(batch, task.mean_size)
    # These steps never overlap, so only the largest counts.
    steps: list[Needs] = [
        {("algorithm", "use smaller batches"): batch * sample},
        {("chunk_size", "compute fewer clients together"): together * sample},
    ]
    if isinstance(algorithm, OneStep) and algorithm.adapt_steps:
        adapted_on = min(largest, algorithm.adapt_samples or largest)
        steps.append({("algorithm.adapt_samples", "adapt on fewer samples"): adapted_on * sample})
    if algorithm.sends_over_link:
        steps.append(of_link(config.link, len(task.train), chunk, upload, dtype))
    return held | max(steps, key=lambda step: sum(step.values()))


def of_link(link: Link, population: int, sending: int, d: int, dtype: torch.dtype) -> Needs:
    """Estimate the memory of the taps and signals when ``sending`` clients send ``d`` values."""
    drawn = population if link.chosen_scheduler.reads_channels else sending
    taps = link.channel.draw_bytes(drawn, link.grid(0, population))
    # Other links take one client and one antenna at a time.
    values = link.values_in_a_round(sending, d, population) if isinstance(link, AirLink) else 0
    signals = values * dtype.itemsize
    return {
        ("link.antennas", "use fewer antennas, or a channel with fewer taps"): taps,
        ("link", "use fewer antennas or cells, less oversampling, or shorter uploads"): signals,
    }


def of_replay(link: Link, senders: int, d: int, dtype: torch.dtype) -> Needs:
    """Estimate the memory of a replayed round: the uploads [senders, d] and their waveforms."""
    values = senders * d
    if isinstance(link, AirLink) and has_signals(link):
        samples = link.coder.uses(link.compressed_size(d)) * link.bank.oversampling
        values += _WAVEFORM_COPIES * 2 * senders * link.client_antennas * samples
    remedy = (
        f"a replay holds the uploads and signals of all {senders} senders, so use a larger "
        "machine, or a run with fewer clients in a round"
    )
    return {("clients_per_round", remedy): values * dtype.itemsize}


def _activation_bytes(task: Task) -> float:
    """Measure the bytes that the model saves per sample for its backward pass."""
    engine = task.engine
    weights = engine.weights()[None].requires_grad_()

    def kept(count: int) -> int:
        storages = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout == torch.strided:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        x, buffers = task.train[0].x[[0] * count], engine.buffers()[None]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            engine.forward(weights, x, [count], buffers=buffers, training=False, keys=[task.key])
        return sum(storage.nbytes() for storage in storages.values())

    try:
        return max(0, kept(4) - kept(2)) / 2
    except RuntimeError:  # a model that calls torch.func.grad does not allow these hooks
        return 0


def _quotas() -> list[int]:
    """Return the memory limits of this process's cgroups (v1 or v2) and of their parents."""
    files = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = PurePosixPath(group.lstrip("/"))
            files += [_CGROUPS / controller / folder / name for folder in (own, *own.parents)]
    texts = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return [int(text) for text in texts if text.isdecimal()]
