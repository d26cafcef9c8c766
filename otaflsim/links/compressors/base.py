"""The seam for sending fewer values than an upload has."""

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
    """Clients compress, the link averages what they send, and the server recovers from that mean.

    It keeps nothing. What the clients and the server must agree on is drawn from ``round.key``.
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
        """How many real values stand for d entries."""

    @abstractmethod
    def compress(self, x: torch.Tensor, round: Round) -> torch.Tensor:
        """Uploads [n, d] to values [n, size]. Row i is ``round.clients[i]``'s."""

    @abstractmethod
    def recover(self, y: torch.Tensor, round: Round, noise: float) -> torch.Tensor:
        """The mean of the values [size] to an estimate [d]. ``noise`` is a variance per value."""

    def delivered(self, values: torch.Tensor, x: torch.Tensor, round: Round) -> torch.Tensor:
        """What clients count as sent [n, d] of ``x``, if ``values`` [n, size] got through.

        Error feedback keeps the rest. By default it is what `recover` makes of each row.
        """
        return torch.stack([self.recover(row, round, 0.0) for row in values])

    @property
    def is_biased(self) -> bool | None:
        """Whether it loses part of an upload on average, so that clients need error feedback.

        With None, the link finds that out from a few trial rounds on Gaussian entries.
        """
        return None

    def index_bits(self, d: int) -> int:
        """The bits in which a client with its own indices says where its values belong."""
        return 0


class Sparsifier(Compressor):
    """Each client picks k positions of its own, so it can fit k to a digital link's slot.

    The positions cost their entropy, ⌈log₂ C(d, k)⌉ bits, which enumerative coding reaches.
    """

    has_own_indices: ClassVar[bool] = True

    fraction: Fraction = 0.1
    """k/d. Under ``link.slot_uses`` it is the most that a client keeps."""

    def kept(self, d: int) -> int:
        """k."""
        return share_of(d, self.fraction)

    def keeping(self, k: int, d: int) -> Self:
        """This compressor, for a client that keeps k of d entries."""
        return self.model_copy(update={"fraction": k / d})

    def recover(self, y: torch.Tensor, round: Round, noise: float) -> torch.Tensor:
        raise TypeError("a mean of values from different positions has no meaning; see delivered")

    def index_bits(self, d: int) -> int:
        k = self.kept(d)
        nats = math.lgamma(d + 1) - math.lgamma(k + 1) - math.lgamma(d - k + 1)
        return math.ceil(nats / math.log(2) - 1e-9)


def share_of(d: int, fraction: float) -> int:
    """That fraction of d entries, to the nearest whole number and at least one."""
    return max(1, round(fraction * d))


def largest(x: torch.Tensor, k: int) -> torch.Tensor:
    """The positions [n, k] of the largest magnitudes in each row of ``x``, in ascending order."""
    return x.detach().abs().topk(k, sorted=False).indices.sort().values


@lru_cache(maxsize=2)
def random_subset(key: Key, d: int, k: int) -> np.ndarray:
    """k of d positions, in ascending order. Every chunk of a round asks for the same ones."""
    return np.sort(key.numpy().choice(d, k, replace=False, shuffle=False))
