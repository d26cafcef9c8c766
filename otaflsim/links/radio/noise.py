"""The noise at the antennas: how strong it is, by whichever key sets it, and its draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, TypeAlias

from pydantic import Field

from otaflsim.channels.noise import stable
from otaflsim.core.draws import Draws
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import Settings
from otaflsim.theory import aggregation
from otaflsim.waveforms import Frame, to_bins

Decibels = Annotated[float, Field(ge=-100, le=300)]


@dataclass(frozen=True)
class RelativeNoise:
    """Noise that is set by ``snr_db`` or ``power``, relative to the signal.

    On a bin, σ² = s²/snr, where s is the rms of symbols at the power budget.
    """

    follows_scale: ClassVar[bool] = True

    snr_db: float

    @property
    def power(self) -> float:
        """The noise power relative to the power budget, σ²/s²."""
        return 10 ** (-self.snr_db / 10)

    def rms(self, scale: torch.Tensor, clients: int, channel_rms: float) -> torch.Tensor:
        """Return the noise's σ on a bin, for a channel that is scaled to E|H|² = 1."""
        return scale * math.sqrt(self.power)

    def achieved_snr_db(self, scale: torch.Tensor, rms: torch.Tensor) -> torch.Tensor:
        return torch.full_like(scale, self.snr_db)

    def after_gain(self, power: float, mean: float) -> RelativeNoise:
        """Return the same physical noise, after E|H|² and E|H| have grown by these factors."""
        return RelativeNoise(self.snr_db + 10 * math.log10(power))

    def variance_in_mean(self, updates: np.ndarray, channel_power: float) -> float:
        """Return the σ_g² of eq. 13, when ``updates`` [N, d] are summed and divided by N."""
        return aggregation.noise_variance(updates, self.power) * channel_power / len(updates) ** 2


@dataclass(frozen=True)
class FixedNoise:
    """Noise that is set by ``sigma_g``, whatever the size of the signal.

    Each entry of ξ in (1/N) Σ h_n·x_n + ξ (eq. 13) has this standard deviation.
    """

    follows_scale: ClassVar[bool] = False
    power: ClassVar[float] = 0.0

    sigma_g: float

    def rms(self, scale: torch.Tensor, clients: int, channel_rms: float) -> torch.Tensor:
        # A product overflows to infinity, and so diverges, where full_like would raise.
        return torch.ones_like(scale) * (math.sqrt(2) * clients * self.sigma_g / channel_rms)

    def achieved_snr_db(self, scale: torch.Tensor, rms: torch.Tensor) -> torch.Tensor:
        return torch.where(rms > 0, 20 * (scale / rms).log10(), math.inf)

    def after_gain(self, power: float, mean: float) -> FixedNoise:
        return FixedNoise(self.sigma_g / mean)

    def variance_in_mean(self, updates: np.ndarray, channel_power: float) -> float:
        return self.sigma_g**2


NoiseLevel: TypeAlias = RelativeNoise | FixedNoise


@dataclass(frozen=True)
class NoiseOfEach:
    """A level for each member of a batch, under a scheme that does not plan for the noise."""

    power: ClassVar[float] = math.nan

    levels: Sequence[NoiseLevel]

    @property
    def follows_scale(self) -> bool:
        return self.levels[0].follows_scale

    def rms(self, scale: torch.Tensor, clients: int, channel_rms: float) -> torch.Tensor:
        each = zip(self.levels, scale, strict=True)
        return torch.stack([level.rms(own, clients, channel_rms) for level, own in each])

    def achieved_snr_db(self, scale: torch.Tensor, rms: torch.Tensor) -> torch.Tensor:
        each = zip(self.levels, scale, rms, strict=True)
        return torch.stack([level.achieved_snr_db(*own) for level, *own in each])


class Interference(Settings):
    """Impulsive interference that fills the band, added to the noise."""

    alpha: float = Field(default=1.5, ge=0.5, le=2)
    """The tail index α of the symmetric α-stable distribution. Below 2 its variance is infinite."""
    level_db: float = Field(default=0.0, ge=-100, le=200)
    """The strength of the interference relative to the noise, in dB. At 0 dB and α = 2, the two
    have the same distribution."""


@dataclass(frozen=True)
class Noise:
    """The noise of one link."""

    level: NoiseLevel | NoiseOfEach
    interference: Interference | None

    def draw(self, draws: Draws, frame: Frame, like: torch.Tensor) -> torch.Tensor:
        """Draw samples, or bins, in the shape of ``like``. The Gaussian part is CN(0, 1)."""
        each = like.shape[1 + (draws.clients is not None) :]
        noise = draws.noise(each.numel(), like.device).unflatten(-1, each).to(like)
        if self.interference:
            # Impulses are drawn at the bandwidth, so that oversampling does not change their law.
            shape = *each[:-1], frame.blocks_in(each[-1]), frame.size
            impulses = stable(draws.child("interference"), shape, self.interference.alpha).to(like)
            bins = frame.in_use(to_bins(impulses))
            noise += frame.modulate(bins) * 10 ** (self.interference.level_db / 20)
        return noise
