"""A compressor of your own: a count sketch. Clients share its hash, so sketches add in the air.

Under [link], set compressor = { name = "custom_compressor.py:CountSketch", width = 10 }."""

from pydantic import Field
from torch import Tensor, as_tensor

from otaflsim.links import Compressor, Round


class CountSketch(Compressor):
    width: int = Field(10, ge=1)
    """The most entries in a bucket. Their signed sum is unbiased; feedback needs their mean."""

    def size(self, d: int) -> int:
        return -(-d // self.width)

    def _hash(self, round: Round, like: Tensor) -> tuple[Tensor, Tensor]:
        rng = round.key.numpy()  # The same draws in every call of a round.
        bucket = as_tensor(rng.permutation(round.d) % self.size(round.d), device=like.device)
        return bucket, as_tensor(rng.choice([-1, 1], round.d)).to(like)

    def compress(self, x: Tensor, round: Round) -> Tensor:
        bucket, sign = self._hash(round, x)
        return x.new_zeros(len(x), self.size(round.d)).index_add(1, bucket, sign * x)

    def recover(self, y: Tensor, round: Round, noise: float) -> Tensor:
        bucket, sign = self._hash(round, y)
        return sign * (y / bucket.bincount() if round.error_feedback else y)[bucket]
