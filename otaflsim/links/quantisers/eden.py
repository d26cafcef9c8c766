"""EDEN, after Vargaftik et al. (ICML 2022)."""

from __future__ import annotations

import math
from functools import cache
from typing import ClassVar

from pydantic import Field

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import np, torch
from otaflsim.core.norms import norms
from otaflsim.core.transfer import to_device_of
from otaflsim.links.costs import SIDE_BITS
from otaflsim.links.quantisers.base import Quantiser, nonzero
from otaflsim.theory.digital import lloyd_max

_RADIX = 32  # the transform goes through matrices of this size, which is quicker than in pairs


class Eden(Quantiser):
    """Rotates the values at random, and rounds them to the best levels for Gaussian values.

    The values are padded to a length n that is a power of two, and the padding is charged. Random
    signs and a Hadamard transform rotate them into z. The client sends the Lloyd-Max levels c that
    are nearest to √n·z/‖z‖, and S = ‖z‖²/⟨c, z⟩. The server rotates S·c back. Each client has its
    own rotation in each round. It takes 1 to 8 bits.
    """

    widths: ClassVar[range] = range(1, 9)
    is_biased: ClassVar[bool] = False
    sends_scale: ClassVar[bool] = True

    passes: int = Field(2, ge=1, le=8)
    """The number of times that the random signs and the transform are applied. One pass, as in the
    authors' code, leaves a bias on sparse values."""

    def message_bits(self, size: int, bits: int) -> int:
        return _padded(size) * bits + SIDE_BITS

    def quantise(self, values: torch.Tensor, bits: int, draws: Draws) -> torch.Tensor:
        size, lengths = values.shape[-1], norms(values)[..., None]
        n = _padded(size)
        signs = draws.uniform(self.passes * n, values).lt_(0.5).mul_(2).sub_(1).split(n, -1)
        z = torch.nn.functional.pad(values / nonzero(lengths) * math.sqrt(n), (0, n - size))
        for own in signs:
            z = _hadamard(z * own)
        levels = to_device_of(values, lloyd_max(bits))
        c = levels[torch.bucketize(z.contiguous(), (levels[1:] + levels[:-1]) / 2)]
        scale = lengths * (math.sqrt(n) / nonzero((c * z).sum(-1, keepdim=True)))
        for own in reversed(signs):
            c = _hadamard(c) * own
        return c[..., :size] * scale


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _hadamard(x: torch.Tensor) -> torch.Tensor:
    """Apply the orthonormal Hadamard transform, which is its own inverse, to the last axis."""
    left = x.shape[-1]
    while left > 1:
        # Each step transforms the last digit of the index, and moves that digit to the front.
        m = min(left, _RADIX)
        x = (x.unflatten(-1, (-1, m)) @ to_device_of(x, _matrix(m))).mT.flatten(-2)
        left //= m
    return x


@cache
def _matrix(m: int) -> np.ndarray:
    return np.kron([[1, 1], [1, -1]], _matrix(m // 2)) / math.sqrt(2) if m > 1 else np.ones((1, 1))
