"""Between an upload and its symbols: what a scheme defines, and what may be put around that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of


class Coder(Protocol):
    """These steps are described on `Scheme`."""

    def uses(self, d: int) -> int: ...
    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor: ...
    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor: ...
    def level(self, upload: torch.Tensor) -> torch.Tensor: ...
    def scale(self, levels: torch.Tensor) -> torch.Tensor: ...


class RealSymbols:
    """One real entry on each waveform, as eq. 9 is printed. The server keeps the real part."""

    def __init__(self, inner: Coder) -> None:
        self.level = inner.level

    def uses(self, d: int) -> int:
        return d

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        return torch.complex(upload, torch.zeros_like(upload))

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        return symbols.real.contiguous()

    def scale(self, levels: torch.Tensor) -> torch.Tensor:
        return levels.max()


class Interleaved:
    """A permutation and signs that all clients share, which make any upload look like noise."""

    def __init__(self, inner: Coder, key: Key, d: int) -> None:
        self._inner, rng = inner, key.numpy()
        self.uses, self.level, self.scale = inner.uses, inner.level, inner.scale
        self._order = torch.from_numpy(rng.permutation(d))
        self._signs = torch.from_numpy(2 * rng.integers(0, 2, d, "int8") - 1)

    def encode(self, upload: torch.Tensor, keys: Sequence[Key]) -> torch.Tensor:
        order, signs = self._on_device_of(upload)
        return self._inner.encode(upload.index_select(-1, order) * signs, keys)

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        shuffled = self._inner.decode(symbols, levels, d)
        order, signs = self._on_device_of(shuffled)
        return torch.empty_like(shuffled).index_copy(-1, order, shuffled * signs)

    def _on_device_of(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._order.device != like.device:
            self._order = to_device_of(like, self._order, torch.int64)
            self._signs = to_device_of(like, self._signs, torch.int8)
        return self._order, self._signs
