"""Byzantine clients, against the published examples and closed forms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.links import Attack, make_link

CLEAN = {"scheme": "cotaf", "channel": "constant", "threshold": 1, "snr_db": 300}


def sent(attack, rows, **keys):
    """What each client puts on an ideal link."""
    ids = range(len(rows))
    link = make_link({"scheme": "ideal", "attack": attack, **keys})
    uplink = link.open(Key(0), ids, rows.shape[1], round=0, population=len(rows), separate=True)
    for row in ids:
        uplink.add([row], rows[[row]])
    return uplink.close().individual


def test_a_little_is_enough_gives_the_published_example():
    rows = torch.tensor([[0.0, 0, 0], [1, 2, 3], [4, 5, 6], [7, 8, 9]])
    found = sent("little-is-enough", rows)
    assert found[0].tolist() == pytest.approx([8.5, 9.5, 10.5])
    assert found[1:].equal(rows[1:])


def test_the_honest_deviation_survives_a_large_mean(updates):
    rows = (updates(9) * 0.01 + 100).float()
    wanted = rows[2:].double().mean(0) + 50 * rows[2:].double().std(0)
    found = sent({"name": "little-is-enough", "clients": 2, "deviations": 50}, rows)
    torch.testing.assert_close(found[1].double(), wanted, atol=2e-3, rtol=0)


@given(clients=st.integers(2, 9), share=st.floats(0, 0.99), factor=st.floats(0.1, 10))
def test_an_inner_product_attack_scales_the_mean(clients, share, factor, updates):
    rows, bad = updates(clients), 1 + int(share * (clients - 1))
    attack = {"name": "inner-product", "clients": bad, "factor": factor}
    heard = make_link(CLEAN | {"attack": attack}).aggregate(rows)
    wanted = rows[bad:].mean(0) * (clients - bad - factor * bad) / clients
    torch.testing.assert_close(heard.estimate, wanted)
    assert heard.mse == pytest.approx(float((wanted - rows.mean(0)).square().mean()))


def test_a_boost_sets_the_largest_scale_and_is_cut_by_a_fixed_one(updates):
    rows = updates(4, 2048).sign()
    attack = {"attack": {"name": "sign-flip", "boost_db": 20}, "waveform": {"prefix": 0}}
    largest, fixed = (make_link(CLEAN | attack | k).aggregate(rows) for k in ({}, {"scaling": 1}))
    torch.testing.assert_close(largest.estimate, (rows[1:].sum(0) - 10 * rows[0]) / 4)
    torch.testing.assert_close(fixed.estimate, (rows[1:].sum(0) - rows[0]) / 4)
    energy = fixed.per_client["energy"]
    assert energy[0] == pytest.approx(energy[1])
    assert largest.per_client["energy"][1] < 0.05 * largest.per_client["energy"][0]


def test_noise_is_gaussian_at_full_power_and_each_attackers_own(updates):
    rows = updates(5, 4000)
    found = sent({"name": "noise", "clients": 2}, rows)
    largest = float(rows[2:].square().mean(1).max().sqrt())
    assert found[:2].square().mean(1).sqrt().tolist() == pytest.approx([largest] * 2)
    assert stats.kstest(found[0] / largest, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(found[:2])[0, 1]) < 4 / np.sqrt(4000)


@pytest.mark.parametrize(("bad", "error"), [(0, 0.00097), (5, 0.0817)])
def test_a_vote_errs_as_the_binomial_says(bad, error):
    """Honest signs are right with p = 0.8, and attackers always vote against."""
    d = 200_000
    rows = torch.from_numpy(np.where(np.random.default_rng(0).random((21, d)) < 0.8, 1.0, -1.0))
    rows[:bad] = 1
    link = CLEAN | {"scheme": "obda", "fidelity": "symbol", "attack": bad > 0 and {"clients": bad}}
    wrong = float((make_link(link).aggregate(rows).estimate < 0).double().mean())
    assert stats.binom.cdf(10, 21 - bad, 0.8) == pytest.approx(error, rel=2e-3)
    assert wrong == pytest.approx(error, abs=4 * np.sqrt(error / d))


def test_attackers_are_the_lowest_ids_and_not_the_first_rows(updates):
    rows, link = updates(3), make_link({"scheme": "ideal", "attack": {"clients": 2}})
    found = link.aggregate(rows, clients=[7, 1, 2]).estimate
    torch.testing.assert_close(found, (rows[0] - rows[1] + rows[2]) / 3)


def test_attackers_alone_take_their_own_uploads_for_honest(updates):
    link = make_link({"scheme": "ideal", "attack": {"name": "inner-product", "clients": 2}})
    found = link.aggregate(updates(2), population=5).estimate
    torch.testing.assert_close(found, -2 * updates(2).mean(0))


def test_under_feedback_a_flipper_sends_minus_what_an_honest_client_would(updates):
    keys = {"scheme": "ideal", "compressor": {"name": "top-k", "fraction": 0.2}}
    keys |= {"error_feedback": True}
    rows, found = updates(3), []
    for link, signs in [(make_link(keys | {"attack": {}}), 1), (make_link(keys), -1)]:
        state, own = link.start(), torch.cat([signs * rows[:1], rows[1:]])
        for round in range(4):
            heard = link.aggregate(own, round=round, state=state)
            state = heard.state
        found.append(heard.estimate)
    torch.testing.assert_close(*found)


class Shapeless(Attack):
    def forge(self, upload, honest, round):
        return upload[:, :2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attack": {"clients": 4}}, r"link\.attack\.clients: 4 of 4.*honest"),
        ({"attack": "label-flip"}, "link.attack.*training data"),
        ({"attack": "none"}, r"set link\.attack = false"),
        ({"attack": "signflip"}, "did you mean 'sign-flip'"),
        (
            {"attack": Shapeless()},
            r"forge gave torch\.float64 \[1, 2\]; it must return .* \[1, 75\] or \[75\]",
        ),
    ],
)
def test_refusals(keys, message, updates):
    with pytest.raises(InputError, match=message):
        make_link(keys).aggregate(updates())
