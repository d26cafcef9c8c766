"""Scheduling, the downlink, the accounts and privacy."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.links import SCHEMES, make_link
from otaflsim.theory import privacy


def schedule(table, round=0, count=3):
    return make_link(table).schedule(Key(1), round=round, population=10, count=count)


@pytest.mark.parametrize("table", [{}, {"scheduling": "best-channel", "channel": "constant"}])
def test_equal_clients_are_scheduled_equally(table):
    counts = np.bincount(np.concatenate([schedule(table, round) for round in range(300)]))
    assert stats.chisquare(counts).pvalue > 1e-3


def test_uniform_scheduling_pairs_all_links():
    assert len({tuple(schedule({"scheme": name})) for name in SCHEMES.builtin}) == 1
    assert schedule({}, count=10) == list(range(10))
    with pytest.raises(InputError, match="from 1 to 10"):
        schedule({}, count=11)


def test_best_channel_picks_the_strongest_and_pays_for_asking_all():
    link = make_link({"scheduling": "best-channel"})
    gains = link.channel.draw(Key(1), range(10), link.grid(5, 10)).gains.abs().flatten()
    assert schedule(link, round=5) == sorted(gains.topk(3).indices.tolist())
    asked = link.aggregate(np.ones((3, 8)), population=10)
    plain = make_link().aggregate(np.ones((3, 8)), population=10)
    assert (asked.airtime_seconds - plain.airtime_seconds) * 15.36e6 == pytest.approx(7)


def test_the_nearest_clients_leave_inversion_unbiased(assert_mean):
    table = {"snr_db": 60, "cell": {}, "scheduling": "cell-interior"}

    def gains(scheme):
        link = make_link(table | {"scheme": scheme})
        return np.array([link.aggregate(np.ones((40, 2)), seed=s).estimate[0] for s in range(200)])

    assert_mean(gains("inversion"), 1)


def test_the_downlink_adds_each_clients_own_noise(assert_mean):
    values = torch.full((20_000,), 3.0)
    assert make_link().broadcast(Key(0), [0, 1], values, round=0) is values
    link = make_link({"downlink": {"snr_db": 10}})
    heard = link.broadcast(Key(0), [4, 7], values, round=2)
    assert_mean((heard - 3).square(), 0.9)
    assert_mean((heard - 3).prod(0), 0)
    own = link.broadcast(Key(0), [7, 9], torch.stack([values, 0 * values]), round=2)
    assert torch.equal(own, torch.stack([heard[1], 0 * values]))


@pytest.mark.parametrize(
    ("scheme", "symbols", "pilot_time", "pilot_energy"),
    [("analog", 50, 15, 15), ("blind", 50, 5, 15), ("fsk-vote", 200, 0, 0)],
)
def test_everything_sent_is_charged(scheme, symbols, pilot_time, pilot_energy, echoes):
    """Three clients at full power, five taps, blocks of 32, their level and two side values."""
    table = {"scheme": scheme, "snr_db": 20, "channel": echoes, "waveform": {"block": 32}}
    link = make_link({**table, "bandwidth_hz": 1})
    uplink = link.open(Key(0), range(3), 100, round=0, population=3)
    uplink.add(range(3), torch.ones(3, 100, dtype=torch.float64))
    reception, side = uplink.close(side_values=2), 3 * 3 * 16
    assert reception.channel_uses == symbols + side
    assert reception.airtime_seconds == math.ceil(symbols / 32) * 36 + side + pilot_time
    assert reception.energy == pytest.approx(3 * symbols * 36 / 32 + side + pilot_energy)


def test_energy_is_that_of_the_waveforms(updates):
    table = {"scheme": "inversion", "waveform": "rrc", "bandwidth_hz": 1}
    reception = make_link(table).aggregate(updates(), capture=True)
    budget = 2 * updates().square().mean(1).max()
    radiated = float(reception.signals.tx.abs().square().sum() / budget)
    assert reception.energy == pytest.approx(radiated + 4 * 16 + 4)


def test_a_fixed_sigma_g_needs_no_side_information(updates):
    assert make_link({"sigma_g": 1}).aggregate(updates(4, 75)).channel_uses == 38


@pytest.mark.parametrize(
    "keys", [{"sigma_g": 0.5}, {"scheme": "blind", "antennas": 3, "snr_db": 0}]
)
def test_the_privacy_cost_is_how_far_one_client_moves_the_samples(keys, updates):
    link, rows = make_link({**keys, "privacy": {"clip_norm": 2}}), updates(4, 8192)
    whole, shifts = link.aggregate(rows, capture=True), []
    for client in range(4):
        without = link.aggregate(rows * (torch.arange(4) != client)[:, None], capture=True)
        assert torch.equal(without.signals.noise, whole.signals.noise)
        shifts.append(float((whole.signals.rx - without.signals.rx).abs().square().sum()))
    noise = torch.view_as_real(whole.signals.noise)
    measured = max(shifts) / (2 * float(noise.var()))
    cost = whole.extras["privacy_cost"]
    assert cost == pytest.approx(measured, rel=4 * math.sqrt(2 / noise.numel()))
    assert privacy.gaussian_delta(3 * cost, link.epsilon(3 * cost)) == pytest.approx(1e-5)
    assert make_link(keys).epsilon(cost) == math.inf


def test_delta_is_the_hockey_stick_divergence():
    def excess(x):
        return max(stats.norm.pdf(x, 1) - math.e * stats.norm.pdf(x), 0)

    assert privacy.gaussian_delta(0.5, 1) == pytest.approx(integrate.quad(excess, 1.5, 20)[0])


@pytest.mark.parametrize("cost", [1e-14, 1e-6, 0.5, 1e3, 1e9, 1e30])
def test_epsilon_lies_within_the_renyi_bound(cost):
    assert 0 <= privacy.gaussian_epsilon(cost, 1e-5) <= privacy.renyi_epsilon(cost, 1e-5)
