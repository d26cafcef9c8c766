import math

import numpy as np
import pytest
import torch

from otaflsim.core.keys import Key
from otaflsim.links import make_link
from otaflsim.theory import digital as theory


def digital(**keys):
    return make_link({"scheme": "digital", **keys})


def separately(link, rows, round=0):
    ids = list(range(len(rows)))
    uplink = link.open(Key(0), ids, rows.shape[1], round=round, population=len(ids), separate=True)
    uplink.add(ids[2:], rows[2:])
    uplink.add(ids[:2], rows[:2])
    return uplink.close()


@pytest.mark.parametrize("keys", [{"bits": 1}, {"bits": 3, "rate": 3, "snr_db": 13, "ber": 0.01}])
def test_the_predicted_mse_is_met(keys, updates, assert_mean):
    link, rows = digital(**keys), updates()
    assert_mean([link.aggregate(rows, round=r).mse for r in range(300)], link.predicted_mse(rows))


def test_rounding_is_unbiased_and_lands_on_the_levels(assert_mean):
    rows = torch.full((3, 20_000), 0.4, dtype=torch.float64)
    rows[:, :2] = torch.tensor([0.0, 1.0])
    decoded = separately(digital(bits=2, threshold=0), rows).individual
    assert (decoded * 3).unique().tolist() == pytest.approx([0, 1, 2, 3])
    assert_mean(decoded[:, 2:], 0.4)


@pytest.mark.filterwarnings("ignore:link.channel.mu_h")
def test_outage_is_as_frequent_as_predicted(assert_mean):
    link = digital(rate=3, snr_db=10, channel={"mu_h": 5})
    outages = [link.aggregate(np.ones((200, 1)), round=r).extras["outage"] for r in range(20)]
    assert_mean(outages, theory.rayleigh_outage(3, 10))


def test_the_estimate_is_the_mean_of_what_arrives(updates):
    reception = separately(digital(rate=3, snr_db=10, bits=32), updates(10))
    arrived = reception.individual.any(1)
    assert 0 < reception.extras["outage"] == pytest.approx(1 - float(arrived.double().mean()))
    torch.testing.assert_close(reception.estimate, updates(10)[arrived].mean(0))
    assert not digital(rate=50).aggregate(updates()).estimate.any()


def test_ideal_keeps_the_uploads_apart(updates):
    assert torch.equal(separately(make_link({"scheme": "ideal"}), updates()).individual, updates())


def test_time_follows_the_rates(updates, assert_mean):
    link = digital(snr_db=10)
    gains = link.channel.draw(Key(0), range(4000), link.grid(0, 4000)).gains.abs().flatten()
    rates = np.log2(1 + 10 * gains.numpy() ** 2 * math.pi / 4)
    assert_mean(rates, theory.rayleigh_efficiency(10))
    assert theory.rayleigh_efficiency(10) == pytest.approx(2.9065, abs=1e-4)

    each = np.ceil((75 * 8 + 64) / rates[:4])
    in_turn, sharing = (
        digital(snr_db=10, access=a, threshold=0).aggregate(updates()) for a in ("tdma", "ofdma")
    )
    assert (in_turn.channel_uses, sharing.channel_uses) == (each.sum(), 4 * each.max())
    assert in_turn.airtime_seconds == pytest.approx((each.sum() + 4) / 15.36e6)
    assert in_turn.energy == sharing.energy == pytest.approx(in_turn.airtime_seconds)
