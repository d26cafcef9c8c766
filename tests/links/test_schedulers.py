"""Schedulers, against their known shares, limits and costs."""

import math
from typing import ClassVar

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.links import Plan, Scheduler, Scheme, make_link

HERTZ = 15.36e6


def rows_of(clients, d=8):
    return np.random.default_rng(clients).normal(size=(clients, d))


def cotaf(scheduling, **keys):
    return make_link({"scheme": "cotaf", "fidelity": "symbol", "scheduling": scheduling, **keys})


def play(link, rows, rounds, count=None):
    state, receptions = link.start(), []
    for round in range(rounds):
        receptions.append(link.aggregate(rows, round=round, count=count, state=state))
        state = receptions[-1].state
    return receptions


def column(receptions, name):
    return np.array([reception.per_client[name] for reception in receptions])


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 30))
def test_round_robin_counts_never_differ_by_more_than_one(population, count, rounds):
    link, count = cotaf("round-robin"), min(count, population)
    ids = [
        link.schedule(Key(0), round=t, population=population, count=count) for t in range(rounds)
    ]
    assert ids[-1] == sorted(((rounds - 1) * count + k) % population for k in range(count))
    assert np.ptp(np.bincount(np.ravel(ids), minlength=population)) <= 1


def test_proportional_fair_shares_rounds_evenly_whatever_the_path_loss():
    def shares(name):
        link = cotaf(name, channel={"path_loss": True})
        ids = [link.schedule(Key(0), round=t, population=8, count=2) for t in range(1000)]
        return np.bincount(np.ravel(ids), minlength=8) / 1000

    tolerance = 4 * math.sqrt(0.25 * 0.75 / 1000)
    assert abs(shares("proportional-fair") - 0.25).max() < tolerance
    assert abs(shares("best-channel") - 0.25).max() > 3 * tolerance


def test_the_weakest_of_the_best_channels_has_its_known_mean(assert_mean):
    snr_db = column(play(cotaf("best-channel", snr_db=0), rows_of(20), 500, 5), "snr_db")
    assert sum(1 / j for j in range(5, 21)) == pytest.approx(1.5144, abs=5e-5)
    assert_mean(10 ** (np.nanmin(snr_db, axis=1) / 10), 1.5144)


def test_best_norm_runs_from_best_channel_to_the_longest_uploads():
    rows = rows_of(12)

    def chosen(scheduling):
        return column(play(cotaf(scheduling), rows, 10, 3), "chosen")

    norms = np.linalg.norm(rows, axis=1)
    assert (chosen({"name": "best-norm", "shortlist": 3}) == chosen("best-channel")).all()
    assert (chosen({"name": "best-norm", "shortlist": 12}) == (norms >= np.sort(norms)[-3])).all()
    shortlisted = norms * column(play(cotaf("best-channel"), rows, 10, 6), "chosen")
    assert (chosen("best-norm") == (shortlisted >= np.sort(shortlisted)[:, [-3]])).all()
    with pytest.raises(InputError, match=r"link\.scheduling\.shortlist: 2 .*fewer.* 3"):
        chosen({"name": "best-norm", "shortlist": 2})


@pytest.mark.parametrize(
    ("scheduling", "pilots", "reports"),
    [
        ("round-robin", 3, 0),
        ("best-channel", 12, 0),
        ("proportional-fair", 12, 0),
        ("best-norm", 12, 6),
        ({"name": "best-norm", "shortlist": 12}, 3, 12),
        ({"name": "energy-queue", "tradeoff": 1e9}, 12, 0),
    ],
)
def test_a_scheduler_pays_for_its_pilots_and_reports(scheduling, pilots, reports):
    uniform, own = (
        cotaf(name, channel="constant").aggregate(np.ones((12, 8)), count=3)
        for name in ("uniform", scheduling)
    )
    extra = (pilots - 3 + 16 * reports) / HERTZ
    assert own.channel_uses - uniform.channel_uses == 16 * reports
    assert own.airtime_seconds == pytest.approx(uniform.airtime_seconds + extra)
    assert own.energy == pytest.approx(uniform.energy + extra)
    assert own.per_client["energy"].sum() == pytest.approx(own.energy)


def test_energy_queues_bound_each_clients_spending_on_every_path():
    rows, channel = rows_of(6, 2048), {"path_loss": True}
    free = column(play(cotaf("uniform", channel=channel), rows, 200), "energy").mean(0)
    budget = 0.2 * free.max()
    link = cotaf(
        {"name": "energy-queue", "budget_joules": budget, "tradeoff": 0.1}, channel=channel
    )
    receptions = play(link, rows, 200)
    rounds = np.arange(1, 201)[:, None]
    spent = column(receptions, "energy").cumsum(0) / rounds
    queues = np.array([reception.state.server["scheduler/queue"] for reception in receptions])
    assert (spent <= budget + queues / rounds + 1e-18).all()
    assert 0.8 * budget < spent[-1].max() < 1.3 * budget


def test_an_endless_tradeoff_admits_everyone():
    link = cotaf({"name": "energy-queue", "tradeoff": 1e12})
    assert column(play(link, rows_of(6), 30), "chosen").all()


def test_a_round_with_nobody_has_no_error_and_costs_its_pilots():
    link = cotaf({"name": "energy-queue", "budget_joules": 1e-30, "tradeoff": 1e-9})
    reception = link.aggregate(rows_of(6))
    assert not reception.estimate.any() and not reception.per_client["chosen"].any()
    assert math.isnan(reception.mse) and reception.channel_uses == 0
    assert (reception.airtime_seconds, reception.energy) == pytest.approx((6 / HERTZ, 6 / HERTZ))


def test_the_error_is_against_the_mean_of_the_chosen():
    link, rows = make_link({"scheme": "ideal", "scheduling": "round-robin"}), rows_of(4)
    reception = link.aggregate(rows, round=1, count=2, clients=[30, 10, 40, 20])
    assert reception.mse == 0
    assert reception.per_client["chosen"].sum() == 2
    np.testing.assert_allclose(reception.estimate, rows[reception.per_client["chosen"]].mean(0))


def test_per_client_values_follow_the_rows_and_the_channel():
    link, ids = make_link({"scheme": "inversion", "threshold": 0.5, "snr_db": 7}), [5, 0, 3, 1]
    found = link.aggregate(rows_of(4), seed=2, clients=ids).per_client
    gain = link.channel.draw(Key(2), ids, link.grid(0, 6)).gains.abs().square().flatten().numpy()
    gain /= 4 / math.pi
    np.testing.assert_allclose(found["snr_db"], 7 + 10 * np.log10(gain))
    assert found["sent"].tolist() == (gain >= 0.5).tolist() and 0 < found["sent"].sum() < 4
    assert found["energy"][gain < 0.5] == pytest.approx(17 / HERTZ)


def test_captured_waveforms_follow_the_rows():
    link, rows = make_link(), rows_of(3)
    ordered = link.aggregate(rows, clients=[0, 1, 2], capture=True).signals
    turned = link.aggregate(rows[[2, 0, 1]], clients=[2, 0, 1], capture=True).signals
    np.testing.assert_allclose(turned.tx, ordered.tx[[2, 0, 1]])
    np.testing.assert_allclose(turned.gains, ordered.gains[[2, 0, 1]])


def test_a_scheme_is_told_the_ids_and_the_round():
    told = []

    class Listening(Scheme):
        def plan(self, csi):
            told.append((csi.ids.tolist(), csi.round))
            return Plan(1, 1)

    make_link(Listening()).aggregate(rows_of(2), clients=[7, 4], round=3)
    assert told == [([7, 4], 3)]


@pytest.mark.parametrize(
    ("choose", "problem"),
    [
        (lambda csi: csi.gain > 1, "put reads_channels = True"),
        (lambda csi: [0, 0], "must return distinct ids"),
        (lambda csi: [99], "must return distinct ids"),
        (lambda csi: csi.mean_power.topk(2), r"csi.ids, \[0, 1, 2, 3\]"),
        (lambda csi: None, "must return distinct ids"),
        (lambda csi: csi.ids, "4 clients.*round.count.* 2"),
    ],
)
def test_a_schedulers_slips_are_named(choose, problem):
    class Own(Scheduler):
        def candidates(self, round, csi, state):
            return choose(csi)

    with pytest.raises(InputError, match=rf"link\.scheduling: .*{problem}"):
        cotaf(Own()).aggregate(rows_of(4), count=2)


def test_a_scheduler_that_changes_its_state_in_place_can_still_be_replayed():
    class Counting(Scheduler):
        reads_channels: ClassVar[bool] = True

        def start(self, population):
            return {"rounds": torch.zeros(population)}

        def candidates(self, round, csi, state):
            return csi.gain > 1

        def update(self, round, spent, state):
            state["rounds"][list(round.clients)] += 1
            return state

    receptions = play(cotaf(Counting()), rows_of(5), 6)
    counts = [reception.state.server["scheduler/rounds"].tolist() for reception in receptions]
    assert counts == column(receptions, "chosen").cumsum(0).tolist()


@pytest.mark.parametrize("name", ["best-norm", "energy-queue"])
def test_privacy_refuses_a_scheduler_that_sees_the_uploads(name):
    with pytest.raises(InputError, match=r"link\.scheduling: .*privacy bound"):
        cotaf(name, privacy={})


def test_a_state_keeps_its_population():
    link = cotaf("energy-queue")
    state = link.aggregate(rows_of(4)).state
    assert link.aggregate(rows_of(2), round=1, state=state).state.population == 4
    for keys in ({"clients": [0, 5]}, {"population": 9}):
        with pytest.raises(InputError, match=r"population: .*state.* 4 clients"):
            link.aggregate(rows_of(2), round=1, state=state, **keys)


def test_energy_budgets_on_the_ideal_link_are_refused():
    with pytest.raises(InputError, match=r"link\.scheduling: .*energy"):
        make_link({"scheme": "ideal", "scheduling": "energy-queue"})
