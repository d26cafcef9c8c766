"""The geometry of a cell: the clients' positions in metres, their path loss and shadowing."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Self

from pydantic import Field, model_validator

from otaflsim.channels import access_points, movement
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.core.settings import BadKey, Settings

Metres = Annotated[float, Field(ge=0.01, le=1e8)]
_RING = {"radius_m": 100.0, "min_distance_m": 10.0}


class Cell(Settings):
    """The clients lie uniformly in a ring around the server, or at given distances from it.

    At r metres the loss in dB is ``loss_1m_db`` + 10·``exponent``·log₁₀ r, plus shadowing.
    """

    radius_m: Metres | None = None
    """The ring's outer radius in metres. The default is 100."""
    min_distance_m: Metres | None = None
    """The ring's inner radius in metres. The default is 10."""
    distances_m: Annotated[tuple[Metres, ...], Field(min_length=1)] | None = None
    """Each client's distance from the server in metres, in the order of their ids. It replaces the
    ring."""
    exponent: float = Field(3.0, ge=0, le=10)
    """The path-loss exponent: received power falls as the distance to this power."""
    loss_1m_db: float = Field(30.0, ge=-100, le=300)
    """The path loss in dB at a distance of one metre."""
    shadowing_db: float = Field(0.0, ge=0, le=30)
    """The standard deviation in dB of each client's log-normal shadowing. A client's shadowing
    changes only when it moves."""
    access_points: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The number of access points over which the server's antennas are spread equally. Their
    signals are combined centrally. By default all antennas stand at the centre."""

    # ``moved`` is how far each client has gone, in metres.

    def distances(self, geometry: Key, count: int, moved: float = 0.0) -> np.ndarray:
        """Return the distances in metres from the centre of the clients 0 to ``count`` − 1.

        If ``distances_m`` is shorter than ``count``, it is repeated.
        """
        if self.distances_m:
            return np.resize(self.distances_m, count)
        if moved:
            return np.abs(self.places(geometry, count, moved))
        assert self.min_distance_m and self.radius_m
        rng = geometry.child("distances").numpy()
        return np.sqrt(rng.uniform(self.min_distance_m**2, self.radius_m**2, count))

    def places(self, geometry: Key, count: int, moved: float = 0.0) -> np.ndarray:
        """Return the positions x + jy in metres of the clients 0 to ``count`` − 1.

        Their starting angles and their headings are uniform.
        """
        angles = geometry.child("angles").numpy().uniform(0, 2 * np.pi, count)
        start = self.distances(geometry, count) * np.exp(1j * angles)
        if not (moved and self.min_distance_m and self.radius_m):
            return start
        headings = geometry.child("headings").numpy().uniform(0, 2 * np.pi, count)
        return movement.bounced(start, headings, moved, self.min_distance_m, self.radius_m)

    def path_lengths(self, geometry: Key, count: int, moved: float = 0.0) -> np.ndarray:
        """Return the distances [count, points] in metres from the clients to the access points.

        No distance is less than the ring's inner radius.
        """
        if self.points == 1:
            return self.distances(geometry, count, moved)[:, None]
        sites = self.edge_m * access_points.sites(self.points)
        least = self.min_distance_m or min(_RING["min_distance_m"], *(self.distances_m or ()))
        return np.maximum(np.abs(self.places(geometry, count, moved)[:, None] - sites), least)

    def power_gains(self, geometry: Key, count: int, moved: float = 0.0) -> np.ndarray:
        """Return the long-term E|H|² [count, points] from the clients to the access points."""
        return _power_gains(self, geometry, count, moved)

    def gains_over(self, metres: np.ndarray, geometry: Key, moved: float = 0.0) -> np.ndarray:
        """Return the long-term E|H|² of paths whose lengths are ``metres`` [ids, points]."""
        normals = geometry.child("shadowing").numpy().standard_normal(metres.shape)
        if moved and self.shadowing_db:
            normals = movement.shadowing(geometry.child("shadowing"), normals, moved)
        return self._path_gain(metres) * 10 ** (self.shadowing_db * normals / 10)

    @property
    def points(self) -> int:
        return self.access_points or 1

    @property
    def edge_m(self) -> float:
        """The distance in metres from the centre to the edge of the cell."""
        return max(self.distances_m or [self.radius_m or 0])

    @property
    def edge_gain(self) -> float:
        """The E|H|² at the edge of the cell, without shadowing."""
        return float(self._path_gain(np.array(self.edge_m)))

    def check_population(self, population: int) -> None:
        if self.distances_m and len(self.distances_m) < population:
            raise InputError(
                f"link.cell.distances_m: has {len(self.distances_m)} distances for {population} "
                "clients; give one for each"
            )

    def _path_gain(self, metres: np.ndarray) -> np.ndarray:
        return 10 ** (-self.loss_1m_db / 10) * metres**-self.exponent

    @model_validator(mode="after")
    def _fill_ring(self) -> Self:
        for key, default in _RING.items():
            if self.distances_m and getattr(self, key) is not None:
                raise BadKey(key, "distances_m places the clients already; keep one of the two")
            if not self.distances_m and getattr(self, key) is None:
                vars(self)[key] = default
        if (self.min_distance_m or 0) > (self.radius_m or 0):
            problem = f"{self.min_distance_m:g} lies beyond radius_m, {self.radius_m:g}"
            raise BadKey("min_distance_m", f"{problem}; lower it")
        return self


@lru_cache(maxsize=4)
def _power_gains(cell: Cell, geometry: Key, count: int, moved: float) -> np.ndarray:
    return cell.gains_over(cell.path_lengths(geometry, count, moved), geometry, moved)
