"""The noise at the antennas: how strong it is, by whichever key sets it, and its draws."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, TypeAlias

from pydantic import Field

from otaflsim.channels.noise import gaussian, stable
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import Settings
from otaflsim.links.transmission import Transmission
from otaflsim.theory import aggregation
from otaflsim.waveforms import Frame, to_bins

Decibels = Annotated[float, Field(ge=-100, le=300)]


@dataclass(frozen=True)
class RelativeNoise:
    """``snr_db``: σ² = s²/snr on each bin, where s is the rms of symbols at the power budget."""

    follows_scale: ClassVar[bool] = True

    snr_db: float

    @property
    def power(self) -> float:
        """σ²/s²."""
        return 10 ** (-self.snr_db / 10)

    def rms(self, scale: torch.Tensor, clients: int, channel_rms: float) -> torch.Tensor:
        """σ, for a channel that is scaled to E|H|² = 1."""
        return scale * math.sqrt(self.power)

    def achieved_snr_db(self, scale: float, rms: float) -> float:
        return self.snr_db

    def in_mean(self, updates: np.ndarray, channel_power: float) -> float:
        """σ_g² of eq. 13, when ``updates`` [N, d] are summed and divided by N."""
        return aggregation.noise_variance(updates, self.power) * channel_power / len(updates) ** 2


@dataclass(frozen=True)
class FixedNoise:
    """``sigma_g``: each entry of ξ in (1/N) Σ h_n·x_n + ξ (eq. 13) has this standard deviation."""

    follows_scale: ClassVar[bool] = False
    power: ClassVar[float] = 0.0

    sigma_g: float

    def rms(self, scale: torch.Tensor, clients: int, channel_rms: float) -> torch.Tensor:
        return scale.new_tensor(math.sqrt(2) * clients * self.sigma_g / channel_rms)

    def achieved_snr_db(self, scale: float, rms: float) -> float:
        if not rms:
            return math.inf
        return 20 * math.log10(scale / rms) if scale / rms else -math.inf

    def in_mean(self, updates: np.ndarray, channel_power: float) -> float:
        return self.sigma_g**2


NoiseLevel: TypeAlias = RelativeNoise | FixedNoise


class Interference(Settings):
    """Impulsive interference that fills the band, added to the noise."""

    alpha: float = Field(default=1.5, ge=0.5, le=2)
    """The tail index of the symmetric α-stable law. Below 2 its variance is infinite."""
    level_db: float = Field(default=0.0, ge=-100, le=200)
    """Its strength over the noise: at 0 dB and α = 2 the two have the same law."""


@dataclass(frozen=True)
class Noise:
    """The noise of one link."""

    level: NoiseLevel
    interference: Interference | None

    def draw(
        self, transmission: Transmission, frame: Frame, antenna: int, like: torch.Tensor
    ) -> torch.Tensor:
        """Complex samples, or bins, in the shape of ``like``; the Gaussian part has σ² = 2."""
        noise = gaussian(transmission.stream_key("noise", antenna), like.shape).to(like)
        if self.interference:
            # Impulses are drawn at the bandwidth, so that oversampling does not change their law.
            blocks = like.shape[-1] // (frame.length * frame.bank.oversampling)
            key = transmission.stream_key("interference", antenna)
            impulses = stable(key, (blocks, frame.bins), self.interference.alpha).to(like)
            noise += frame.modulate(to_bins(impulses)) * 10 ** (self.interference.level_db / 20)
        return noise
