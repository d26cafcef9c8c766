"""Counter-based random draws, which fill a batch of rounds in one call."""

from __future__ import annotations

import math
import threading
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import to_device_of

LARGE = 2**16
"""The number of values for one key from which a GPU draws them itself. They then have the same
distribution as on a CPU, but different values."""
_WORDS_IN_A_BLOCK = 4  # of 64 bits, for each value of Philox's counter
# Clients with consecutive ids share one random stream, as long as its part for one round stays
# short.
_MOST_SHARING, _SHARED_WORDS = 32, 512
_thread = threading.local()


@dataclass(frozen=True)
class Draws(Sequence[Key]):
    """Draws the random values of one purpose, for consecutive rounds and optionally for clients.

    Every result has the leading axes [rounds] or [rounds, clients]. A value depends only on the
    key, the round, the client and the requested shape. It does not depend on the other rounds or
    clients that are drawn with it. If there is only one round, the object is also a sequence with a
    private `Key` for each client.
    """

    key: Key
    rounds: range
    clients: Sequence[int] | None = None

    def child(self, *parts: str | int) -> Draws:
        """Return the draws of a narrower purpose."""
        return Draws(self.key.child(*parts), self.rounds, self.clients)

    def for_clients(self, clients: Sequence[int]) -> Draws:
        """Return the draws of the same purpose and rounds for these ``clients``."""
        return Draws(self.key, self.rounds, clients)

    def member(self, index: int) -> Draws:
        """Return the draws of one round of the batch."""
        return Draws(self.key, self.rounds[index : index + 1], self.clients)

    @property
    def round_key(self) -> Key:
        """A key for the first round, for code that needs a generator of its own."""
        return self.key.child(self.rounds[0])

    def __len__(self) -> int:
        return len(self.clients or ())

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return self.for_clients((self.clients or ())[row])
        if len(self.rounds) > 1:
            raise InputError(
                "link.scheme: encode reads a row's key, which differs between the rounds of a "
                "batch; remove takes_batches from the class that defines it"
            )
        return self.key.child(self.rounds[0], (self.clients or ())[row])

    def symmetric(self, *shape: int) -> torch.Tensor:
        """Draw doubles that are uniform on (−1, 1)."""
        words = torch.from_numpy(self._words(math.prod(shape)))
        return words.double().mul_(2.0**-63 * (1 - 2.0**-53)).unflatten(-1, shape)

    def complex_normal(self, *shape: int) -> torch.Tensor:
        """Draw CN(0, 1) values in double precision. Each part is erf⁻¹ of a uniform value."""
        return torch.view_as_complex(self.symmetric(*shape, 2).erfinv_())

    def noise(self, count: int, device: torch.device, part: range | None = None) -> torch.Tensor:
        """Draw ``count`` CN(0, 1) values in single precision, or only a ``part`` of them.

        The values are on the CPU, unless they are so many that ``device`` draws them itself.
        """
        if part is None and is_drawn_on(device, 2 * count):
            return self._on_device(torch.randn, count, device, torch.complex64)
        halves = torch.from_numpy(self._words(count, part).view(np.int32))
        parts = halves.float().mul_(2.0**-31 * (1 - 2.0**-24)).erfinv_()
        return torch.view_as_complex(parts.unflatten(-1, (-1, 2)))

    def uniform(self, count: int, like: torch.Tensor) -> torch.Tensor:
        """Draw ``count`` values from [0, 1], with the device and the real type of ``like``."""
        if is_drawn_on(like.device, count):
            return self._on_device(torch.rand, count, like.device, like.dtype)
        halves = torch.from_numpy(self._words(-(-count // 2)).view(np.int32))[..., :count]
        return to_device_of(like, halves.float().mul_(2.0**-32).add_(0.5))

    def _words(self, count: int, part: range | None = None) -> np.ndarray:
        """Return the ``count`` random int64 of each round and client, or a ``part`` of them."""
        if self.clients is None:
            return _stream(self.key, self.rounds, count, part or range(count))
        size = min(max(_SHARED_WORDS // count, 1), _MOST_SHARING)
        parts, whole = [], range(size * count)
        for group, own in groupby(sorted(self.clients), lambda client: client // size):
            words = _stream(self.key.child(group), self.rounds, len(whole), whole)
            places = [client % size for client in own]
            is_run = places == list(range(places[0], places[-1] + 1))
            chosen = slice(places[0], places[-1] + 1) if is_run else places
            parts.append(words.reshape(len(words), size, count)[:, chosen])
        words = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        if (ascending := sorted(self.clients)) == list(self.clients):
            return words
        return words.take([bisect_left(ascending, client) for client in self.clients], 1)

    def _on_device(
        self, sampler: Any, count: int, device: torch.device, dtype: torch.dtype
    ) -> torch.Tensor:
        members = map(self.member, range(len(self.rounds)))
        keys = [key for m in members for key in ([m.round_key] if m.clients is None else m)]
        rows = [sampler(count, generator=k.torch(device), device=device, dtype=dtype) for k in keys]
        values = torch.stack(rows)
        return values if self.clients is None else values.unflatten(0, (len(self.rounds), -1))


def _stream(key: Key, rounds: range, count: int, part: range) -> np.ndarray:
    """Return a ``part`` of each round's ``count`` words. A round starts on a whole block."""
    blocks = -(-count // _WORDS_IN_A_BLOCK)
    skipped, first = divmod(part.start, _WORDS_IN_A_BLOCK)
    # Each length has a stream of its own, since rounds of different lengths would overlap in one.
    generator = _philox((key.integer(), blocks), int(rounds[0]) * blocks + skipped)
    length = blocks * _WORDS_IN_A_BLOCK if len(rounds) > 1 else first + len(part)
    return generator.random_raw((len(rounds), length)).view(np.int64)[:, first : first + len(part)]


def _philox(key: tuple[int, int], counter: int) -> np.random.Philox:
    """Return this thread's generator, set to ``key`` and ``counter``.

    Making a new generator would take ten times as long.
    """
    if not hasattr(_thread, "philox"):
        _thread.philox = np.random.Philox(0)
        _thread.unused = _thread.philox.state
    words = [counter >> shift & (2**64 - 1) for shift in (0, 64, 128, 192)]
    _thread.philox.state = _thread.unused | {"state": {"counter": words, "key": key}}
    return _thread.philox


def is_drawn_on(device: torch.device, count: int) -> bool:
    """Return whether ``device`` draws ``count`` values itself, in place of the CPU."""
    return device.type != "cpu" and count >= LARGE


def normal(keys: Sequence[Key], count: int, like: torch.Tensor) -> torch.Tensor:
    """Draw N(0, 1) values [keys, count], with the device and the real type of ``like``."""
    if is_drawn_on(like.device, count):
        rows = [like.new_empty(count).normal_(generator=key.torch(like.device)) for key in keys]
        return torch.stack(rows)
    draws = [key.numpy().standard_normal(count, np.float32) for key in keys]
    return to_device_of(like, np.stack(draws))
