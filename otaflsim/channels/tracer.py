"""The process in which `RayTraced` runs Sionna RT.

It saves, for each position and path: amplitudes, delays in seconds, and the unit vectors along
which the path leaves the client and meets the server. Absent paths have zero amplitude.
"""

import sys

import mitsuba
import numpy as np
from sionna import rt

HEIGHT_M = 1.5
GROUND_M = 0.5  # anything higher is a roof
RAYS = 200_000
BATCH = 32
STRONGEST_PATHS = 64
TRIES_PER_POSITION = 20


def outdoor_points(scene: rt.Scene, centre: np.ndarray, radius_m: float, count: int) -> np.ndarray:
    """Draw ``count`` uniform points in a disc, and return the outdoor ones as [points, 3]."""
    area, turn = np.random.default_rng(0).random((count, 2)).T
    spots = complex(*centre[:2]) + radius_m * np.sqrt(area) * np.exp(2j * np.pi * turn)
    sky = mitsuba.Point3f(spots.real, spots.imag, np.full(count, 1000.0))
    hits = scene.mi_scene.ray_intersect(mitsuba.Ray3f(sky, mitsuba.Vector3f(0, 0, -1)))
    ground = np.array(hits.p).T
    return ground[np.array(hits.is_valid()) & (ground[:, 2] < GROUND_M)] + [0, 0, HEIGHT_M]


def trace(scene: rt.Scene, points: np.ndarray, max_depth: int) -> list[np.ndarray]:
    """Trace the paths to ``points``, and return them for each point that has any.

    By reciprocity, the rays start at the server.
    """
    for name in list(scene.receivers):
        scene.remove(name)
    for index, point in enumerate(points):
        scene.add(rt.Receiver(f"client-{index}", position=point.tolist()))
    solver = rt.PathSolver(deterministic=True)
    paths = solver(scene, max_depth=max_depth, samples_per_src=RAYS, refraction=False)
    gains, delays = paths.cir(out_type="numpy")

    def table(values: np.ndarray) -> np.ndarray:
        rows = np.array(values, dtype=float).reshape(len(points), -1)
        return np.pad(rows, ((0, 0), (0, STRONGEST_PATHS)))

    amplitudes = table(np.abs(gains))
    order = np.argsort(-amplitudes, axis=1)[:, :STRONGEST_PATHS]
    columns = (np.abs(gains), delays, paths.theta_r, paths.phi_r, paths.theta_t, paths.phi_t)
    reached = amplitudes.any(axis=1)
    amplitudes, delays, *angles = (np.take_along_axis(table(c), order, 1)[reached] for c in columns)
    return [amplitudes, np.maximum(delays, 0), direction(*angles[:2]), direction(*angles[2:])]


def direction(zenith: np.ndarray, azimuth: np.ndarray) -> np.ndarray:
    """Convert angles in radians to unit vectors, on a new last axis."""
    level = np.sin(zenith)
    return np.stack([level * np.cos(azimuth), level * np.sin(azimuth), np.cos(zenith)], axis=-1)


def main(out: str, name: str, *numbers: str) -> None:
    """Trace outdoor points until enough of them are reached."""
    carrier_hz, radius_m, positions, max_depth, *server = map(float, numbers)
    scene = rt.load_scene(getattr(rt.scene, name))
    try:
        scene.frequency = carrier_hz
    except ValueError as error:
        sys.exit(f"channel.carrier_hz: {error}; choose a carrier that the scene's materials allow")
    antenna = rt.PlanarArray(num_rows=1, num_cols=1, pattern="iso", polarization="V")
    scene.tx_array = scene.rx_array = antenna
    scene.add(rt.Transmitter("server", position=server))
    points = outdoor_points(scene, np.array(server), radius_m, TRIES_PER_POSITION * int(positions))
    batches = []
    for first in range(0, len(points), BATCH):
        batches.append(trace(scene, points[first : first + BATCH], int(max_depth)))
        if sum(len(batch[0]) for batch in batches) >= positions:
            columns = zip(*batches, strict=True)
            np.savez(out, *(np.concatenate(column)[: int(positions)] for column in columns))
            return
    sys.exit(
        "channel.server_position_m: the server reaches too few street positions; move it, or "
        "raise max_depth"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
