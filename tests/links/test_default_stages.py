"""Schedulers, compressors and weights keep the estimate's gain when nothing unusual is set."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from otaflsim import InputError, make_link
from otaflsim.core.keys import Key
from otaflsim.links import Compressor, Plan, Scheduler, Scheme
from otaflsim.links.compressors.rand_k import RandK
from otaflsim.links.schemes.analog import Analog
from otaflsim.links.schemes.inversion import Inversion

SYMBOLS = {"fidelity": "symbol"}


def rounds(keys, updates, count=None, many=150, **options):
    link = make_link(keys)
    state, heard = link.start(), []
    for round in range(many):
        heard.append(link.aggregate(updates, round=round, count=count, state=state, **options))
        state = heard[-1].state
    return heard


def gains(keys, clients=8, count=2, many=80):
    return [one.estimate.mean() for one in rounds(keys, np.ones((clients, 32)), count, many)]


class Worst(Scheduler):
    reads_channels: ClassVar[bool] = True

    def candidates(self, round, csi, state):
        return csi.ids[csi.gain.argsort()[: round.count]]


class Nearest(Scheduler):
    def candidates(self, round, csi, state):
        return csi.ids[csi.mean_power.topk(round.count).indices]


@pytest.mark.parametrize(
    ("keys", "gain"),
    [
        ({"scheduling": "proportional-fair", "channel": {"mu_h": 3}}, 3),
        ({"scheduling": "best-channel", "scheme": "blind", "antennas": 2}, 1),
        ({"scheduling": "best-norm", "scheme": "inversion", "threshold": 0.5}, 1),
        ({"scheduling": "best-channel", "channel": {"name": "multipath", "taps": 2}}, 1),
        ({"scheduling": "best-channel", "impairments": {"csi_error": 0.36}}, 0.8),
        ({"scheduling": "best-channel", "snr_db": 0, "pilots": {"uses": 1}}, 0.5**0.5),
        (
            {"scheduling": "best-channel", "snr_db": 0, "pilots": {"uses": 1, "estimator": "ls"}},
            0.5**0.5,
        ),
        ({"scheduling": Worst()}, 1),
        ({"scheduling": Nearest(), "cell": {}}, 1),
        ({"scheduling": "cell-interior", "cell": {}}, 1),
    ],
    ids=str,
)
def test_a_scheduler_leaves_the_gain_of_a_uniform_choice(keys, gain, assert_mean):
    assert_mean(gains(SYMBOLS | keys), gain)


class Fixed(Scheme):
    def plan(self, csi):
        return Plan(csi.response[:, 0].sgn().conj(), 1 / len(csi.response))


class Halved(Analog):
    def plan(self, csi):
        plan = super().plan(csi)
        return Plan(plan.precoder, plan.combiner / 2)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (Fixed, {}),
        (Halved, {}),
        (Analog, {"channel": "constant", "impairments": {"csi_error": 0.2}}),
        (Inversion, {"channel": "rician", "impairments": {"csi_error": 0.3}}),
        (Analog, {"cell": {"radius_m": 30}, "snr_db": -25, "pilots": {"estimator": "ls"}}),
    ],
    ids=str,
)
def test_plug_ins_and_estimated_channels_keep_the_gain_too(kind, keys, monkeypatch):
    monkeypatch.setattr("otaflsim.links.chosen_gain._CLIENT_DRAWS", 1024)
    uniform, best = (
        np.array(gains(kind.parse(SYMBOLS | keys | {"scheduling": name}), 16, count, 60))
        for name, count in (("uniform", 16), ("best-channel", 3))
    )
    # The gain of a uniform choice is sampled twice: here, and by the link.
    error = np.sqrt((2 * uniform.var() + best.var()) / 60)
    assert best.mean() == pytest.approx(uniform.mean(), abs=4 * error)


def test_choosing_the_best_channels_lowers_the_noise():
    uniform, best = (
        np.mean([one.estimate.var() for one in rounds(keys, np.ones((16, 64)), 2, 30)])
        for keys in (SYMBOLS, SYMBOLS | {"scheduling": "best-channel"})
    )
    assert best < uniform / 2


def test_a_scheduler_sees_the_estimate_that_the_scheme_plans_from():
    # COTAF silences a client by its estimate, so the best of many is never silent.
    keys = {"scheme": "cotaf", "threshold": 1, "scheduling": "best-channel"} | SYMBOLS
    heard = rounds(keys | {"impairments": {"csi_error": 0.9}}, np.ones((30, 2)), 1, 30)
    assert not any(one.extras["truncated"] for one in heard)
    assert min(np.nanmax(one.per_client["snr_db"]) for one in heard) < 20


@pytest.mark.parametrize(
    "keys",
    [
        {"impairments": {"csi_error": 0.5}},
        {"pilots": {"uses": 1}, "snr_db": -5},
        {"waveform": {"guard": 0.8}, "channel": "multipath"},
        {"scheme": "blind", "antennas": 4},
        {"ris": {"elements": 4, "gain_db": 0, "phases": "random"}},
    ],
    ids=str,
)
def test_the_ideal_link_picks_the_radios_clients(keys):
    keys = keys | SYMBOLS | {"scheduling": "best-channel"}
    stored = make_link(keys | {"scheme": "ideal"}).to_table()
    textbook = {"scheme": "ideal", "scheduling": "best-channel"}
    radio, ideal, unpaired = (
        [make_link(table).schedule(Key(0), round=t, population=12, count=3) for t in range(6)]
        for table in (keys, stored, textbook | {"channel": keys.get("channel", {})})
    )
    assert radio == ideal != unpaired


@pytest.mark.parametrize("name", ["uniform", "round-robin", "best-norm", "energy-queue"])
@given(order=st.permutations(range(7)))
def test_a_choice_follows_the_ids_and_not_the_rows(name, order):
    link, updates = make_link(SYMBOLS | {"scheduling": name}), np.arange(1.0, 15).reshape(7, 2)
    plain, shuffled = (
        link.aggregate(updates[ids], clients=ids, count=2, round=3, state=link.start())
        for ids in (list(range(7)), order)
    )
    assert np.array_equal(plain.per_client["chosen"][order], shuffled.per_client["chosen"])


def test_what_a_scheduler_writes_into_its_state_is_kept_or_refused():
    class Forgetful(Scheduler):
        def candidates(self, round, csi, state):
            state["calls"] = state.get("calls", 0) + torch.ones(())
            return csi.ids[:1]

    class Counting(Forgetful):
        def start(self, population):
            return {"calls": torch.zeros(())}

    heard = rounds({"scheduling": Counting()}, np.ones((3, 2)), 1, 3)
    assert [int(one.state.server["scheduler/calls"]) for one in heard] == [1, 2, 3]
    with pytest.raises(InputError, match=r"link\.scheduling: candidates writes .*start"):
        rounds({"scheduling": Forgetful()}, np.ones((3, 2)), 1, 1)


def test_a_surface_gains_as_much_as_its_estimates_allow(assert_mean, monkeypatch):
    monkeypatch.setattr("otaflsim.links.radio.reflection._MOST_ROUNDS", 16)  # it cancels in the SNR

    def power(keys):
        keys = SYMBOLS | {"snr_db": 0, "ris": {"elements": 8, "gain_db": 0}} | keys
        snr_db = [one.per_client["snr_db"][0] for one in rounds(keys, np.ones((1, 2)), many=180)]
        return 10 ** (np.array(snr_db) / 10) / 10 ** (keys["snr_db"] / 10)

    # E(|d| + Σ|s||r|)² when the phases are aligned, and 1 + L when they are not.
    aligned = 9 + 2 * 8 * (np.pi / 4) ** 1.5 + 8 * 7 * (np.pi / 4) ** 2
    assert_mean(power({"impairments": {"csi_error": 0.5}}), (aligned + 9) / 2)
    assert_mean(power({"pilots": {"uses": 1}, "snr_db": -80}), 9)


class Signs(Compressor):
    def size(self, d):
        return d

    def compress(self, x, round):
        return x.sign() * x.abs().mean(1, keepdim=True)

    def recover(self, y, round, noise):
        return y


@pytest.mark.parametrize(
    "keys",
    [
        {"scheme": "digital", "compressor": {"name": "top-k", "fraction": 0.3}},
        {"scheme": "ideal", "compressor": Signs()},
        {"scheme": "ideal", "compressor": {"name": "projection", "fraction": 0.2, "iterations": 5}},
        {"scheme": "inversion", "scaling": "first-round", "error_feedback": True, "threshold": 0.7},
    ],
    ids=str,
)
def test_the_long_run_gain_is_one(keys):
    updates = np.random.default_rng(1).normal(size=(3, 600))
    mean, heard = updates.mean(0), rounds(keys, updates, many=120)
    gain = np.mean([one.estimate for one in heard], 0) @ mean / (mean @ mean)
    assert gain == pytest.approx(1, abs=0.06)  # a few rounds' worth is still remembered


def test_projection_recovers_a_mean_that_is_not_sparse_without_bias(assert_mean):
    updates = np.kron(np.eye(10), np.random.default_rng(2).normal(size=40))
    keys = {"name": "projection", "fraction": 0.1}
    heard = rounds({"scheme": "ideal", "compressor": keys}, updates, many=40)
    mean = updates.mean(0)
    assert_mean([one.estimate @ mean / (mean @ mean) for one in heard], 1)


def test_only_a_biased_compressor_needs_a_state(root):
    updates = np.ones((2, 40))
    for name in ("rand-k", f"{root}/learning/custom_compressor.py:CountSketch"):
        assert not make_link({"compressor": name}).aggregate(updates, round=1).state.clients.by_id

    class Threshold(Signs):
        def compress(self, x, round):
            return x * (x.abs() > 0.002)

    class Unscaled(RandK):
        def recover(self, y, round, noise):
            return self.fraction * super().recover(y, round, noise)

    for biased in (Signs(), Threshold(), Unscaled()):
        with pytest.raises(InputError, match=r"state=.*error_feedback = false"):
            make_link({"compressor": biased}).aggregate(updates, round=1)


@pytest.mark.parametrize("scheme", ["obda", "fsk-vote"])
def test_a_vote_behind_a_projection_scales_with_the_uploads(scheme):
    keys = {"name": "projection", "recovery": "sparse"}
    link, updates = make_link({"scheme": scheme, "compressor": keys}), np.eye(3, 500) + 0.01
    large, small = (link.aggregate(size * updates).estimate / size for size in (64, 2**-20))
    assert large.any()
    np.testing.assert_allclose(small, large)


@pytest.mark.parametrize("keys", [{"privacy": {"clip_norm": 2}}, {"scaling": 1}], ids=str)
def test_a_bound_on_the_uploads_keeps_their_weights(keys):
    updates, weights = np.diag([8.0, 1, 1.5, -2]), np.array([9, 1, 2, 4])
    link = make_link(keys | {"channel": "constant", "snr_db": 250})
    heard = link.aggregate(updates, weights=weights)
    np.testing.assert_allclose(heard.estimate, [2, 1, 1.5, -2] * weights / 16)
    unweighted = link.aggregate(updates)
    assert heard.extras.get("privacy_cost") == pytest.approx(unweighted.extras.get("privacy_cost"))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_an_update_that_is_not_finite_is_named(value):
    updates = [{"w": torch.ones(2, 2), "n": torch.tensor(1), "b": torch.ones(3)} for _ in range(3)]
    updates[2]["b"][1] = value
    with pytest.raises(InputError, match=r"updates\[2\]\['b'\]: .*NaN"):
        make_link().aggregate(updates)
    with pytest.raises(InputError, match=r"updates\[1\]\[0\]: .*NaN"):
        make_link({"scheme": "obda"}).aggregate([[1.0, 1], [value, 1]])
    assert make_link({"scheme": "ideal"}).aggregate(updates, weights=[1, 1, 0]).mse == 0
