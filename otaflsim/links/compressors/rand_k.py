"""Random sparsification with a mask that all clients share."""

from __future__ import annotations

from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of
from otaflsim.links.compressors.base import Compressor, Fraction, random_subset, share_of
from otaflsim.links.round import Round


class RandK(Compressor):
    """All clients send the same k entries, drawn anew each round, so no indices are sent.

    Without error feedback the server multiplies by d/k, which leaves no bias and a variance of
    (d/k − 1)·‖x‖².
    """

    fraction: Fraction = 0.1
    """The fraction k/d of the entries that are sent."""

    @property
    def is_biased(self) -> bool:
        return False

    def size(self, d: int) -> int:
        return share_of(d, self.fraction)

    def compress(self, x: torch.Tensor, round: Round) -> torch.Tensor:
        return x.index_select(-1, self._mask(x, round))

    def recover(self, y: torch.Tensor, round: Round, noise: float) -> torch.Tensor:
        gain = 1 if round.error_feedback else round.d / y.shape[-1]
        return y.new_zeros(*y.shape[:-1], round.d).index_copy(-1, self._mask(y, round), gain * y)

    def delivered(self, values: torch.Tensor, x: torch.Tensor, round: Round) -> torch.Tensor:
        return self.recover(values, round, 0.0)

    def _mask(self, like: torch.Tensor, round: Round) -> torch.Tensor:
        return to_device_of(
            like, random_subset(round.key, round.d, self.size(round.d)), torch.int64
        )
