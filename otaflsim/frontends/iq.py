"""The IQ imbalance of a mixer whose two branches differ."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.frontends.base import Burst, FrontEnd


class IqImbalance(FrontEnd):
    """IQ imbalance, which makes bin k leak into bin −k.

    The output is y = μx + νx*, with μ, ν = (1 ± g·exp(jψ))/2.
    """

    order: ClassVar[float] = 10
    linear: ClassVar[bool] = True
    reads_amplitude: ClassVar[bool] = False

    gain_db: float = Field(0.5, ge=-20, le=20)
    """The gain g of the quadrature branch relative to the in-phase branch, in dB. It is the same in
    every device."""
    phase_deg: float = Field(3.0, ge=-45, le=45)
    """The phase error ψ in degrees, by which the two branches miss a right angle."""

    def __call__(self, samples: torch.Tensor, burst: Burst, keys: Sequence[Key]) -> torch.Tensor:
        quadrature = cmath.rect(10 ** (self.gain_db / 20), math.radians(self.phase_deg))
        return samples.real + 1j * quadrature * samples.imag
