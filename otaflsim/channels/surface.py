"""A reconfigurable intelligent surface: h_n = d_n + S·diag(θ)·r_n, with |θ_l| = 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from otaflsim.channels.base import Channel, Grid
from otaflsim.channels.cell import Cell
from otaflsim.channels.flat import RAYLEIGH, Rayleigh
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Settings

Coordinate = Annotated[float, Field(ge=-1e8, le=1e8)]
_NEAREST_M = 1.0


@dataclass(frozen=True)
class Cascade:
    """One round's direct and reflected channels under a reconfigurable surface.

    All are complex, and are scaled so that the population's direct paths have E|H|² = 1.
    """

    direct: torch.Tensor
    """The direct channels d, [N, antennas]. Under multipath, this is the tap to which the
    reflection is added."""
    to_surface: torch.Tensor
    """The channels r from the clients to the surface, [N, elements]. They include the long-term
    gain of both hops."""
    to_server: torch.Tensor
    """The channel S from the surface to the server, [antennas, elements]."""
    noise: float
    """The noise power per channel use, for a power budget of 1. It is 0 if ``sigma_g`` sets the
    noise."""

    def response(self, phases: torch.Tensor) -> torch.Tensor:
        """Return the total channel H [N, antennas] for ``phases`` [elements] in radians."""
        reflected = self.to_surface * torch.exp(1j * phases)[..., None, :]
        return self.direct + reflected @ self.to_server.mT


class Surface(Settings):
    """A reconfigurable intelligent surface (RIS) between the clients and the server.

    Both hops have flat Rayleigh fading, and change between rounds as the channel does. The
    reflected path is constant within a round, and adds to the direct channel's tap of zero delay.
    """

    elements: int = Field(64, ge=1, le=4096)
    """The number of reflecting elements, L."""
    gain_db: float = Field(-20.0, ge=-200, le=200)
    """The mean power received through one element, in dB relative to the client's direct path. With
    ``position_m``, this is the value for a client at the cell's edge and a surface halfway
    there."""
    phases: Literal["optimised", "random"] = "optimised"
    """How the elements' phases are set. ``optimised`` chooses them in each round for its senders,
    from the estimates of their channels. ``random`` draws them at random."""
    phase_bits: Annotated[int, Field(ge=1, le=16)] | None = None
    """The resolution of the phase shifters. Each phase is rounded to the nearest of 2^bits values.
    By default, any phase can be set."""
    position_m: tuple[Coordinate, Coordinate] | None = None
    """The surface's position [x, y] in the cell, in metres from the server. The power through the
    surface then falls as the product of the two hops' lengths, raised to the cell's
    ``exponent``."""

    def check(self, channel: Channel, cell: Cell | None) -> None:
        """Raise `BadKey`, naming a key of the link, if the channel or the cell does not fit."""
        if self.position_m and not cell:
            raise BadKey("ris.position_m", "the clients have no positions; add link.cell")
        if not channel.has_common_distribution:
            problem = f"{channel.name} has its own geometry, in which a surface has no place"
            raise BadKey("ris", f"{problem}; use a statistical channel, such as rayleigh or tdl")
        if cell and cell.points > 1:
            problem = (
                "the surface is modelled with one hop to one antenna array, but the access "
                "points stand apart"
            )
            raise BadKey("ris", f"{problem}; remove either link.ris or link.cell.access_points")
        if channel.mu_h != 1:
            problem = "the surface sets the gain, and analog divides by its mean"
            raise BadKey("channel.mu_h", f"{problem}; remove it")

    def placed_gains(self, cell: Cell, places: np.ndarray) -> np.ndarray:
        """Compute the absolute E|H|² through one element, for clients at ``places``."""
        assert self.position_m
        here = complex(*self.position_m)
        first = np.maximum(abs(places - here), _NEAREST_M)
        product = first * max(abs(here), _NEAREST_M) / (cell.edge_m / 2) ** 2
        return 10 ** (self.gain_db / 10) * cell.edge_gain * product**-cell.exponent

    def hop(
        self, key: Key, ends: Sequence[int], grid: Grid, rounds: int, like: Channel
    ) -> torch.Tensor:
        """Draw the CN(0, 1) gains [rounds, ends, elements] to some clients or antennas."""
        names = ["correlation", *(["speed_mps", "carrier_hz"] if like.follows_clock else [])]
        unit = Rayleigh(mu_h=RAYLEIGH.mean, **{name: getattr(like, name) for name in names})
        wide = replace(grid, antennas=self.elements, population=max(ends) + 1)
        return unit.draw_rounds(key, ends, wide, rounds).gains[..., 0]

    def rounded(self, phases: torch.Tensor) -> torch.Tensor:
        if self.phase_bits is None:
            return phases
        step = 2 * math.pi / 2**self.phase_bits
        return (phases / step).round() * step
