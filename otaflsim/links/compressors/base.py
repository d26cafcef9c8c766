"""The base classes of compressors, with which clients send fewer values than an upload has."""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from otaflsim.core.declarations import still_holds
from otaflsim.core.family import Component
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.links.round import Round

Fraction = Annotated[float, Field(gt=0, le=1)]


class Compressor(Component):
    """The base class of compressors, which reduce the number of values in an upload.

    The clients `compress`, the link averages what they send, and the server calls `recover` on that
    mean. A compressor keeps no state. Draw whatever the clients and the server must agree on from
    ``round.key``.
    """

    has_own_indices: ClassVar[bool] = False
    """Whether each client picks its own positions, so that uploads cannot be added in the air.

    The server then calls `delivered` for each client in place of `recover`, and `index_bits` are
    charged.
    """

    is_exact: ClassVar[bool] = False
    """Whether ``digital`` sends its values as they are, in 32 bits each, without a quantiser."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not still_holds(cls, "is_biased", ["compress", "recover", "delivered"]):
            cls.is_biased = Compressor.is_biased  # type: ignore[method-assign]

    @abstractmethod
    def size(self, d: int) -> int:
        """Return the number of real values that an upload of d entries is compressed to."""

    @abstractmethod
    def compress(self, x: torch.Tensor, round: Round) -> torch.Tensor:
        """Compress the uploads ``x`` [n, d] to [n, size]. Row i belongs to ``round.clients[i]``."""

    @abstractmethod
    def recover(self, y: torch.Tensor, round: Round, noise: float) -> torch.Tensor:
        """Recover an estimate [d] from ``y`` [size], the received mean of the compressed values.

        ``noise`` is the variance of the noise on each value.
        """

    def delivered(self, values: torch.Tensor, x: torch.Tensor, round: Round) -> torch.Tensor:
        """Return the part [n, d] of the uploads ``x`` that the clients count as delivered.

        ``values`` [n, size] holds the compressed values that got through. Error feedback keeps the
        rest of ``x``. By default the result is `recover` applied to each row.
        """
        return torch.stack([self.recover(row, round, 0.0) for row in values])

    @property
    def is_biased(self) -> bool | None:
        """Whether it loses part of an upload on average, so that clients need error feedback.

        With None, the link finds that out from a few trial rounds on Gaussian entries.
        """
        return None

    def index_bits(self, d: int) -> int:
        """Return the bits that a client needs to send its indices, if it `has_own_indices`."""
        return 0


class Sparsifier(Compressor):
    """The base class of compressors in which each client picks k positions of its own.

    A client can then fit k to a digital link's slot. The positions cost their entropy, ⌈log₂ C(d,
    k)⌉ bits, which enumerative coding reaches.
    """

    has_own_indices: ClassVar[bool] = True

    fraction: Fraction = 0.1
    """The fraction k/d of the entries that a client keeps. Under ``link.slot_uses`` it is an upper
    limit."""

    def kept(self, d: int) -> int:
        """Return the number k of entries that are kept out of d."""
        return share_of(d, self.fraction)

    def keeping(self, k: int, d: int) -> Self:
        """Return a copy of this compressor that keeps k of d entries."""
        return self.model_copy(update={"fraction": k / d})

    def recover(self, y: torch.Tensor, round: Round, noise: float) -> torch.Tensor:
        raise TypeError("a mean of values from different positions has no meaning; see delivered")

    def index_bits(self, d: int) -> int:
        k = self.kept(d)
        nats = math.lgamma(d + 1) - math.lgamma(k + 1) - math.lgamma(d - k + 1)
        return math.ceil(nats / math.log(2) - 1e-9)


def share_of(d: int, fraction: float) -> int:
    """Return that fraction of d entries, rounded to a whole number and at least one."""
    return max(1, round(fraction * d))


def largest(x: torch.Tensor, k: int) -> torch.Tensor:
    """Return the positions [n, k] of each row's k largest magnitudes, in ascending order."""
    return x.detach().abs().topk(k, sorted=False).indices.sort().values


@lru_cache(maxsize=2)
def random_subset(key: Key, d: int, k: int) -> np.ndarray:
    """Draw k of d positions, in ascending order. They are cached for the chunks of a round."""
    return np.sort(key.numpy().choice(d, k, replace=False, shuffle=False))
