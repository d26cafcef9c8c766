"""Links under a clock, and estimates that grow old."""

import math
from typing import ClassVar

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import j0

from otaflsim import InputError, SimulationWarning, make_link
from otaflsim.channels.base import Channel
from otaflsim.core.keys import Key
from otaflsim.links import Plan, Scheme
from otaflsim.links.round import Setting
from otaflsim.links.schedulers import Scheduler
from otaflsim.links.transport import Slot

WALKING = {"speed_mps": 1}
WALKING_HZ = 3.5e9 / 299_792_458
ONES = np.ones((4, 2))


def age_of(rho):
    return brentq(lambda x: j0(x) - rho, 0, 3.8) / (2 * math.pi * WALKING_HZ)


def gain_of(link, clients, rounds):
    """Each round's gain of equal uploads."""
    rows = np.ones((clients, 2))
    return np.array([link.aggregate(rows, round=t).estimate.mean() for t in range(rounds)])


def after_computing(link, round, seconds, population, count):
    """A round whose senders are chosen at a whole second, and send so much later."""
    setting = Setting(time=float(round))
    current = link.open_round(Key(0), round, population, count, 2, link.start(), None, setting)
    current.start_uplink(current.senders, round + seconds)
    current.add(current.senders, torch.ones(count, 2, dtype=torch.float64))
    return current.close()["update"]


def test_aggregate_open_and_simulate_meet_the_channel_of_their_time():
    link = make_link({"channel": WALKING, "sigma_g": 0})
    first, again, later = (
        link.aggregate(ONES, round=t, time=time) for t, time in [(0, 0.5), (9, 0.5), (0, 0.52)]
    )
    np.testing.assert_allclose(first.estimate, again.estimate, rtol=1e-3)
    assert abs(first.estimate[0] - later.estimate[0]) > 0.01
    uplink = link.open(Key(0), range(4), 2, round=0, population=4, time=0.5)
    uplink.add(range(4), torch.from_numpy(ONES))
    assert uplink.close().mse == first.mse
    table = link.simulate(ONES, rounds=3, round_seconds=0.25)
    assert table["mse"][2] == link.aggregate(ONES, round=2, time=0.5).mse


@pytest.mark.parametrize(
    ("scheme", "packing", "expected"),
    [
        ("analog", "real", 0.0678),
        ("analog", "complex", 0.0773),
        ("inversion", "real", 0.0397),
        ("inversion", "complex", 0.0608),
    ],
)
def test_an_aged_estimate_has_the_closed_form_error(scheme, packing, expected, assert_mean):
    channel = WALKING | ({"mu_h": math.sqrt(math.pi) / 2} if scheme == "analog" else {})
    keys = {"scheme": scheme, "packing": packing, "snr_db": 300, "waveform": {"oversampling": 1}}
    link = make_link(keys | {"channel": channel, "csi_age_seconds": age_of(0.9)})
    rows = np.ones((10, 2))
    assert link.predicted_mse(rows) == pytest.approx(expected, abs=1e-4)
    if packing == "real":  # the other two are the forms of csi_error, which have their own tests
        assert_mean(link.simulate(rows, rounds=400)["mse"], expected)


def test_a_negative_correlation_reverses_the_step(assert_mean):
    link = make_link({"channel": WALKING, "sigma_g": 0, "csi_age_seconds": age_of(-0.4)})
    assert_mean(gain_of(link, 100, 8), -0.4)
    assert link.predicted_mse(ONES) is None


def test_there_is_no_closed_form_where_the_age_grows_within_the_slot():
    link = make_link({"channel": {"speed_mps": 30}, "csi_age_seconds": 1e-4})
    assert link.predicted_mse(ONES) is not None
    assert link.predicted_mse(np.ones((4, 4096))) is None


@pytest.mark.parametrize(
    "keys", [{}, {"pilots": {"uses": 4}}, {"impairments": {"csi_error": 1e-6}}]
)
def test_estimates_age_by_the_turns_that_are_charged(keys, assert_mean):
    base = {"channel": WALKING, "snr_db": 60, "waveform": {"oversampling": 1}} | keys
    turn = 4 if "pilots" in keys else 1
    link = make_link(base | {"bandwidth_hz": 200 * turn * WALKING_HZ / 0.3})
    waits = 0.3 * np.arange(200) / 200  # in Doppler cycles
    with pytest.warns(SimulationWarning, match="pilots' turns"):
        assert_mean(gain_of(link, 200, 12), j0(2 * math.pi * waits).mean())


def test_no_client_always_has_the_oldest_estimate():
    link = make_link({"channel": WALKING, "bandwidth_hz": 1e3})
    fresh = []
    for t in range(3):
        radio = link.radio(Slot(Key(0), range(t, t + 1), (7, 2, 5), 9, 2))
        [estimate] = radio.estimator.estimates(radio.sounding, [0])
        fresh += ((estimate.gains - radio.fading.taps.gains).abs().flatten() < 1e-9).nonzero()
    assert sorted(map(int, fresh)) == [0, 1, 2]


def test_the_scheduler_and_the_scheme_share_one_aged_estimate():
    link = make_link(
        {"channel": WALKING, "bandwidth_hz": 1e3, "pilots": {}, "scheduling": "best-channel"}
    )
    everyone, some = (Slot(Key(0), range(1), ids, 9, 2) for ids in (tuple(range(9)), (7, 2)))
    torch.testing.assert_close(link.sounded(some).gains, link.sounded(everyone).gains[:, [7, 2]])


@pytest.mark.parametrize("scheme", ["analog", "digital"])
def test_senders_pay_to_sound_again_once_the_channel_has_moved(scheme):
    def pilots(channel, seconds):
        keys = {"scheme": scheme, "channel": channel, "scheduling": "best-channel"}
        link = make_link(keys | ({"rate": 1} if scheme == "digital" else {}))
        return after_computing(link, 0, seconds, 10, 3).airtime_seconds * link.bandwidth_hz

    assert pilots(WALKING, 1e-3) - pilots(WALKING, 0) == pytest.approx(3)
    assert pilots({}, 1e-3) == pilots({}, 0)


def test_a_further_stream_sounds_again_if_the_channel_moves():
    def seconds(channel, stream):
        link = make_link({"channel": channel})
        uplink = link.open(Key(0), range(4), 2, round=0, population=4, stream=stream)
        uplink.add(range(4), torch.from_numpy(ONES))
        return uplink.close().airtime_seconds

    assert seconds({}, "more") < seconds({}, "update") == seconds(WALKING, "more")


@pytest.mark.parametrize("seconds", [1e-4, 0.015, 0.5])
def test_a_stale_choice_keeps_the_gain_of_a_uniform_one(seconds, assert_mean):
    keys = {"channel": WALKING, "sigma_g": 0, "impairments": {"csi_error": 0.4}}
    link = make_link(keys | {"scheduling": "best-channel", "waveform": {"oversampling": 1}})
    gains = [after_computing(link, t, seconds, 200, 40).estimate.mean() for t in range(12)]
    assert_mean(gains, math.sqrt(0.6))


class Watching(Scheduler):
    seen: ClassVar[list] = []
    reads_distances: ClassVar[bool] = True

    def candidates(self, round, csi, state):
        self.seen.append((csi.time, csi.distances.numpy(), csi.mean_power.numpy()))
        return csi.ids


@pytest.mark.parametrize("keys", [{"snr_db": 3}, {"power": {"tx_dbm": -10}}])
def test_a_moving_client_has_the_snr_of_where_it_is(keys):
    link = make_link({"channel": WALKING, "cell": {}, "scheduling": Watching()} | keys)
    places = []
    for time in (0.0, 2.0, 500.0):
        reception = link.aggregate(ONES, time=time)
        told, metres, power = Watching.seen.pop()
        at_edge = 3 if "snr_db" in keys else -10 - 90 + 174 - 10 * math.log10(15.36e6)
        expected = at_edge - 30 * np.log10(metres / 100)
        np.testing.assert_allclose(reception.snr_db + 10 * np.log10(power), expected)
        assert told == time
        places.append(metres)
    assert 0 < abs(places[1] - places[0]).max() <= 2 < abs(places[2] - places[0]).max()


@pytest.mark.parametrize("scheme", ["analog", "inversion"])
def test_moving_leaves_the_step_size_alone(scheme, assert_mean):
    keys = {"scheme": scheme, "channel": WALKING, "snr_db": 60, "waveform": {"oversampling": 1}}
    link = make_link(keys | {"cell": {"shadowing_db": 6}})
    assert_mean([link.aggregate(ONES, time=9.0 * t).estimate[0] for t in range(60)], 1)


def test_given_distances_hold_the_clients_in_place():
    cell = {"distances_m": [10, 20, 30, 40], "shadowing_db": 8}
    link = make_link({"channel": WALKING, "cell": cell})
    assert link.aggregate(ONES, time=0).snr_db == link.aggregate(ONES, time=99).snr_db


def test_neighbours_move_too():
    link = make_link({"channel": WALKING, "cell": {}, "neighbours": {"cells": 1}})
    radio = link.radio(Slot(Key(0), range(1), (0, 1, 2), 3, 2, time=80.0))
    [(_, path)], cell = radio.interferers, link.cell
    ours = cell.distances(Key(0).child("geometry"), 3, 80.0)
    theirs = abs(200 + cell.places(Key(0).child("neighbour", 0, "geometry"), 3, 80.0))
    np.testing.assert_allclose(path.taps.mean_power, theirs**-3 / np.mean(ours**-3))


def test_a_surface_s_hops_follow_the_clock():
    link = make_link(
        {"channel": WALKING, "ris": {"elements": 1, "gain_db": 30, "phases": "random"}}
    )
    first, soon, later = (
        link.aggregate(ONES, round=t, time=time).per_client["snr_db"]
        for t, time in enumerate([1, 1 + 1e-5, 2])
    )
    assert np.median(abs(first - soon)) < 1 < np.median(abs(first - later))


def test_a_scheme_reads_the_time():
    class Timed(Scheme):
        def plan(self, csi):
            return Plan(1, 1, {"time": -1 if csi.time is None else csi.time})

    link = make_link(Timed())
    assert [link.aggregate(ONES, time=t).extras["time"] for t in (None, 2.5)] == [-1, 2.5]


def test_digital_warns_of_packets_that_outlast_the_fading():
    link = make_link({"scheme": "digital", "channel": WALKING, "bandwidth_hz": 100})
    with pytest.warns(SimulationWarning, match=r"packets .*Doppler cycle"):
        link.aggregate(ONES, time=0)


@pytest.mark.parametrize("name", ["rayleigh", "rician", "multipath"])
def test_under_a_clock_a_speed_of_zero_is_the_limit_of_slow_ones(name):
    def gains(speed, round):
        link = make_link({"channel": {"name": name, "speed_mps": speed}})
        return link.aggregate(ONES, round=round, time=float(round), capture=True).signals.gains

    assert np.array_equal(gains(0, 0), gains(0, 5))
    assert np.allclose(gains(0, 5), gains(1e-9, 5), atol=1e-5)
    assert not np.allclose(gains(None, 0), gains(None, 5))


class Turning(Channel):
    @property
    def doppler_hz(self):
        return 5.0

    def sample(self, rng, count, grid):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("table", "time", "message"),
    [
        ({}, -1, "time: give seconds from 0"),
        ({}, math.nan, "time: give seconds from 0"),
        ({}, math.inf, "time: give seconds from 0"),
        ({}, "1", "time: give seconds from 0"),
        ({"channel": WALKING | {"correlation": 0.5}}, 0, "link.channel.correlation: under a clock"),
        ({"channel": WALKING | {"correlation": 1}}, None, "link.channel.correlation: 1 would"),
        ({"channel": {"carrier_hz": 1e9}}, 0, "link.channel.carrier_hz: sets only"),
        ({"channel": Turning()}, 0, "link.channel: .* cannot follow a clock"),
        ({"channel": WALKING | {"name": "raytraced"}}, 0, "link.channel: .* cannot follow"),
        ({"channel": WALKING | {"name": "umi"}, "power": {}, "cell": {}}, 0, "link.cell: umi"),
        ({"channel": WALKING, "scheme": "digital"}, None, "link.channel: a rate model"),
        ({"channel": WALKING, "cell": {}, "ris": {}}, 0, "link.ris: the surface's mean gain"),
        ({"csi_age_seconds": 1}, 0, "link.csi_age_seconds: an estimate ages only"),
        ({"csi_age_seconds": 1, "channel": WALKING, "ris": {}}, 0, "seconds: a surface"),
        ({"csi_age_seconds": 1, "channel": WALKING, "scheme": "digital"}, 0, "seconds: a digital"),
        ({"csi_age_seconds": 1, "channel": WALKING, "scheme": "fsk-vote"}, 0, "seconds: this sch"),
    ],
)
def test_what_cannot_be_honoured_is_refused(table, time, message):
    with pytest.raises(InputError, match=message):
        make_link(table).aggregate(ONES, time=time)


def test_time_runs_forwards():
    link = make_link({"scheme": "ideal", "channel": WALKING, "csi_age_seconds": 1})
    state = link.aggregate(ONES, time=2).state
    assert link.aggregate(ONES, round=1, time=2, state=state).state.time == 2
    with pytest.raises(InputError, match=r"time: .*backwards.* 2\.0 .* 1\.0"):
        link.aggregate(ONES, round=1, time=1, state=state)
    with pytest.raises(InputError, match="time: runs backwards"):
        link.open(Key(0), [0], 2, round=1, population=4, time=1, state=state)
    with pytest.raises(InputError, match=r"time: .*every round"):
        link.aggregate(ONES, round=1, state=state)
