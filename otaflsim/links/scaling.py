"""The shared scale, which turns uploads into transmit powers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.core.norms import limit_norms
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import MAIN_STREAM, Transmission
from otaflsim.links.transport import in_row_order

Scaling = Literal["loudest", "first-round"] | Annotated[float, Field(ge=1e-30, le=1e30)]

_OWNER = "scale"


@dataclass(frozen=True)
class PowerScale:
    """Which rms per entry uses the whole power budget in one transmission."""

    rms: float | None = None
    """None for the largest among the round's uploads, which the clients must then report.

    That is the time-varying precoding of COTAF (Sery, Shlezinger, Cohen and Eldar, 2021).
    """
    kept_as: str | None = None
    """The stream under whose name that largest rms is kept for later rounds."""

    @classmethod
    def of(
        cls, scaling: Scaling | None, transmission: Transmission, state: LinkState
    ) -> PowerScale:
        """As the key ``scaling`` asks. A number is in the units of the main stream alone."""
        if scaling == "first-round":
            kept = state.of(_OWNER).get(transmission.stream)
            return cls(kept_as=transmission.stream) if kept is None else cls(float(kept))
        is_fixed = isinstance(scaling, int | float) and transmission.stream == MAIN_STREAM
        return cls(float(scaling or 0)) if is_fixed else cls()

    def limit(self, upload: torch.Tensor) -> torch.Tensor:
        """``upload`` [n, d], with each client that would exceed its budget scaled down to it."""
        if self.rms is None:
            return upload
        return limit_norms(upload, self.rms * math.sqrt(upload.shape[1]))

    def known(self, levels: torch.Tensor) -> torch.Tensor:
        """What the server takes the clients' rms values [N] to be."""
        return levels if self.rms is None else torch.full_like(levels, self.rms)

    def remember(self, levels: Mapping[int, torch.Tensor], state: LinkState) -> LinkState:
        """The next state. A round of all zeros sets no scale."""
        if self.kept_as is None or not (largest := float(in_row_order(levels).detach().max())) > 0:
            return state
        kept = {self.kept_as: torch.tensor(largest, dtype=torch.float64)}
        return state.replacing(_OWNER, state.of(_OWNER) | kept)
