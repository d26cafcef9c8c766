"""Schemes that remember, or that plan from the clients' levels."""

import pickle
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch

import otaflsim
from otaflsim import InputError, make_link
from otaflsim.core.keys import Key
from otaflsim.links import Plan, Scheduler, Scheme
from otaflsim.links.schemes.cotaf import Cotaf


@pytest.fixture(scope="module")
def example(root):
    return f"{root}/learning/adaptive_threshold.py:AdaptiveThreshold"


def rounds_of(link, rows, count, **keys):
    receptions = [link.aggregate(rows, **keys)]
    for round in range(1, count):
        state = pickle.loads(pickle.dumps(receptions[-1].state))
        receptions.append(link.aggregate(rows, round=round, state=state, **keys))
    return receptions


def test_the_example_learns_each_clients_load_and_gains_by_it(example, root, updates):
    rows = updates(8, 64) * torch.tensor([4.0] + [1] * 7)[:, None]
    link, power = make_link({"scheme": example, "snr_db": 30}), rows.square().mean(1)
    load = power / power.max()
    learnt = rounds_of(link, rows, 5)[-1].state.server["scheme/load"]
    torch.testing.assert_close(learnt, load + (1 - load) * 0.8**5)

    fixed = make_link({"scheme": "cotaf", "threshold": 0.5, "snr_db": 30})
    ours, theirs = (each.simulate(rows, rounds=200)[30:] for each in (link, fixed))
    gain = theirs["mse"] - ours["mse"]
    assert gain.mean() > 4 * gain.sem()
    assert len((root / "learning/adaptive_threshold.py").read_text().splitlines()) < 30


def test_the_example_keeps_to_a_power_class_while_the_levels_change(example, updates):
    link, state = make_link({"scheme": example, "power": {}, "waveform": {"block": 32}}), None
    for round, sizes in enumerate(torch.tensor([[1.0] + [0.1] * 7] * 12 + [[1.0] * 8] * 4)):
        reception = link.aggregate(updates(8, 64) * sizes[:, None], round=round, state=state)
        state, payload = reception.state, reception.per_client["energy"] * 15.36e6 / 10**-0.7
        assert payload.max() <= 32 + 16 + 1 + 1e-6


class Counting(Scheme):
    """It counts each client's plans, in place or by `Plan.state`."""

    in_place: bool = False

    def start(self, population):
        return {"plans": torch.zeros(population)}

    def plan(self, csi):
        plans = csi.state["plans"] if self.in_place else csi.state["plans"].clone()
        plans[csi.ids] += 1
        return Plan(1, 1, state=None if self.in_place else {"plans": plans})


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("keys", "each_round"),
    [
        ({}, 1),
        ({"groups": {"count": 2}}, 1),
        ({"cell": {}, "neighbours": {"cells": 2}}, 1),
        ({"pilots": {"every": 1}, "waveform": {"block": 16}}, 3),
    ],
    ids=str,
)
def test_every_plan_of_our_cell_is_remembered(in_place, keys, each_round, updates):
    link, place = Counting.parse({"in_place": in_place} | keys), {"clients": [5, 0, 2, 3]}
    first, _, last = rounds_of(link, updates(), 3, **place)
    assert last.state.server["scheme/plans"].tolist() == [
        3 * each_round * n for n in (1, 0, 1, 1, 0, 1)
    ]
    link.aggregate(updates(), round=1, state=first.state, **place)
    assert first.state.server["scheme/plans"].max() == each_round


def test_each_stream_has_a_state_of_its_own():
    current = make_link(Counting()).open_round(Key(0), 0, 1, 1, 4, make_link().start())
    for stream in ("update", "further"):
        current.add([0], torch.ones(1, 4), stream)
    current.close()
    assert [float(plans) for plans in current.state.server.values()] == [1, 1]


SEEN = []


class Listening(Cotaf):
    reads_levels: ClassVar[bool] = True
    defers_silent_bins: ClassVar[bool] = True

    def plan(self, csi):
        SEEN.append((csi.levels, csi.weights))
        return super().plan(csi)


def test_levels_are_those_of_the_weighted_uploads_in_any_chunks(updates):
    rows, weights = updates(), torch.tensor([1.0, 2, 3, 4]).double()
    uplink = make_link(Listening()).open(
        Key(0), range(4), 75, round=0, population=4, weights=weights
    )
    for chunk in ([3, 1], [0], [2]):
        uplink.add(chunk, rows[chunk])
    estimate = uplink.close().estimate
    levels, shares = SEEN.pop()
    torch.testing.assert_close(shares, weights / 10)
    torch.testing.assert_close(levels, rows.square().mean(1).sqrt() * weights / 2.5)
    torch.testing.assert_close(
        estimate, make_link(Cotaf()).aggregate(rows, weights=weights).estimate
    )


@pytest.mark.parametrize("stages", [{}, {"compressor": "rand-k", "groups": {"count": 2}}])
def test_feedback_remembers_the_silent_bins_of_a_plan_made_last(stages, updates):
    keys = {"error_feedback": True, "threshold": 1, "channel": {"name": "multipath", "taps": 3}}
    late, early = (rounds_of(k.parse(keys | stages), updates(), 3)[-1] for k in (Listening, Cotaf))
    torch.testing.assert_close(late.estimate, early.estimate)
    torch.testing.assert_close(
        late.state.clients.load(range(4)), early.state.clients.load(range(4))
    )


def test_levels_are_charged_once_whatever_the_scale(updates):
    def extra(keys):
        listening, deaf = (k.parse(keys).aggregate(updates()) for k in (Listening, Cotaf))
        return listening.channel_uses - deaf.channel_uses

    assert (extra({}), extra({"scaling": 5.0})) == (0, 4 * 32 / 2)


class Filling(Scheme):
    """Every client sends at ``share`` of its own budget."""

    reads_levels: ClassVar[bool] = True
    share: float = 1.0

    def plan(self, csi):
        return Plan((self.share**0.5 * csi.levels.max() / csi.levels)[:, None], 1)


def test_a_quiet_client_may_fill_its_power_class_and_no_more(updates):
    keys = {"power": {}, "waveform": {"block": 32}}
    energy = Filling.parse(keys).aggregate(updates(4, 64)).per_client["energy"]
    np.testing.assert_allclose(energy, 10**-0.7 * (32 + 16 + 1) / 15.36e6)
    with pytest.raises(InputError, match=r"3 dB above link\.power\.tx_dbm"):
        Filling.parse(keys | {"share": 2}).aggregate(updates())


class Smoothing(Scheme):
    """It aligns to a mean of its past channels, which are complex doubles."""

    def start(self, population):
        return {"h": torch.zeros(population, dtype=torch.complex128)}

    def plan(self, csi):
        csi.state["h"][csi.ids] = 0.3 * csi.state["h"][csi.ids] + csi.response[:, 0, 0]
        return Plan(csi.state["h"][csi.ids, None].sgn().conj(), 1 / len(csi.ids))


@pytest.mark.parametrize("is_complex", [False, True])
def test_a_run_resumes_with_its_schemes_state(is_complex, example, tmp_path):
    config = {"model": "mlp", "data": {"clients": 6}, "clients_per_round": 3, "eval_every": 2}
    config |= {"link": Smoothing() if is_complex else {"scheme": example}, "threads": 1}
    whole = otaflsim.run(config | {"rounds": 6})
    otaflsim.run(config | {"rounds": 2}, out=tmp_path)
    resumed = otaflsim.run(config | {"rounds": 6}, out=tmp_path)
    pd.testing.assert_frame_equal(
        *(each.metrics.drop(columns="train_seconds") for each in (resumed, whole)), check_exact=True
    )
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


class Recording(Scheduler):
    reads_reports: ClassVar[bool] = True

    def candidates(self, round, csi, state):
        return csi.ids[1:]

    def select(self, round, csi, reports, state):
        return csi.ids[:1]

    def update(self, round, spent, state):
        return {"norm": round.reports["norm"]}


def test_a_scheduler_gets_every_candidates_report_by_id(updates):
    state = make_link({"scheduling": Recording()}).aggregate(updates(), clients=[4, 0, 2, 1]).state
    a, _, c, d = updates().norm(dim=1).tolist()
    np.testing.assert_allclose(state.server["scheduler/norm"], [np.nan, d, c, np.nan, a])


def test_a_scheduler_gets_reports_in_a_round_that_everyone_must_join(updates):
    link = make_link({"scheduling": Recording()})
    current = link.open_round(Key(0), 0, 4, None, 75, link.start())
    assert current.needs_reports
    current.report(current.candidates, updates().norm(dim=1))
    current.add(current.senders, updates())
    current.close()
    torch.testing.assert_close(current.state.server["scheduler/norm"], updates().norm(dim=1))


class Unannounced(Scheme):
    fault: str

    def plan(self, csi):
        if self.fault == "writes":
            csi.state["x"] = torch.ones(1)
        state = {"x": torch.ones(1)} if self.fault == "returns" else None
        return Plan(csi.levels[:, None] if self.fault == "reads" else 1, 1, state=state)


class Untidy(Counting):
    def plan(self, csi):
        return Plan(1, 1, state={"plans": 3})


@pytest.mark.parametrize(
    ("scheme", "keys", "message"),
    [
        (Unannounced(fault="writes"), {}, "link.scheme: .*define start"),
        (Unannounced(fault="returns"), {}, "link.scheme: .*define start"),
        (Unannounced(fault="reads"), {}, "put reads_levels = True"),
        (Untidy(), {}, r"link\.scheme: .*state.*tensors"),
        (Counting(), {"clients": [0, 1, 2, 2**40]}, "number the clients from 0"),
        (Counting(), {"round": 1}, "state: .*earlier rounds"),
        (Listening(privacy={}), {}, r"link\.privacy: .*exact rms"),
    ],
)
def test_refusals(scheme, keys, message, updates):
    with pytest.raises(InputError, match=message):
        make_link(scheme).aggregate(updates(), **keys)
