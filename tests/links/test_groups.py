"""Groups in time slots, and the geometric median of their means."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.links import Rule, make_link
from otaflsim.links.rules.geometric_median import GeometricMedian
from otaflsim.links.stages.groups import Groups
from otaflsim.links.transport import Slot

FLAT = {"scheme": "cotaf", "channel": "constant", "threshold": 1, "fidelity": "symbol"}


def median(points):
    points = torch.as_tensor(points, dtype=torch.float64)
    return GeometricMedian().combine(points, torch.ones(len(points)))


def mean_of(count):
    return {"groups": {"count": count, "rule": "mean"}}


def test_the_median_of_a_triangle_is_its_fermat_point():
    found = median([[-1, 0], [1, 0], [0, 1]])
    assert found.tolist() == pytest.approx([0, 1 / math.sqrt(3)], abs=1e-6)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_median_is_scipys_minimum_in_any_units(scale, updates):
    points = updates(8, 12).numpy()
    best = optimize.minimize(lambda z: np.linalg.norm(points - z, axis=1).sum(), points.mean(0))
    np.testing.assert_allclose(median(points * scale) / scale, best.x, atol=1e-4)


@given(bad=st.integers(1, 3), size=st.floats(0, 8), seed=st.integers(0, 99))
def test_the_median_stays_near_a_majority(bad, size, seed):
    points = np.random.default_rng(seed).normal(size=(8, 30))
    radius, share = np.linalg.norm(points[bad:], axis=1).max(), bad / 8
    points[:bad] = points[0] * 10**size
    assert median(points).norm() <= 2 * radius * (1 - share) / (1 - 2 * share)


def test_groups_are_clean_as_often_as_the_hypergeometric_says(assert_mean):
    slots = (Slot(Key(0), range(t, t + 1), tuple(range(40)), 40, 1) for t in range(600))
    rounds = [Groups().split(slot) for slot in slots]
    assert all(
        sorted(row for group in groups for row in group) == [*range(40)] for groups in rounds
    )
    assert {len(group) for groups in rounds for group in groups} == {5}
    assert_mean([np.mean([min(group) >= 4 for group in groups]) for groups in rounds], 0.5729)


class Keeping(Rule):
    def combine(self, means, sizes):
        KEPT.append(means)
        return means[0]


KEPT = []


@pytest.mark.parametrize("noise", [{"snr_db": 0}, {"scheme": "analog", "sigma_g": 0.1}])
def test_a_groups_mean_has_g_squared_times_the_noise_and_its_own(noise):
    keys = {k: v for k, v in FLAT.items() if k != "threshold" or "snr_db" in noise} | noise
    rows = torch.ones(12, 20_000, dtype=torch.float64)
    whole = make_link(keys).aggregate(rows).mse
    make_link(keys | {"groups": {"count": 4, "rule": Keeping()}}).aggregate(rows)
    errors = KEPT.pop() - 1
    assert errors.square().mean(1).tolist() == pytest.approx([16 * whole] * 4, rel=4 * 0.0142)
    assert abs(np.corrcoef(errors)[0, 1]) < 4 / math.sqrt(20_000)


@pytest.mark.parametrize("scheduling", ["uniform", "best-channel"])
def test_the_payload_is_charged_for_each_slot_and_a_pilot_once(scheduling, updates):
    keys = FLAT | {"scheduling": scheduling, "waveform": {"block": 64, "prefix": 0}}
    rows = updates(12, 256).sign()
    one, four = (make_link(keys | k).aggregate(rows, count=8) for k in ({}, mean_of(4)))
    assert four.channel_uses - one.channel_uses == 3 * 128
    assert (four.airtime_seconds - one.airtime_seconds) * 15.36e6 == pytest.approx(3 * 128)
    assert four.energy == pytest.approx(one.energy)
    torch.testing.assert_close(four.per_client["energy"], one.per_client["energy"])


@pytest.mark.parametrize(
    "keys",
    [
        FLAT | {"snr_db": 300, "compressor": "rand-k", "error_feedback": True},
        {"scheme": "analog", "sigma_g": 0, "cell": {}},
        {"scheme": "ideal", "compressor": "top-k"},
        {"scheme": "digital", "rate": 6},
        {"scheme": "digital", "rate": 6, "error_feedback": True},
    ],
)
def test_the_mean_of_unequal_groups_is_the_mean_without_them(keys, updates):
    keys = keys | ({"bits": 32} if keys["scheme"] == "digital" else {})
    one, five = (make_link(keys | k).aggregate(updates(7)) for k in ({}, mean_of(5)))
    torch.testing.assert_close(five.estimate, one.estimate, atol=1e-6, rtol=0)
    torch.testing.assert_close(five.per_client["sent"], one.per_client["sent"])
    assert five.extras == pytest.approx(one.extras)
    assert keys["scheme"] != "digital" or 0 < one.extras["outage"] < 1


def test_the_median_defeats_loud_attackers_and_the_mean_does_not(updates):
    rows = 1 + 0.1 * updates(40, 500)
    keys = FLAT | {"snr_db": 20, "attack": {"clients": 3, "boost_db": 40}}
    assert make_link(keys | {"groups": {}}).aggregate(rows).nmse < 0.01
    assert make_link(keys | mean_of(8)).aggregate(rows).nmse > 10


def test_the_first_rounds_scale_is_that_of_all_slots(updates):
    rows, link = updates(8), make_link(FLAT | mean_of(4) | {"scaling": "first-round"})
    for seed in range(4):
        [kept] = link.aggregate(rows, seed=seed).state.server.values()
        assert float(kept) == pytest.approx(float(rows.square().mean(1).max().sqrt()))


def test_privacy_is_that_of_the_most_exposed_client(updates):
    keys = {"scheme": "analog", "snr_db": 0, "privacy": {}}
    one, four = (make_link(keys | k).aggregate(updates(8)) for k in ({}, mean_of(4)))
    assert four.extras["privacy_cost"] == pytest.approx(one.extras["privacy_cost"])


class Shapeless(Rule):
    def combine(self, means, sizes):
        return means


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ({}, {}, r"link\.groups\.count: 8 .*clients.* 4"),
        ({"count": 2}, {"capture": True}, r"link\.groups: .*capture"),
        ({"count": 2}, {"weights": [1, 2, 3, 4]}, r"weights: link\.groups"),
        (
            {"count": 2, "rule": Shapeless()},
            {},
            r"combine .*\[2, 75\].*\[75\]",
        ),
        ({"rule": "median"}, {}, "unknown rule 'median'"),
    ],
)
def test_refusals(groups, options, message, updates):
    with pytest.raises(InputError, match=message):
        make_link({"groups": groups}).aggregate(updates(), **options)
