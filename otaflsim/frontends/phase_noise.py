"""The phase noise of a free-running oscillator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from otaflsim.core import draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.frontends.base import Burst, FrontEnd


class PhaseNoise(FrontEnd):
    """Wiener phase noise, as from a free-running oscillator.

    The output is y = x·exp(jθ), where θ takes a step of N(0, 2πβ/f_s) with each sample. Each client
    has its own oscillator, and the server's antennas share one. θ starts from 0 at each channel
    sounding.
    """

    order: ClassVar[float] = 20
    linear: ClassVar[bool] = True
    reads_amplitude: ClassVar[bool] = False

    linewidth_hz: float = Field(100.0, ge=0, le=1e9)
    """The linewidth β in Hz, which is the full width of the carrier's spectrum at half its peak."""

    def __call__(self, samples: torch.Tensor, burst: Burst, keys: Sequence[Key]) -> torch.Tensor:
        oscillators = keys if burst.side == "transmitter" else [burst.key]
        steps = draws.normal(oscillators, samples.shape[-1], samples.real)
        deviation = math.sqrt(2 * math.pi * self.linewidth_hz / burst.sample_rate)
        phase = deviation * steps.cumsum(-1)
        return samples * torch.complex(phase.cos(), phase.sin())
