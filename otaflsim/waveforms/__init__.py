"""Banks of orthonormal waveforms, with their synthesis and their matched filters."""

from otaflsim.waveforms.base import BANKS, Bank
from otaflsim.waveforms.frame import Frame, to_bins, to_samples

__all__ = ["BANKS", "Bank", "Frame", "to_bins", "to_samples"]
