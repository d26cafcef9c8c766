"""Resource-element energy difference, after Chen and Bozorgasl (2026)."""

from __future__ import annotations

from functools import lru_cache
from typing import ClassVar

from pydantic import Field

from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import to_device_of
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.radio.fading import is_flat_rayleigh
from otaflsim.links.schemes.energy_sum import EnergySum, energy_of


class Reed(EnergySum):
    """Clients send an entry's positive and negative parts as energies, which the server subtracts.

    The noise cancels on average, so the estimate is unbiased over fading without any CSI.
    """

    takes_batches: ClassVar[bool] = True

    chips: int = Field(1, ge=1, le=64)
    """The number M of symbol pairs that carry each entry. The pairs fade independently only under
    multipath."""

    def uses(self, d: int) -> int:
        return 2 * self.chips * d

    def energies(self, upload: torch.Tensor) -> torch.Tensor:
        if self.chips > 1:
            order = _orders(self.chips, upload.shape[-1])[0].flatten()
            upload = upload.index_select(-1, to_device_of(upload, order, torch.int64))
        # A pair lies side by side, so that it fades alike. The 2 makes the mean energy mean |x|.
        return torch.stack([upload, -upload], -1).relu().flatten(-2) * 2

    def level(self, upload: torch.Tensor) -> torch.Tensor:
        return upload.abs().mean(-1).sqrt()

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        plus, minus = energy_of(symbols).unflatten(-1, (self.chips, d, 2)).unbind(-1)
        places = to_device_of(plus, _orders(self.chips, d)[1], torch.int64)
        return (plus - minus).gather(-1, places.expand_as(plus)).mean(-2) / 2

    def closed_form_mse(self, link: AirKeys, updates: np.ndarray) -> float | None:
        """Compute the MSE per entry under flat Rayleigh fading.

        All chips share one fade, so Σx², the variance of Σ|H|²x, does not fall with M.
        """
        if not is_flat_rayleigh(link.channel, link.grid(population=len(updates))):
            return None
        noise = link.antenna_noise.power * np.abs(updates).mean(1).max() / 2
        fading = np.square(updates).sum(0)
        parts = sum(((sign * updates).clip(0).sum(0) + noise) ** 2 for sign in (1, -1))
        variance = np.mean(fading + (parts - fading) / self.chips)
        return float(variance / self.antennas / len(updates) ** 2)


@lru_cache(maxsize=4)
def _orders(chips: int, d: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the order [chips, d] of the entries in each chip, and its inverse.

    Each later chip has a fixed shuffle, so that an entry meets other bins whatever d is.
    """
    shuffles = (Key(0).child("chip", chip).numpy().permutation(d) for chip in range(1, chips))
    orders = np.stack([np.arange(d), *shuffles])
    return torch.from_numpy(orders), torch.from_numpy(orders.argsort(1))
