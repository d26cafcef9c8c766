"""Named random streams, so that no draw depends on the order of the others."""

from __future__ import annotations

import hashlib
import operator
from dataclasses import dataclass

from otaflsim.core.lazy import np, torch

_TWISTER = slice(24, 24 + 624 * 8)  # the Mersenne Twister's words in a CPU generator's saved state


@dataclass(frozen=True)
class Key:
    """Names one independent random stream.

    ``Key(seed).child("fading", round, client).numpy()`` gives the same draws whenever and wherever
    it is called. They are independent of the draws of any other key.
    """

    seed: int
    """The experiment's seed."""
    path: tuple[str | int, ...] = ()
    """The levels below the seed, such as a purpose, a round and a client."""

    def child(self, *parts: str | int) -> Key:
        """Return the key that has ``parts`` appended to this key's path."""
        plain = [part if isinstance(part, str) else operator.index(part) for part in parts]
        return Key(self.seed, (*self.path, *plain))

    def integer(self) -> int:
        """Return a 63-bit seed for a library that has its own generator.

        Some libraries keep fewer bits of it.
        """
        address = repr((operator.index(self.seed), self.path)).encode()
        return int.from_bytes(hashlib.blake2b(address, digest_size=8).digest(), "big") >> 1

    def numpy(self) -> np.random.Generator:
        """Return a fresh numpy generator, whose draws are the same on every device."""
        return np.random.Generator(np.random.PCG64(self.integer()))

    def torch(self, device: torch.device | str = "cpu") -> torch.Generator:
        """Return a fresh torch generator for ``device``, seeded with all 63 bits."""
        generator = torch.Generator(device).manual_seed(self.integer())
        if generator.device.type == "cpu":
            # manual_seed keeps 32 bits here, so two of 77,000 addresses would share a stream.
            state = generator.get_state()
            words = state.numpy()[_TWISTER].view(np.uint64)
            words[:] = self.numpy().integers(2**32, size=len(words))
            generator.set_state(state)
        return generator
