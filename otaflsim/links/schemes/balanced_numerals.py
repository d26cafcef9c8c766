"""Over-the-air computation over balanced numerals, after Şahin and Yang (2022)."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.core.settings import BadKey
from otaflsim.core.transfer import to_device_of
from otaflsim.links.air_keys import AirKeys
from otaflsim.links.schemes.energy_sum import EnergySum, energy_of
from otaflsim.links.schemes.integers import IntegerSum
from otaflsim.links.stages.quantising import SharedGrid

_MOST_POINTS = 2**20  # single precision can still tell this many grid points apart


class BalancedNumerals(EnergySum, IntegerSum):
    """Clients send each signed digit as energy on one of several symbols, and need no CSI.

    A symbol's received energy counts the clients that have that digit. The server weights the
    counts by value·b^position. Those weights add up to 0, so the noise cancels on average. The
    estimate is unbiased for the mean of the rounded uploads.
    """

    takes_batches: ClassVar[bool] = True

    base: int = Field(5, ge=3, le=255)
    """The base b, which must be odd. A digit runs from −(b − 1)/2 to (b − 1)/2, and takes b − 1
    symbols."""
    digits: int = Field(2, ge=1, le=12)
    """The number of digits D. Each entry is rounded to one of b^D values."""

    @property
    def shared_grid(self) -> SharedGrid:
        return self.grid_of(self.base**self.digits)

    def uses(self, d: int) -> int:
        return (self.base - 1) * self.digits * d

    def energies(self, upload: torch.Tensor) -> torch.Tensor:
        values = self._numerals(upload)[1]
        is_lit = self._digits(upload)[..., None] == values
        return is_lit.flatten(-3).to(upload.dtype).mul_(self.base - 1)

    def level(self, upload: torch.Tensor) -> torch.Tensor:
        return (self._digits(upload) != 0).to(upload.dtype).mean((-2, -1)).sqrt()

    def decode(self, symbols: torch.Tensor, levels: torch.Tensor, d: int) -> torch.Tensor:
        shares = energy_of(symbols).unflatten(-1, (d, -1)) / (self.base - 1)
        places, values = self._numerals(shares)
        return shares @ (places * values).flatten() / self._largest

    @property
    def _largest(self) -> int:
        return int(self.base**self.digits // 2)

    def _digits(self, upload: torch.Tensor) -> torch.Tensor:
        """Write each entry of [..., d] in digits, [..., d, D]."""
        # In an odd base, the digits from a position up are the number rounded to that position.
        upper = ((upload * self._largest).round()[..., None] / self._numerals(upload)[0].mT).round()
        return upper - self.base * (upper / self.base).round()

    def _numerals(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the place values [D, 1], and the nonzero values [b − 1] that a digit can take."""
        places = [[self.base**position] for position in range(self.digits)]
        values = [sign * size for size in range(1, self.base // 2 + 1) for sign in (1, -1)]
        return to_device_of(like, places), to_device_of(like, values)

    def check_link(self, link: AirKeys) -> None:
        super().check_link(link)
        if self.base % 2 == 0:
            raise BadKey(
                "base", "digits can be balanced around 0 only in an odd base; give an odd number"
            )
        if self.base**self.digits > _MOST_POINTS:
            raise BadKey("digits", f"base^digits may be at most {_MOST_POINTS:,}; lower it")
