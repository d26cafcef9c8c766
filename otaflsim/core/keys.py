"""Randomness addressed by name, so that no draw depends on the order of the others."""

from __future__ import annotations

import hashlib
import operator
from dataclasses import dataclass

from otaflsim.core.lazy import np, torch


@dataclass(frozen=True)
class Key:
    """The address of one private random stream.

    ``Key(seed).child("fading", round, client).numpy()`` gives the same draws whenever and
    wherever it is called, independent of those of any other address. `torch` is weaker: see there.
    """

    seed: int
    """The experiment's seed."""
    path: tuple[str | int, ...] = ()
    """The levels below the seed, such as a purpose, a round and a client."""

    def child(self, *parts: str | int) -> Key:
        """The key one or more levels below this one."""
        plain = (part if isinstance(part, str) else operator.index(part) for part in parts)
        return Key(self.seed, (*self.path, *plain))

    def integer(self) -> int:
        """A 63-bit seed, for libraries that own their generator. Some keep fewer bits."""
        address = repr((operator.index(self.seed), self.path)).encode()
        return int.from_bytes(hashlib.blake2b(address, digest_size=8).digest(), "big") >> 1

    def numpy(self) -> np.random.Generator:
        """A fresh generator. Use it for new draws: it keeps all 63 bits, and knows no device."""
        return np.random.Generator(np.random.PCG64(self.integer()))

    def torch(self, device: torch.device | str = "cpu") -> torch.Generator:
        """A fresh torch generator. On a CPU it keeps only 32 bits of the seed.

        So two of n addresses share their draws with a chance of about n²/2³³, which is 1% at
        10,000. Where that matters, draw from `numpy`.
        """
        return torch.Generator(device).manual_seed(self.integer())
