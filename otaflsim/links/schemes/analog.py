"""The uplink of the OTA-FOMAML paper (eqs. 9 to 13)."""

from __future__ import annotations

from typing import ClassVar, Self

from pydantic import Field, model_validator

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey
from otaflsim.links.noise import FixedNoise, NoiseLevel
from otaflsim.links.plan import Csi, Plan, align
from otaflsim.links.scheme import Scheme
from otaflsim.theory import aggregation


class Analog(Scheme):
    """Clients correct only their phase, so the server gets (1/N) Σ |H_n|·x_n + ξ."""

    scaled_for_average_gain: ClassVar[bool] = True

    sigma_g: float | None = Field(None, ge=0)
    """The standard deviation of each entry of ξ. It sets the noise in place of ``snr_db``."""
    debias: bool = False
    """Divide the estimate, ξ included, by μ_h."""

    def plan(self, csi: Csi) -> Plan:
        gain = csi.rms / len(csi.response) / self._divisor
        return Plan(align(csi.response[:, 0]), torch.full((1, 1), gain, dtype=torch.float64))

    @property
    def nominal_gain(self) -> float:
        return self.channel.mu_h / self._divisor

    @property
    def _divisor(self) -> float:
        return self.channel.mu_h if self.debias else 1.0

    @property
    def antenna_noise(self) -> NoiseLevel:
        return super().antenna_noise if self.sigma_g is None else FixedNoise(self.sigma_g)

    def closed_form_mse(self, updates: np.ndarray) -> float | None:
        moments = self.channel.moments(Key(0), self.grid(population=len(updates)))
        error = self.impairments.csi_error
        if error and not moments.is_rayleigh:
            return None
        gain = aggregation.aligned_gain(moments.mean, moments.power, error)
        gain = gain.with_phase_error(self.impairments.phase).scaled(1 / self._divisor)
        noise = self.antenna_noise.in_mean(updates, moments.power)
        return aggregation.fading_mse(updates, gain, noise / self._divisor**2)

    @model_validator(mode="after")
    def _settle_noise(self) -> Self:
        if self.sigma_g is not None:
            self._replace_snr("sigma_g")
            if self.power:
                raise BadKey("sigma_g", "sigma_g and power both set the noise; keep one")
        if self.sigma_g is not None and self.pilots:
            problem = "need an SNR to be sent at, and sigma_g gives none"
            raise BadKey("pilots", f"{problem}; set link.snr_db or link.power")
        if self.sigma_g == 0 and self.impairments.interference:
            raise BadKey("sigma_g", "interference is sized by the noise; give a σ_g above 0")
        if self.sigma_g == 0 and self.privacy:
            raise BadKey("sigma_g", "privacy comes from the noise; give a σ_g above 0")
        return self
