"""Paths traced by Sionna RT through one of the cities that it ships."""

from __future__ import annotations

import importlib.metadata
import subprocess
import sys
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from otaflsim.channels.base import Grid
from otaflsim.channels.multipath import Mobile, Paths, Request
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np


class RayTraced(Mobile):
    """Paths that Sionna RT traces through a city, from street positions to the server.

    The positions are traced once, and the seed assigns them to the clients. Each round gives every
    path a new uniform phase, as a move of a few wavelengths would.
    """

    scene: Literal["munich", "etoile", "florence"] = "munich"
    """The city, which is one of the scenes that Sionna RT ships."""
    server_position_m: tuple[float, float, float] = (8.5, 21.0, 27.0)
    """The server's x, y and height in the scene, in metres."""
    radius_m: float = Field(150.0, gt=0)
    """The largest distance in metres from the server to a client. Clients are outdoors, 1.5 m above
    the ground."""
    positions: int = Field(128, ge=1, le=4096)
    """The number of positions to trace. It must be at least the number of clients."""
    max_depth: int = Field(3, ge=0, le=8)
    """The largest number of reflections on a path."""
    max_delay_seconds: float = Field(2e-6, gt=0)
    """The longest delay in seconds that the taps cover, counted from a client's first path."""

    _calibration_draws: ClassVar[int] = 2**13
    _has_own_path_loss: ClassVar[bool] = True

    @property
    def _has_fixed_positions(self) -> bool:
        return True

    @property
    def clocked_speed(self) -> float:
        return 0.0  # a position's paths hold for a few wavelengths, and not for a whole run

    @property
    def _max_delay(self) -> float:
        return self.max_delay_seconds

    def _paths(self, request: Request) -> Paths:
        places = self._places(request.geometry, request.clients)
        amplitudes, delays, departures, arrivals = (part[places] for part in self._traced())
        rng = request.fading.numpy()
        phases = np.exp(2j * np.pi * rng.random(amplitudes.shape))
        gains = amplitudes / np.linalg.norm(amplitudes, axis=1, keepdims=True) * phases
        # The antennas of the server, and of each client, lie half a wavelength apart along y.
        at_server, at_client = np.divmod(
            np.arange(request.antennas * request.client_antennas)[:, None], request.client_antennas
        )
        lengths = at_server * arrivals[:, None, :, 1] + at_client * departures[:, None, :, 1]
        steering = np.exp(1j * np.pi * lengths)
        angles = request.geometry.child("headings").numpy().uniform(0, 2 * np.pi, self.positions)
        headings = np.stack([np.cos(angles), np.sin(angles)], axis=-1)[places]
        shifts_hz = self.doppler_hz * np.einsum("npc,nc->np", departures[..., :2], headings)
        even = np.arange(request.steps) / request.rate_hz
        seconds = even if request.seconds is None else request.seconds
        motion = np.exp(2j * np.pi * shifts_hz[:, None, :, None] * seconds)
        return Paths((gains[:, None] * steering)[..., None] * motion, delays)

    def _scales(self, key: Key, grid: Grid) -> np.ndarray:
        if grid.population > self.positions:
            raise InputError(
                "channel.positions: there are fewer positions than clients; raise it to "
                f"{grid.population}, one for each client"
            )
        return super()._scales(key, grid)

    def _long_term_gains(self, key: Key, grid: Grid) -> np.ndarray:
        places = self._places(key.child("geometry"), range(grid.population))
        return np.linalg.norm(self._traced()[0][places], axis=1)

    def _places(self, geometry: Key, clients: range) -> np.ndarray:
        return geometry.numpy().permutation(self.positions).take(clients, mode="wrap")

    def _traced(self) -> tuple[np.ndarray, ...]:
        site = (self.carrier_hz, self.radius_m, self.positions, self.max_depth)
        return _trace(self.scene, *site, *self.server_position_m)


@lru_cache(maxsize=4)
def _trace(*arguments: str | float) -> tuple[np.ndarray, ...]:
    """Run the tracer in a process of its own, because an unsuitable LLVM aborts it."""
    try:
        importlib.metadata.version("sionna-rt")
    except importlib.metadata.PackageNotFoundError:
        raise InputError('channel: raytraced needs Sionna RT; pip install ".[rt]"') from None
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "paths.npz"
        command = [sys.executable, "-m", "otaflsim.channels.tracer", str(out), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            last = (done.stderr.strip().splitlines() or ["no message"])[-1]
            if last.startswith("channel."):
                raise InputError(last)
            remedy = "without a GPU it needs LLVM 19, which DRJIT_LIBLLVM_PATH can select"
            raise InputError(f"channel: ray tracing failed ({last}); {remedy}")
        with np.load(out) as arrays:
            return tuple(arrays.values())
