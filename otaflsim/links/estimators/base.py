"""The seam between the true channel and what a scheme plans from."""

from __future__ import annotations

from typing import Protocol

from otaflsim.channels.base import Taps
from otaflsim.core.lazy import torch
from otaflsim.links.transmission import Transmission


class Estimator(Protocol):
    """A link without one knows its channels exactly."""

    def __call__(self, taps: Taps, transmission: Transmission) -> torch.Tensor:
        """The estimate of ``taps.gains``, complex [N, antennas, L]."""
