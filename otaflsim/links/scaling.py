"""The shared scale, which turns uploads into transmit powers."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Literal

from pydantic import BeforeValidator

from otaflsim.core.errors import warn
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.core.transfer import to_device_of
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import MAIN_STREAM, Transmission
from otaflsim.links.transport import in_row_order

_NAMES = ("largest", "first-round")
_OWNER = "scale"


def _checked(value: object) -> object:
    if isinstance(value, Real) and 1e-30 <= float(value) <= 1e30:
        return float(value)
    if value in _NAMES:
        return value
    raise ValueError(
        f'should be "largest", "first-round" or an rms from 1e-30 to 1e30, got {value!r}'
    )


Scaling = Annotated[Literal["largest", "first-round"] | float, BeforeValidator(_checked)]


@dataclass(frozen=True)
class PowerScale:
    """Which rms per entry uses the whole power budget in one transmission."""

    rms: float | None = None
    """None for the largest among the round's uploads, which the clients must then report.

    That is the time-varying precoding of COTAF (Sery, Shlezinger, Cohen and Eldar, 2021).
    """
    weights: Sequence[float] | None = None
    """What each row was multiplied by. A fixed rms bounds the uploads before that, so that it
    cannot undo the weights, and the heaviest client then uses the whole budget."""
    least: float = 0.0
    """The rms below which the largest is not followed."""
    kept_as: str | None = None
    """The stream under whose name that largest rms is kept for later rounds."""
    is_chosen: bool = False
    """Whether the key ``scaling`` asks for it, in which case what it cuts is reported."""

    @classmethod
    def of(
        cls, scaling: Scaling, transmission: Transmission, state: LinkState, *, has_backlog: bool
    ) -> PowerScale:
        """As the key ``scaling`` asks. A number is in the units of the main stream alone.

        If the clients have a backlog of errors, their values outgrow the first round's. The scale
        then rises with them, and never falls.
        """
        stream, weights = transmission.stream, transmission.weights
        if scaling == "first-round":
            kept = float(state.of(_OWNER).get(stream, 0))
            if kept and not has_backlog:
                return cls(kept, weights, is_chosen=True)
            return cls(None, weights, kept, kept_as=stream, is_chosen=True)
        if isinstance(scaling, int | float) and stream == MAIN_STREAM:
            return cls(float(scaling), weights, is_chosen=True)
        return cls()

    def limit(
        self, rows: list[int], upload: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """``upload`` [n, d], each row scaled down to its budget; and the factors [n], if any."""
        if self.rms is None:
            return upload, []
        longest: float | torch.Tensor = self.rms * math.sqrt(upload.shape[1])
        if self.weights:
            longest = longest * to_device_of(upload, [self.weights[row] for row in rows])
        factors = longest / norms(upload).clamp_min(longest)
        return upload * factors[:, None], [factors.detach()]

    def extras(self, factors: list[torch.Tensor]) -> dict[str, float]:
        """``scaled_down``: the mean share of a client's amplitude that `limit` took away."""
        if not self.is_chosen:
            return {}
        kept = torch.cat(factors).tolist() if factors else [1.0]
        if statistics.median(kept) < 1 / 2:
            warn(
                "link.scaling: most clients are scaled down to under half, which acts as a lower "
                'learning rate (see scaled_down); give a larger number, or "largest"'
            )
        return {"scaled_down": 1 - statistics.fmean(kept)}

    def known(self, levels: torch.Tensor) -> torch.Tensor:
        """What the server takes the clients' rms values [N] to be."""
        heaviest = max(self.weights or [1])
        if self.rms is None:
            return levels.clamp_min(self.least * heaviest) if self.least else levels
        return torch.full_like(levels, self.rms * heaviest)

    def remember(self, levels: Mapping[int, torch.Tensor], state: LinkState) -> LinkState:
        """The next state. A round of all zeros sets no scale."""
        if self.kept_as is None:
            return state
        sent = in_row_order(levels).detach()
        largest = float((sent / to_device_of(sent, self.weights) if self.weights else sent).max())
        if not largest > 0:
            return state
        largest = max(largest, float(state.of(_OWNER).get(self.kept_as, 0)))  # an earlier slot's
        kept = {self.kept_as: torch.tensor(largest, dtype=torch.float64)}
        return state.replacing(_OWNER, state.of(_OWNER) | kept)
