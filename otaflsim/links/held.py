"""A buffer of bounded memory, for uploads that cannot be sent until all clients have reported."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from typing import IO

from otaflsim.core.lazy import np, torch
from otaflsim.links.batch import Rows

HELD_BYTES = 2**28
"""The number of bytes that are kept in memory. The rest goes to a temporary file."""


class Held:
    """A first-in, first-out buffer for chunks of uploads."""

    def __init__(self) -> None:
        self._chunks: list[tuple[Rows, torch.Tensor | torch.device]] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        self._bytes += values.nbytes
        if self._bytes <= HELD_BYTES or values.requires_grad:
            self._chunks.append((rows, values.clone()))
            return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        np.save(self._file, values.cpu().numpy())
        self._chunks.append((rows, values.device))

    def release(self) -> Iterator[tuple[Rows, torch.Tensor]]:
        if self._file:
            self._file.seek(0)
        while self._chunks:
            rows, kept = self._chunks.pop(0)
            if isinstance(kept, torch.device):
                assert self._file
                kept = torch.from_numpy(np.load(self._file)).to(kept)
            yield rows, kept
        if self._file:
            self._file.close()
