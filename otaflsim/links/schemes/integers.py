"""The keys of the schemes that add integers."""

from __future__ import annotations

from typing import ClassVar, Literal

from pydantic import Field

from otaflsim.links.scheme import Scheme
from otaflsim.links.stages.quantising import SharedGrid


class IntegerSum(Scheme):
    """The base class of schemes whose clients round their entries to one shared grid.

    The clients first agree on the grid's span.
    """

    codes_sizes: ClassVar[bool] = True

    clip: float | None = Field(None, ge=0.01, le=1e6)
    """The span of the grid, as a multiple of the largest rms of any upload. Larger entries are
    clipped. By default the grid ends at the largest entry of any client."""
    rounding: Literal["nearest", "stochastic"] = "stochastic"
    """How entries are rounded to the grid. ``stochastic`` rounds up or down at random, without
    bias. ``nearest`` rounds to the nearest point."""

    def grid_of(self, points: int) -> SharedGrid:
        return SharedGrid(points, self.clip, self.rounding == "stochastic")
