"""The uplink of the OTA-FOMAML paper (eqs. 9 to 13)."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from otaflsim.channels.base import Channel
from otaflsim.channels.client_arrays import rayleigh_mean_gain
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.plan import Csi, Plan, align
from otaflsim.links.scheme import Scheme
from otaflsim.theory import aggregation


class Analog(Scheme):
    """Clients correct only their phase, so the server receives (1/N) Σ |H_n|·x_n plus noise ξ."""

    takes_batches: ClassVar[bool] = True

    sigma_g: float | None = Field(None, ge=0, le=1e30)
    """The standard deviation σ_g of each entry of the noise ξ in the estimate. It sets the noise in
    place of ``snr_db``."""
    debias: bool = False
    """Whether the server divides the estimate, with its noise, by the mean channel gain μ_h."""

    def plan(self, csi: Csi) -> Plan:
        gain = csi.rms / csi.response.shape[-3] / self._divisor(csi.channel)
        return Plan(align(csi.response[..., 0, :]), torch.full((1, 1), gain, dtype=torch.float64))

    @property
    def fixed_noise(self) -> float | None:
        return self.sigma_g

    def is_scaled_for_average_gain(self, link: AirKeys) -> bool:
        return True

    def nominal_gain(self, channel: Channel) -> float:
        return channel.mu_h / self._divisor(channel)

    def _divisor(self, channel: Channel) -> float:
        return channel.mu_h if self.debias else 1.0

    @property
    def predicts_beams(self) -> bool:
        return True

    def closed_form_mse(self, link: AirKeys, updates: np.ndarray) -> float | None:
        moments = link.channel.moments(Key(0), link.grid(population=len(updates)))
        error, divisor = link.impairments.csi_error, self._divisor(link.channel)
        if (error or link.client_antennas > 1) and not moments.is_rayleigh:
            return None
        ratio = rayleigh_mean_gain(link.client_antennas) if link.client_antennas > 1 else 1.0
        mean, divisor = moments.mean * ratio, divisor * ratio
        gain = aggregation.aligned_gain(mean, moments.power, error, link.client_antennas)
        gain = gain.with_phase_error(link.impairments.phase).scaled(1 / divisor)
        noise = link.antenna_noise.variance_in_mean(updates, moments.power)
        is_real = link.packing == "real"
        return aggregation.fading_mse(updates, gain, noise / divisor**2, is_real=is_real)

    def check_link(self, link: AirKeys) -> None:
        if self.sigma_g is not None and link.power:
            raise BadKey("sigma_g", "sigma_g and power both set the noise; keep one of them")
        if self.sigma_g is not None and link.pilots:
            problem = "need an SNR to be sent at, and sigma_g gives none"
            raise BadKey("pilots", f"{problem}; set link.snr_db or link.power")
        if self.sigma_g == 0 and link.impairments.interference:
            raise BadKey(
                "sigma_g",
                "the level of the interference is relative to the noise; give a σ_g above 0",
            )
        if self.sigma_g == 0 and link.privacy:
            raise BadKey("sigma_g", "privacy comes from the noise; give a σ_g above 0")
