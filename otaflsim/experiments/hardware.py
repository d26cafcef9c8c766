"""Chooses the device and the threads that a run computes on."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from otaflsim.core.devices import gpus, repeatable
from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """Return the number of cores that this process may use, which a batch system may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_threads(wanted: int | None) -> int:
    """Return ``wanted``, or else torch's number of threads. It never exceeds the cores."""
    if wanted and wanted > cores():
        raise InputError(
            f"threads: there are only {cores()} cores here; ask for no more threads than that"
        )
    return wanted or min(torch.get_num_threads(), cores())


def choose_device(name: str) -> torch.device:
    """Return the torch device that the config key ``device`` names."""
    present = gpus()
    device = torch.device(("cuda" if present else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= present:
        found = f"only {present} CUDA device(s)" if present else "no CUDA device"
        raise InputError(f'device: {name} is not available, because torch finds {found}; use "cpu"')
    return device


def place(rank: int, threads: int) -> Table:
    """Return the threads and the GPU of worker ``rank``. Workers take the GPUs in turn."""
    return {"threads": threads} | ({"device": f"cuda:{rank % gpus()}"} if gpus() else {})


class Workers:
    """Runs chunks of clients in parallel on one thread each, or one at a time on all threads.

    Parallel chunks are faster for small models. Their results are identical for any number of
    threads.
    """

    def __init__(self, threads: int, *, side_by_side: bool) -> None:
        self._width = threads if side_by_side else 1
        self._inner = 1 if side_by_side else threads
        self._pool = ThreadPoolExecutor(self._width)

    def take_turns(self) -> None:
        """Run one chunk at a time from now on."""
        self._width = 1

    @contextmanager
    def torch_configured(self) -> Iterator[None]:
        """Set torch up for repeatable work, and put its settings back afterwards."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._inner)
        try:
            with repeatable(), torch.enable_grad():
                yield
        finally:
            torch.set_num_threads(before)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield ``work(item)`` for each item, in order.

        Only a few items are under way at a time, so the memory depends on the size of a chunk.
        """
        if self._width == 1:
            yield from map(work, items)
            return
        under_way: deque[Future[R]] = deque()
        for item in items:
            under_way.append(self._pool.submit(work, item))
            if len(under_way) > 2 * self._width:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
