"""What the server needs in order to decode a round, besides its samples."""

from __future__ import annotations

from dataclasses import dataclass

from otaflsim.core.lazy import torch
from otaflsim.links.plan import BlockWeights
from otaflsim.waveforms import Frame


@dataclass(frozen=True)
class ReceiverPlan:
    """What the server has learnt of a round before its payload arrives."""

    frame: Frame
    combiner: BlockWeights
    """For samples that are divided by `rms`."""
    rms: float
    """√E|H|² of the channel."""
    levels: torch.Tensor
    """[N]: the level that the server takes each client to have."""
    noise: float
    """The variance that the receiver's noise adds to a decoded value."""
    is_interleaved: bool
    error_feedback: bool
