"""Codes that reach capacity."""

from __future__ import annotations

import math

from otaflsim.core.lazy import torch
from otaflsim.links.codes.base import Packets

_LONGEST_UPLOAD = 2**53
"""The most channel uses that a float counts exactly. They last 19 years at the default
bandwidth."""


class AtCapacity(Packets):
    """Packets that are sent at the capacity, log₂(1 + SNR) bits per use, or at a fixed rate.

    A packet is lost if the fixed rate exceeds the capacity.
    """

    def __init__(self, snr: torch.Tensor, bits: int, rate: float | None) -> None:
        """Set each packet's rate and outcome from the linear ``snr`` [N, bins or 1]."""
        capacity = torch.log1p(snr).mean(-1) / math.log(2)
        # A client whose upload would never end is in outage, and stays silent.
        capacity = torch.where(capacity * _LONGEST_UPLOAD > bits, capacity, 0)
        self.rates = capacity if rate is None else torch.full_like(capacity, rate)
        """Each client's rate [N] in bits per channel use."""
        self.arrives = (capacity >= self.rates) & (capacity > 0)

    def uses(self, bits: int) -> torch.Tensor:
        return torch.where(self.rates > 0, bits / self.rates, 0).ceil()
