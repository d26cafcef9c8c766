"""The link budget, which derives the mean SNR from transmit power, path loss and noise floor."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pydantic import Field

from otaflsim.channels.base import Channel, Grid
from otaflsim.channels.cell import Cell
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.settings import Settings

_SNR_RANGE_DB = -100, 300
# A mean gain above the first, with an SNR above the second, means that path loss is missing.
_NORMALISED_GAIN_DB, _IMPLAUSIBLE_SNR_DB = -20, 80


class Power(Settings):
    """The clients' transmit power and the server's noise floor, in physical units.

    A client's SNR is its power times its mean channel gain, over the noise in the bins in use.
    """

    tx_dbm: float = Field(23.0, ge=-200, le=100)
    """A client's maximum transmit power in dBm, averaged over a round. NR's usual power class has
    23 dBm."""
    noise_dbm_hz: float = Field(-174.0, ge=-300, le=0)
    """The noise power spectral density in dBm/Hz. Thermal noise at 290 K has −174."""
    noise_figure_db: float = Field(0.0, ge=0, le=100)
    """The noise figure of the server's receiver in dB, which adds to the noise density."""


@dataclass(frozen=True)
class LinkBudget:
    """A channel together with the link's ``power`` and ``cell``.

    If it has neither, gains and powers stay normalised.
    """

    channel: Channel
    power: Power | None
    cell: Cell | None

    @property
    def is_set(self) -> bool:
        return bool(self.power or self.cell)

    @property
    def propagation(self) -> Channel:
        """The channel with its long-term gains, scaled to E|H| = 1 if a budget `is_set`."""
        return self.channel.with_path_loss(self.cell) if self.is_set else self.channel

    @property
    def watts(self) -> float:
        """Each client's power budget in watts."""
        return 10 ** (self.power.tx_dbm / 10 - 3) if self.power else 1.0

    def mean_snr_db(self, snr_db: float | None, key: Key, grid: Grid) -> float | None:
        """Return the SNR in dB at the population's mean gain, given the key ``snr_db`` or None."""
        if self.power:
            noise_dbm = self.power.noise_dbm_hz + _db(grid.bandwidth_hz * grid.occupied)
            gain_db = _db(self.propagation.unscaled_power(key, grid))
            mean = self.power.tx_dbm + gain_db - noise_dbm - self.power.noise_figure_db
            if not self.cell and gain_db > _NORMALISED_GAIN_DB and mean > _IMPLAUSIBLE_SNR_DB:
                raise InputError(
                    f"link.power: this channel's mean gain is {gain_db:.0f} dB, so it has no path "
                    f"loss, and the SNR would be {mean:.0f} dB; give its true gains, add a "
                    "link.cell, or set link.snr_db in place of link.power"
                )
        elif self.cell and snr_db is not None:
            mean = snr_db + _db(self.propagation.mean_path_gain(key, grid) / self.cell.edge_gain)
        else:
            return snr_db
        if not _SNR_RANGE_DB[0] <= mean <= _SNR_RANGE_DB[1]:
            raise InputError(
                f"link.{'power' if self.power else 'cell'}: gives a mean SNR of {mean:.0f} dB, "
                "outside −100 to 300; check the units of the gains, the distances and the powers"
            )
        return mean


def _db(ratio: float) -> float:
    return 10 * math.log10(ratio)
