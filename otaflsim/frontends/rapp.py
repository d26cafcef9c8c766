"""A solid-state power amplifier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.frontends.base import Burst, FrontEnd, Side, power


class Rapp(FrontEnd):
    """Rapp's model of a power amplifier, which saturates softly at the amplitude A.

    The output is y = x / (1 + (|x|/A)^2p)^(1/2p).
    """

    sides: ClassVar[tuple[Side, ...]] = ("transmitter",)
    order: ClassVar[float] = 30

    backoff_db: float = Field(6.0, ge=-100, le=100)
    """The back-off in dB: the saturation power A² over the power budget. So a weak signal is not
    distorted, and one above the budget is."""
    smoothness: float = Field(2.0, ge=1, le=1000)
    """The smoothness factor p. A large value gives an ideal limiter."""

    def __call__(self, samples: torch.Tensor, burst: Burst, keys: Sequence[Key]) -> torch.Tensor:
        drive = power(samples * (10 ** (-self.backoff_db / 20) / burst.amplitude))
        if self.smoothness == 2:  # the usual one needs no powers, which are slow
            return samples * drive.hypot(drive.new_ones(())).rsqrt()
        # Dividing by the larger term first keeps the powers of a large p within range.
        larger, p = drive.clamp_min(1), self.smoothness
        rest = (drive / larger) ** p + larger**-p
        return samples * (larger.rsqrt() * rest ** (-1 / (2 * p)))
