"""The digital link in the surroundings of the others, and surfaces beyond one flat cell."""

import math
from typing import ClassVar

import numpy as np
import pytest
import torch

from otaflsim import InputError, make_link
from otaflsim.core.keys import Key
from otaflsim.links import Attack, Plan, Scheme
from otaflsim.links.radio import reflection

ROWS = torch.linspace(0, 1, 500, dtype=torch.float64)[None]
BITS = 500 * 8 + 64
RING = {"radius_m": 100, "min_distance_m": 100}
ECHOES = {"name": "multipath", "taps": 4}


@pytest.fixture(autouse=True)
def _fewer_draws(monkeypatch):
    monkeypatch.setattr(reflection, "_CLIENT_DRAWS", 2**12)
    monkeypatch.setattr(reflection, "_MOST_ROUNDS", 1024)


@pytest.mark.parametrize("estimator", ["lmmse", "ls"])
def test_digital_outage_under_pilots_follows_the_effective_snr(estimator, assert_mean):
    """One pilot at SNR r leaves an effective SNR of r²/(1 + 2r) (Hassibi and Hochwald)."""
    pilots, snr = {"uses": 1, "estimator": estimator}, 10**0.5
    link = make_link({"scheme": "digital", "rate": 1, "snr_db": 5, "pilots": pilots})
    table = link.simulate(ROWS.expand(8, -1)[:, :4], rounds=2000)
    assert_mean(table["outage"], 1 - math.exp(-(1 + 2 * snr) / snr**2))


def test_digital_pays_for_its_pilots():
    exact, sounded = (
        make_link({"scheme": "digital", "rate": 1, "pilots": pilots}).aggregate(ROWS.expand(3, -1))
        for pilots in (False, {"uses": 10})
    )
    assert (sounded.airtime_seconds - exact.airtime_seconds) * 15.36e6 == pytest.approx(3 * 9)


@pytest.mark.parametrize("access", ["tdma", "fdma"])
def test_digital_neighbours_lower_the_rate_as_noise_does(access):
    keys = {"scheme": "digital", "channel": "constant", "cell": RING, "snr_db": 10}
    link = make_link(keys | {"neighbours": {"cells": 2}, "access": access})
    reception, boost = link.aggregate(ROWS.expand(3, -1)), 3 if access == "fdma" else 1
    places = (link.cell.places(Key(0).child("neighbour", n, "geometry"), 3) for n in range(2))
    interference = sum(np.mean(abs((200 + own) / 100) ** -3.0) for own in places)
    assert reception.extras["interference"] == pytest.approx(interference)
    rate = math.log2(1 + boost / (0.1 + boost * interference))
    assert reception.channel_uses == 3 * math.ceil(BITS / rate)


def test_a_surface_is_set_anew_for_each_digital_client_in_turn(assert_mean):
    """With no direct path to speak of, aligned phases give L + L(L − 1)π²/16."""
    keys = {"scheme": "digital", "snr_db": -80, "ris": {"elements": 6, "gain_db": 80}}

    def gains(access):
        link = make_link(keys | {"access": access})
        each = (link.aggregate(ROWS.expand(4, -1), round=t).per_client["snr_db"] for t in range(30))
        return np.array([np.mean(10 ** (snr_db.numpy() / 10)) for snr_db in each])

    assert_mean(gains("tdma"), 6 + 30 * math.pi**2 / 16)
    assert gains("ofdma").mean() < 0.7 * (6 + 30 * math.pi**2 / 16)


def test_a_client_beside_the_surface_leaves_the_others_their_own_mean():
    """An aligned surface hardens each channel, so a tenth of its own mean is rarely missed."""
    keys = {"scheme": "digital", "cell": {}}
    near = make_link(keys).cell.places(Key(0).child("geometry"), 10)[0] + 2
    ris = {"elements": 16, "gain_db": -30, "position_m": [near.real, near.imag]}
    without, beside = (
        make_link(keys | k).simulate(ROWS.expand(10, -1)[:, :4], rounds=200)["outage"]
        for k in ({}, {"ris": ris})
    )
    assert beside.mean() < without.mean() + 4 * without.sem()


@pytest.mark.parametrize("channel", [ECHOES, "tdl", "cdl"], ids=str)
def test_a_surface_adds_one_tap_to_a_multipath_channel(channel):
    ris = {"elements": 3, "gain_db": 0, "phases": "random"}
    link = make_link({"channel": channel, "ris": ris, "snr_db": 0})
    reception = link.aggregate(ROWS.expand(5, -1), capture=True)
    direct = link.channel.draw(Key(0), range(5), link.grid(0, 5))
    ratios = (reception.signals.gains / direct.gains).flatten(0, 1)
    is_scaled_alike = torch.isclose(ratios, ratios[:1, -1:]).all(0)
    assert (~is_scaled_alike).nonzero().flatten().tolist() == [-direct.first_lag]
    # E|H|² is that of the direct path, and as much through each element. It was measured.
    assert reception.snr_db == pytest.approx(10 * math.log10(1 + 3), abs=0.6)


@pytest.mark.parametrize("scheme", ["analog", "inversion"])
def test_a_surface_leaves_the_step_under_multipath(scheme):
    keys = {"scheme": scheme, "channel": ECHOES, "ris": {"elements": 4, "gain_db": -5}}
    link, rows = make_link(keys | {"snr_db": 300}), torch.ones(6, 64, dtype=torch.float64)
    steps = [float(link.aggregate(rows, round=t).estimate.mean()) for t in range(40)]
    # The mean gain was itself measured, on 170 rounds.
    assert np.mean(steps) == pytest.approx(1, abs=4 * np.std(steps) * math.sqrt(1 / 40 + 1 / 170))


class Probe(Scheme):
    def plan(self, csi):
        return Plan(1, 1, {"power": float(csi.response.abs().square().mean()), "error": csi.error})


def test_pilots_know_that_a_surface_strengthens_one_tap():
    """The LMMSE error of taps of power p, each seen with noise v, is Σ p·v/(p + v)."""
    keys = {"channel": ECHOES, "snr_db": -10, "pilots": {"uses": 2}}
    reception = Probe.parse(
        keys | {"ris": {"elements": 3, "gain_db": 0, "phases": "random"}}
    ).aggregate(ROWS)
    gain = 10 ** (reception.snr_db / 10 + 1)
    taps, noise = np.array([gain - 0.75, 0.25, 0.25, 0.25]) / gain, 10 / gain / 8
    assert reception.extras["error"] == pytest.approx(np.sum(taps * noise / (taps + noise)))


@pytest.mark.parametrize("scheme", ["analog", "digital"])
def test_our_surface_reflects_the_neighbours_too(scheme, assert_mean):
    """Far cells arrive (1 + L·g) times as strong, whatever the phases do for our own clients."""
    keys = {
        "scheme": scheme,
        "cell": RING,
        "snr_db": 0,
        "neighbours": {"cells": 1, "distance_m": 1e5},
    }
    rows = torch.from_numpy(np.random.default_rng(1).choice([-1.0, 1.0], (8, 32)))
    table = make_link(keys | {"ris": {"elements": 4, "gain_db": 0}}).simulate(rows, rounds=300)
    over_noise = table["interference"] * 10 ** (table["snr_db"] / 10)
    assert_mean(over_noise, (1 + 4) * 1e-9 * (8 if scheme == "analog" else 1))


PRIVATE = {"privacy": {}, "snr_db": 0, "channel": "constant", "waveform": {"block": 16}}


def test_a_converter_changes_the_estimate_and_not_the_privacy(updates):
    exact, coarse = (
        make_link(PRIVATE | keys).aggregate(updates())
        for keys in ({}, {"receiver": {"adc": {"bits": 2}}})
    )
    assert coarse.extras["privacy_cost"] == exact.extras["privacy_cost"]
    assert not torch.allclose(coarse.estimate, exact.estimate)


@pytest.mark.parametrize(
    ("attack", "reach"),
    [({"name": "sign-flip"}, 1), ({"name": "inner-product", "factor": 1e6}, 1 + 2 * 2)],
    ids=["deaf", "overhearing"],
)
def test_privacy_counts_what_attackers_pass_on(attack, reach):
    """Removing client 2 turns the honest mean around, and with it all that two attackers send."""
    link, rows = make_link(PRIVATE | {"attack": attack | {"clients": 2}}), np.zeros((4, 32))
    rows[2], rows[3] = 32**-0.5, -0.01
    both = [link.aggregate(each, capture=True) for each in (rows, rows * [[1], [1], [0], [1]])]
    with_it, without = (each.signals.rx - each.signals.noise for each in both)
    moved = np.linalg.norm(with_it - without)
    assert moved == pytest.approx(3 if reach > 1 else 1)
    # At 0 dB each real part of the noise has the variance 1/32 of an entry at the bound.
    assert both[0].extras["privacy_cost"] == pytest.approx(reach**2 / (2 / 32))


def test_attackers_in_every_group_add_to_the_privacy_cost(updates):
    keys = PRIVATE | {"attack": {"name": "noise", "clients": 2}, "groups": {"count": 4}}
    cost = make_link(keys).aggregate(updates(4, 32)).extras["privacy_cost"]
    assert cost == pytest.approx((1 + 1 + 2**2 + 2**2) / (2 / 32))


class Eavesdropping(Attack):
    reads_honest: ClassVar[bool] = False

    def forge(self, upload, honest, round):
        return honest.mean


def test_an_attack_cannot_read_what_it_is_not_charged_for(updates):
    with pytest.raises(InputError, match=r"honest\.mean.*reads_honest"):
        make_link(PRIVATE | {"attack": Eavesdropping()}).aggregate(updates())
