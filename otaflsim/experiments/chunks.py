"""Decides how many clients compute together in one chunk."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from otaflsim.core.errors import InputError
from otaflsim.experiments.hardware import Workers
from otaflsim.learning.engine import Engine

T = TypeVar("T")

# These limit a chunk's samples, activations and gradient entries on a CPU. Larger chunks do not fit
# in the cache.
_CPU_SAMPLES, _CPU_ACTIVATIONS, _CPU_ENTRIES = 256, 2**22, 2**22
# Under vmap a pass has a high fixed cost, and the engine cuts the chunk to suit the cache.
_MAPPED_ACTIVATIONS = 2**23
_GPU_SAMPLES = 8192
# A client holds roughly this many copies of its activations and of its weights.
_ACTIVATION_COPIES, _WEIGHT_COPIES = 4, 16


class Chunks:
    """Splits clients into chunks. The chunks stay smaller once the device has run out of memory."""

    def __init__(
        self, workers: Workers, wanted: int | None, engine: Engine, x: torch.Tensor, samples: int
    ) -> None:
        """Choose the size for clients that each process ``samples`` inputs like the rows of ``x``.

        If ``wanted`` is given, it fixes the size.
        """
        self.workers, self._is_fixed = workers, wanted is not None
        self._fitting_size = wanted or max(1, _fitting_size(engine, x, max(1, samples)))
        self.size = self.planned = self._fitting_size

    def plan_for(self, clients: int | None) -> None:
        """Allow chunks of ``clients``, for a route that splits them further itself.

        With None, return to the size that fits in memory.
        """
        planned = clients if clients and not self._is_fixed else self._fitting_size
        if planned != self.planned:
            self.size = self.planned = planned

    def limit_to(self, size: int) -> None:
        """Restore the size to which the chunks had shrunk before the run was resumed."""
        self.size = self.size if self._is_fixed else min(self.size, size)

    def map(self, work: Callable[[Sequence[int]], T], clients: Sequence[int]) -> Iterator[T]:
        """Apply ``work`` to each chunk of ``clients``, and give the results in order."""
        starts = range(0, len(clients), self.size)
        return self.workers.map(work, [clients[start : start + self.size] for start in starts])

    def retrying(self, work: Callable[[], T], clients: int) -> T:
        """Return the result of ``work``, halving the chunks whenever memory runs out.

        ``clients`` is the number of clients that ``work`` processes. It must be safe to repeat.
        """
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                self.size = min(self.size, clients)
            if self.size == 1:
                raise InputError(
                    "device: the device runs out of memory even with one client at a time; use a "
                    'smaller model or batch, or set device = "cpu"'
                )
            if self._is_fixed:
                raise InputError(
                    "chunk_size: the device runs out of memory at this size; lower it, or remove "
                    "it to let the run choose"
                )
            self.size //= 2


def _fitting_size(engine: Engine, x: torch.Tensor, samples: int) -> int:
    if x.is_cpu:
        budget = _CPU_ACTIVATIONS if engine.concurrent else _MAPPED_ACTIVATIONS
        most = 0 if engine.slow_because else budget // engine.activations(x)
        return min(max(most, _CPU_SAMPLES) // samples, _CPU_ENTRIES // max(1, engine.size))
    values = _ACTIVATION_COPIES * samples * engine.activations(x) + _WEIGHT_COPIES * engine.size
    clients = _memory_bytes(x.device) // 2 // (values * engine.weights().element_size())
    return min(_GPU_SAMPLES // samples, clients)


def _memory_bytes(device: torch.device) -> int:
    """Return the device's total memory in bytes.

    Using the free memory would make the chunks, and so the rounding, depend on other processes.
    """
    return torch.cuda.get_device_properties(device).total_memory
