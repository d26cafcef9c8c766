"""Compressed sensing of sparsified uploads, after Amiri and Gündüz's A-DSGD (arXiv 1901.00844)."""

from __future__ import annotations

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.core.settings import BadKey
from otaflsim.core.transfer import to_device_of
from otaflsim.links.compressors.base import Compressor, Fraction, largest, random_subset, share_of
from otaflsim.links.round import Round
from otaflsim.theory.compression import amp_transition


class Projection(Compressor):
    """Clients send a random projection of their top-k entries, and the server recovers the mean.

    A client sends A·top_k(x), where all share the matrix A of m rows. The server recovers by
    approximate message passing (AMP). A applies random signs and the Hartley transform, and keeps m
    random rows. It is scaled to columns of about unit norm, is new in each round, and is applied by
    FFT.
    """

    fraction: Fraction = 0.04
    """The fraction k/d of its entries that a client keeps before the projection."""
    measurements: Fraction = 0.4
    """The number of values that are sent, as a fraction m/d of the entries."""
    iterations: int = Field(30, ge=1, le=10_000)
    """The number of iterations of approximate message passing (AMP)."""
    recovery: Literal["unbiased", "sparse"] = "unbiased"
    """The estimate that the server uses. ``unbiased`` is AMP's estimate before its last soft
    threshold. ``sparse`` is the one after it, as in A-DSGD. The threshold removes much of the
    noise, but shrinks the estimate as a lower learning rate would."""

    @model_validator(mode="after")
    def _measures_enough(self) -> Self:
        if self.fraction > self.measurements:
            raise BadKey("fraction", "keeps more entries than there are measurements; lower it")
        return self

    @property
    def is_biased(self) -> bool:
        return self.fraction < 1

    def size(self, d: int) -> int:
        return share_of(d, self.measurements)

    def compress(self, x: torch.Tensor, round: Round) -> torch.Tensor:
        return _Sensing(round, self.size(round.d), x).apply(self._sparse(x))

    def recover(self, y: torch.Tensor, round: Round, noise: float) -> torch.Tensor:
        """Recover the mean by orthogonal AMP (Ma and Ping, 2017), as A has orthogonal rows.

        From p = 0: z = y − Ap, r = p + Aᵀz, x = soft(r, λτ), and p ← (x − a·r)/(1 − a). Here a is
        the share of x that is not zero, and τ² = (1 − δ)·‖z‖²/m + δ·noise, with δ = m/d.
        Each r is the mean plus an error of variance τ², so the last r is an unbiased estimate.
        """
        m, sensing = len(y), _Sensing(round, len(y), y)
        if m == round.d:
            return sensing.adjoint(y)
        delta, sigma = m / sensing.length, y.new_full([1], math.sqrt(noise))
        threshold, prior = amp_transition(delta).threshold, y.new_zeros(sensing.length)
        for _ in range(self.iterations):
            z = y - sensing.apply(prior)
            noisy = prior + sensing.adjoint(z)
            tau = torch.hypot(norms(z[None]) * math.sqrt((1 - delta) / m), sigma * math.sqrt(delta))
            own = noisy[: round.d]
            x = own.sign() * (own.abs() - threshold * tau.maximum(sigma)).clamp_min(0)
            active = (x != 0).sum().clamp_max(round.d - 1).to(y) / sensing.length
            prior = (sensing.padded(x) - active * noisy) / (1 - active)
        return x if self.recovery == "sparse" else own

    def delivered(self, values: torch.Tensor, x: torch.Tensor, round: Round) -> torch.Tensor:
        """Return the sparse upload, times the fraction of its measurements' energy that was sent.

        A client cannot know the error of the server's recovery, which depends on the others.
        """
        sparse = self._sparse(x)
        whole = norms(_Sensing(round, values.shape[1], x).apply(sparse))
        return sparse * (norms(values) / torch.where(whole > 0, whole, 1)).square()[:, None]

    def _sparse(self, x: torch.Tensor) -> torch.Tensor:
        kept = largest(x, share_of(x.shape[1], self.fraction))
        return torch.zeros_like(x).scatter(1, kept, x.gather(1, kept))


class _Sensing:
    """The round's matrix A [m, length], for uploads padded to a length that suits the FFT."""

    def __init__(self, round: Round, m: int, like: torch.Tensor) -> None:
        from scipy.fft import next_fast_len

        self.length = length = round.d if m == round.d else next_fast_len(round.d, real=True)
        flips = round.key.child("signs").numpy().integers(0, 2, length, bool)
        self._signs = (to_device_of(like, flips) * 2 - 1) * math.sqrt(length / m)
        self._rows = to_device_of(like, random_subset(round.key, length, m), torch.int64)

    def padded(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(x, (0, self.length - x.shape[-1]))

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return _hartley(self.padded(x) * self._signs).index_select(-1, self._rows)

    def adjoint(self, z: torch.Tensor) -> torch.Tensor:
        return _hartley(torch.zeros_like(self._signs).index_copy(-1, self._rows, z)) * self._signs


def _hartley(x: torch.Tensor) -> torch.Tensor:
    """Apply the Hartley transform, which is real, orthogonal and its own inverse."""
    spectrum = torch.fft.fft(x, norm="ortho")
    return spectrum.real - spectrum.imag
