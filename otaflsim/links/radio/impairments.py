"""The ``impairments`` table, and the offsets that it draws."""

from __future__ import annotations

import math
from typing import NamedTuple

from pydantic import Field

from otaflsim.core.draws import Draws
from otaflsim.core.lazy import torch
from otaflsim.core.settings import Settings
from otaflsim.links.radio.noise import Interference


class Offsets(NamedTuple):
    """The clients' offsets, each [batch, N] or None, in the units of the `Impairments` keys."""

    delay: torch.Tensor | None
    frequency: torch.Tensor | None
    phase: torch.Tensor | None


class Impairments(Settings):
    """The imperfections of the radios, which may be combined freely.

    The scheme does not know them, unless pilots reveal them.
    """

    csi_error: float = Field(default=0.0, ge=0, le=1)
    """The fraction ε of a channel estimate's power that is error. The estimate is Ĥ = √(1 − ε)·H +
    √ε·E, where E is Gaussian with the mean power of H."""
    timing: float = Field(default=0.0, ge=0, le=2**16)
    """The largest timing offset, in samples at a rate equal to the bandwidth. Each client's offset
    is uniform within ± this value."""
    cfo: float = Field(default=0.0, ge=0)
    """The largest carrier frequency offset, in bin (subcarrier) spacings. Each client's offset is
    uniform within ± this value. The spacing is that of a full block, even if a short upload uses a
    shorter block."""
    phase: float = Field(default=0.0, ge=0)
    """The standard deviation of each client's Gaussian phase error, in radians."""
    clip_db: float | None = Field(default=None, ge=-100, le=100)
    """The clipping level in dB. Each client's envelope is limited to this far above the rms of its
    own payload."""
    interference: Interference | None = None
    """Impulsive, α-stable interference at the server. An empty table switches it on, and ``false``
    switches it off."""

    @property
    def keys_that_need_samples(self) -> list[str]:
        """The keys of the effects that need samples, as they are not one gain on each bin."""
        effects = {"cfo": self.cfo > 0, "clip_db": self.clip_db is not None}
        return [key for key, is_present in effects.items() if is_present]

    def offsets(self, draws: Draws) -> Offsets:
        """Draw new offsets for each client and round."""
        if not (self.timing or self.cfo or self.phase):
            return Offsets(None, None, None)
        delay, frequency, phase = draws.symmetric(3).unbind(-1)
        return Offsets(
            delay * self.timing if self.timing else None,
            frequency * self.cfo if self.cfo else None,
            phase.erfinv() * (math.sqrt(2) * self.phase) if self.phase else None,
        )
