"""A server whose antennas stand in several places."""

import math

import numpy as np
import pytest
import torch

from otaflsim import InputError, make_link, validate
from otaflsim.channels.access_points import sites
from otaflsim.core.keys import Key
from otaflsim.links.transport import Slot

CELL = {"access_points": 4, "shadowing_db": 6}
ROWS = np.array([[1, 0.5, 0.1], [0.1, 0.5, 1]])


def radio_of(link, clients, rounds, time=None):
    return link.radio(Slot(Key(0), range(rounds), tuple(range(clients)), clients, 2, time=time))


def test_central_combining_beats_one_point_and_the_mean_of_local_estimates(tmp_path, assert_mean):
    updates = np.random.default_rng(0).choice([-1.0, 1.0], (3, 200_000))

    def estimate(rows, seed):
        np.savez(path := tmp_path / f"{seed}.npz", h=rows.T[None, :, :, None] + 0j)
        channel = {"name": "trace", "path": path, "path_loss": True}
        keys = {"scheme": "mmse", "antennas": len(rows), "fidelity": "symbol", "channel": channel}
        link = make_link(keys | {"snr_db": 10 * math.log10(np.mean(rows**2) / 0.1)})
        return link.aggregate(updates, seed=seed).estimate

    central, one, other = (estimate(*own) for own in [(ROWS, 0), (ROWS[:1], 1), (ROWS[1:], 2)])
    for found, expected in [(central, 0.01903), (one, 0.1242), ((one + other) / 2, 0.0542)]:
        assert_mean((found - updates.mean(0)) ** 2, expected)


def test_the_combiner_is_the_linear_estimate_of_least_error(updates):
    link = make_link({"scheme": "mmse", "antennas": 4, "snr_db": -10, "cell": CELL})
    signals = link.aggregate(updates(6, 8), capture=True).signals
    radio = radio_of(link, 6, 1)
    g = (radio.fading.taps.gains[0, :, :, 0] * signals.precoder).numpy().T
    v = np.linalg.solve(g @ g.conj().T + radio.noise.level.power * np.eye(4), g.mean(1))
    np.testing.assert_allclose(signals.receiver.combiner.values.flatten(), v.conj())


@pytest.mark.parametrize("scheme", ["beamforming", "digital"])
def test_one_access_point_is_the_plain_cell(scheme, updates):
    keys, cell = {"scheme": scheme, "antennas": 2, "pilots": {}}, {"shadowing_db": 6}
    plain, one = (
        make_link(keys | {"cell": cell | more}).aggregate(updates())
        for more in ({}, {"access_points": 1})
    )
    assert torch.equal(plain.estimate, one.estimate)
    assert plain.energy == one.energy


@pytest.mark.parametrize("time", [None, 40.0])
def test_each_pair_has_the_snr_of_its_own_distance(time):
    keys = {"scheme": "blind", "antennas": 8, "snr_db": 0, "cell": {"access_points": 4}}
    link = make_link(keys | {"channel": {"name": "constant", "speed_mps": 1}})
    radio = radio_of(link, 5, 1, time)
    places = link.cell.places(Key(0).child("geometry"), 5, time or 0)
    points = 100 * 4 * math.sqrt(2) / (3 * math.pi) * 1j ** np.arange(4)  # a quadrant's centroid
    metres = abs(places[:, None] - points).clip(10)
    snr = radio.fading.taps.gains[0, :, :, 0].abs().square() / radio.noise.level.power
    np.testing.assert_allclose(snr, ((metres / 100) ** -3).repeat(2, 1))
    np.testing.assert_allclose(radio.fading.distances, metres.min(1))
    assert radio.fading.taps.gains.abs().mean() * radio.fading.rms == pytest.approx(1)


def test_many_points_cover_the_disc():
    grid = np.add.outer(np.linspace(-1, 1, 41), 1j * np.linspace(-1, 1, 41))
    nearest = abs(grid[abs(grid) <= 1][:, None] - sites(16)).min(1)
    assert nearest.max() < 2 / math.sqrt(16)


@pytest.mark.parametrize("keys", [{"pilots": {"uses": 1}}, {"impairments": {"csi_error": 0.3}}])
def test_each_antenna_s_estimate_errs_by_its_own_gain(keys):
    link = make_link({"scheme": "mmse", "antennas": 4, "snr_db": -10, "cell": CELL} | keys)
    radio = radio_of(link, 3, 4000)
    [estimate], taps = radio.estimator.estimates(radio.sounding, [0]), radio.fading.taps
    power, noise = taps.antenna_power, radio.noise.level.power
    expected = power * (noise / (power + noise) if "pilots" in keys else 2 - 2 * math.sqrt(0.7))
    errors = (estimate.gains - taps.gains).abs().square().mean(0)[..., 0]
    np.testing.assert_allclose(errors, expected, rtol=4 / math.sqrt(4000))


def test_digital_adds_the_snrs_of_the_points_each_with_its_own_error():
    keys = {"scheme": "digital", "antennas": 4, "snr_db": -5, "threshold": 0, "cell": CELL}
    link = make_link(keys | {"pilots": {"uses": 1}})
    radio = radio_of(link, 1, 1)
    [estimate] = radio.estimator.estimates(radio.sounding, [0])
    power, noise = radio.fading.taps.antenna_power, radio.noise.level.power
    sinr = (estimate.gains.flatten().abs() ** 2 / (noise + power * noise / (power + noise))).sum()
    uses = link.aggregate(np.ones((1, 10_000))).channel_uses
    assert uses == pytest.approx(80_064 / math.log2(1 + sinr), abs=1)


def test_a_blind_sum_of_the_best_channels_keeps_its_gain(assert_mean):
    keys = {"scheme": "blind", "antennas": 8, "snr_db": 40, "cell": CELL, "fidelity": "symbol"}
    link, rows = make_link(keys | {"scheduling": "best-channel"}), np.ones((6, 2))
    assert_mean([link.aggregate(rows, round=t, count=3).estimate[0] for t in range(150)], 1)


def test_the_ideal_reference_takes_the_cell_as_it_is():
    link = make_link({"scheme": "ideal", "cell": CELL, "scheduling": "cell-interior"})
    radio = make_link({"scheme": "mmse", "cell": CELL, "scheduling": "cell-interior"})
    chosen = [own.schedule(Key(0), round=0, population=40, count=40) for own in (link, radio)]
    assert chosen[0] == chosen[1]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"scheme": "analog"}, "link.cell.access_points: 4 cannot share 1 antennas"),
        ({"antennas": 6}, "link.cell.access_points: 4 cannot share 6 antennas"),
        ({"channel": "umi", "power": {}}, "link.cell.access_points: umi .*one array"),
        ({"ris": {}}, "link.ris: .*one hop"),
        ({"neighbours": {}}, "link.neighbours: .*one server"),
    ],
)
def test_what_has_one_site_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        make_link({"scheme": "mmse", "cell": CELL} | table)


@pytest.mark.parametrize("keys", [{"scheme": "mmse", "pilots": {}}, {"scheme": "digital"}])
def test_validate_passes_moving_clients_at_several_points(keys):
    radio = {"antennas": 2, "cell": {"access_points": 2}, "channel": {"speed_mps": 30}}
    table = validate(keys | radio, clients=2).table.set_index("check")
    assert table["passed"].all()
    assert table["result"]["Link budget, dB"] == "pass"
