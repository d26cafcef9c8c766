"""Fading, places and shadowing as functions of the clock."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import j0

from otaflsim.channels.base import CHANNELS, Grid
from otaflsim.channels.cell import Cell
from otaflsim.channels.movement import bounced
from otaflsim.core.keys import Key

KEY = Key(3)
WALKING_HZ = 3.5e9 / 299_792_458


def walking(name, **keys):
    return CHANNELS.build({"name": name, "speed_mps": 1} | keys)


def gains(channel, clients, **grid):
    taps = channel.draw(KEY, range(clients), Grid(population=clients, **grid))
    return (taps.gains if taps.gains_at is None else taps.gains_at).numpy()


def assert_correlation(first, later, expected):
    """Of taps [clients, antennas, L], within four standard errors over the clients."""
    power = np.mean(np.sum(abs(first) ** 2 + abs(later) ** 2, axis=(1, 2))) / 2
    own = [np.sum((a * b.conj()).real, axis=(1, 2)) for a, b in [(first, later), (first, first)]]
    excess = own[0] - expected * own[1]
    error = excess.std() / math.sqrt(len(excess))
    assert abs(excess.mean()) < 4 * error < 0.12 * power


@pytest.mark.parametrize(
    ("name", "keys", "clients"),
    [
        ("rayleigh", {}, 20_000),
        ("rician", {}, 4000),
        ("constant", {}, 4000),
        ("multipath", {"taps": 4, "decay_db": 3}, 1000),
        ("tdl", {}, 512),
    ],
)
def test_rounds_are_correlated_by_j0_of_their_distance_in_time(name, keys, clients):
    channel = walking(name, **keys)
    assert channel.doppler_hz == pytest.approx(11.67, abs=0.005)
    first = gains(channel, clients, time=1e6)
    for round, (lag, rho) in enumerate([(0.01, 0.870), (0.02, 0.530), (0.052, -0.403), (1, None)]):
        expected = j0(2 * np.pi * WALKING_HZ * lag)
        assert rho is None or expected == pytest.approx(rho, abs=1e-3)
        assert_correlation(first, gains(channel, clients, time=1e6 + lag, round=round), expected)


@pytest.mark.parametrize("name", ["rayleigh", "nakagami", "multipath", "tdl", "cdl", "umi"])
@pytest.mark.usefixtures("rough")
def test_a_round_runs_on_into_the_next_even_late_on_the_clock(name):
    channel, instants = walking(name), tuple(np.linspace(-0.01, 0.02, 31))
    within = gains(channel, 2, time=1e6, instants=instants)
    later = gains(channel, 2, time=1e6 + 0.02, round=7)
    assert np.linalg.norm(within[-1] - later) < 1e-3 * np.linalg.norm(later)
    assert np.linalg.norm(within[0] - later) > 0.1 * np.linalg.norm(later)
    alone = channel.draw(KEY, [1], Grid(population=9, time=1e6 + 0.02)).gains
    np.testing.assert_allclose(alone[0], later[1], atol=1e-9)


@pytest.mark.parametrize("name", ["rayleigh", "rician", "nakagami"])
def test_each_client_has_the_whole_law_along_one_run(name):
    channel = walking(name)
    instants = tuple(KEY.numpy().uniform(0, 1e4, 4000))
    for own in abs(gains(channel, 4, time=0.0, instants=instants)[:, :, 0, 0]).T:
        assert stats.kstest(own, channel.distribution().cdf).pvalue > 1e-3


def test_a_sum_of_few_waves_is_corrected_to_the_gaussian_s_fourth_moment():
    power = (
        abs(gains(walking("rayleigh", mu_h=math.sqrt(math.pi) / 2), 400, antennas=512, time=5.0))
        ** 2
    )
    excess = power**2 - 4 * power + 2  # a Laguerre polynomial, of mean 0 and variance 4
    assert abs(excess.mean()) < 4 * 2 / math.sqrt(power.size) < 1 / 32


def test_each_subcarrier_of_a_client_has_the_mean_power_along_one_run():
    channel, instants = walking("multipath", taps=8), tuple(KEY.numpy().uniform(0, 1e4, 2000))
    power = abs(np.fft.fft(gains(channel, 2, time=0.0, instants=instants))) ** 2
    np.testing.assert_allclose(power.mean(0), 4 / math.pi, rtol=4 / math.sqrt(2000))


@pytest.mark.parametrize("table", [{"name": "rician"}, {"name": "multipath", "taps": 3}])
@pytest.mark.parametrize("correlation", [0, 0.5])
def test_without_a_clock_a_round_moves_from_its_usual_draw(table, correlation):
    keys = table | {"correlation": correlation}
    grid = Grid(population=2000, round=3, instants=(-0.02, 0.01))
    taps = walking(**keys).draw(KEY, range(2000), grid)
    still = CHANNELS.build(keys).draw(KEY, range(2000), replace(grid, instants=None))
    np.testing.assert_allclose(taps.gains, still.gains, atol=1e-12)
    for moved, expected in zip(taps.gains_at.numpy(), (0.530, 0.870), strict=True):
        assert_correlation(taps.gains.numpy(), moved, expected)


def test_a_clock_changes_nothing_without_a_speed():
    for name in ("rayleigh", "tdl"):
        channel = CHANNELS.build({"name": name, "correlation": 0.5})
        np.testing.assert_array_equal(
            gains(channel, 3, round=2, time=9.0), gains(channel, 3, round=2)
        )


def test_clients_bounce_as_billiard_balls_do():
    rng = KEY.numpy()
    start = rng.uniform(40, 100, 200) * np.exp(2j * np.pi * rng.random(200))
    headings = rng.uniform(0, 2 * np.pi, 200)
    for place, heading, found in zip(
        start, headings, bounced(start, headings, 700, 40, 100), strict=True
    ):
        way, left = np.exp(1j * (heading + np.angle(place))), 700.0
        while left > 0:
            roots = [
                np.roots([1, 2 * (place / way).real, abs(place) ** 2 - r**2]) for r in (40, 100)
            ]
            step = min(
                left, *(r.real for r in np.concatenate(roots) if not r.imag and r.real > 1e-6)
            )
            place, left = place + step * way, left - step
            way = -((place / abs(place)) ** 2) * way.conjugate()
        assert found == pytest.approx(place, abs=1e-6)


def test_moving_clients_stay_uniform_on_the_ring():
    count, cell = 200_000, Cell()
    distances = cell.distances(KEY, count, 1000.0)
    assert np.mean(distances < 50) == pytest.approx(
        0.2424, abs=4 * math.sqrt(0.2424 * 0.76 / count)
    )
    assert distances.min() >= 10 - 1e-9
    assert distances.max() <= 100 + 1e-9
    assert np.median(abs(cell.places(KEY, 99, 0.5) - cell.places(KEY, 99))) == pytest.approx(0.5)
    circle = Cell(radius_m=50, min_distance_m=50)
    np.testing.assert_allclose(circle.places(KEY, 9, 50 * math.pi), -circle.places(KEY, 9))


@pytest.mark.parametrize("start", [0.0, 3e6])
def test_shadowing_decorrelates_with_the_distance_gone(start):
    cell = Cell(shadowing_db=8, exponent=0, loss_1m_db=0, access_points=8)
    first, later = (10 * np.log10(cell.power_gains(KEY, 2000, start + m)).ravel() for m in (0, 10))
    error = 4 / math.sqrt(len(first))
    assert np.corrcoef(first, later)[0, 1] == pytest.approx(0.8187, abs=error * (1 - 0.8187**2))
    assert later.std() == pytest.approx(8, rel=error / math.sqrt(2))
    np.testing.assert_allclose(
        10 * np.log10(cell.power_gains(KEY, 3, start + 10)).ravel(), later[:24]
    )
