"""Many rounds at once, against the same rounds one by one."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import otaflsim
from otaflsim import InputError, make_link
from otaflsim.channels.flat import Rayleigh
from otaflsim.core.keys import Key
from otaflsim.experiments.link_study import LinkStudy
from otaflsim.links import SCHEMES, Attack, Compressor, Plan, Scheme, link_keys, simulation
from otaflsim.links.radio import reflection
from otaflsim.links.reception import METRICS

pytestmark = pytest.mark.filterwarnings("ignore::otaflsim.SimulationWarning")
ECHOES = {"name": "multipath", "taps": 3}
PARTS = {
    "plain": {},
    "multipath": {"channel": ECHOES},
    "correlated": {"channel": {"name": "rician", "correlation": 0.9}},
    "held": {"channel": ECHOES | {"correlation": 0.5}},
    "power": {"power": {"tx_dbm": 0}},
    "symbols": {"fidelity": "symbol"},
    "pilots": {"pilots": {"uses": 2, "every": 1}},
    "offsets": {"impairments": {"timing": 0.7, "phase": 0.2, "interference": {}}},
    "samples": {"impairments": {"cfo": 0.01, "clip_db": 3, "csi_error": 0.1}},
    "front ends": {"transmitter": {"rapp": {}, "phase-noise": {}}, "receiver": {"adc": {}}},
    "real": {"packing": "real"},
    "interleave": {"interleave": True, "median_clip": 2.0},
    "scaling": {"scaling": 1.0},
    "first-round": {"scaling": "first-round"},
    "privacy": {"privacy": {}},
    "rand-k": {"compressor": {"name": "rand-k", "fraction": 0.5}},
    "projection": {"compressor": {"name": "projection", "iterations": 2}, "error_feedback": False},
    "top-k": {"compressor": "top-k", "error_feedback": False},
    "feedback": {"error_feedback": True},
    "attack": {"attack": {"name": "noise", "clients": 2}},
    "groups": {"groups": {"count": 2, "rule": "mean"}},
    "surface": {"ris": {"elements": 2, "gain_db": 0, "phases": "random"}},
    "neighbours": {"neighbours": {"cells": 2}, "cell": {}},
    "outage": {"rate": 5.0, "access": "fdma"},
    "coded": {"coding": "nr", "snr_db": 0},
}


@pytest.fixture(autouse=True)
def _fewer_draws(monkeypatch):
    monkeypatch.setattr(reflection, "_CLIENT_DRAWS", 256)


def small(scheme, *parts):
    """The link with those of the parts that it takes together."""
    cheap = {"antennas": 2, "iterations": 2, "waveform": {"block": 16}}
    table = {"scheme": scheme} | {k: v for k, v in cheap.items() if k in link_keys(scheme)}
    for part in parts:
        try:
            make_link(table | PARTS[part])
        except InputError:
            continue
        table |= PARTS[part]
    return make_link(table)


def one_by_one(link, rows, rounds, **keys):
    state, found = link.start(), []
    for round in range(rounds):
        reception = link.aggregate(rows, round=round, state=state, **keys)
        state, senders = reception.state, int(reception.per_client["chosen"].sum())
        metrics = {name: getattr(reception, name) for name in METRICS}
        found.append(metrics | {"chosen": senders} | reception.extras)
    return pd.DataFrame(found).rename_axis("round")


def assert_same(found, wanted):
    found = found.dropna(axis=1, how="all")
    pd.testing.assert_frame_equal(found, wanted, check_like=True, rtol=1e-7, atol=1e-20)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("scheme", ["inversion", "blind", "digital"])
def test_each_row_is_that_rounds_aggregate(scheme, part, updates):
    link, keys = small(scheme, part), {"seed": 3, "clients": [40, 1, 7, 0], "population": 50}
    assert_same(link.simulate(updates(), rounds=4, **keys), one_by_one(link, updates(), 4, **keys))


@settings(max_examples=40)
@given(
    scheme=st.sampled_from(list(SCHEMES.builtin)),
    parts=st.lists(st.sampled_from(list(PARTS)), max_size=3),
    d=st.integers(1, 70),
    values=st.sampled_from([1, 2**11, 2**13]),
    is_weighted=st.booleans(),
)
def test_the_batch_size_and_later_rounds_change_nothing(
    scheme, parts, d, values, is_weighted, updates
):
    link = small(scheme, *parts)
    keys = {"weights": [3, 0, 1, 2, 2]} if is_weighted and link.carries_weights else {}
    whole = link.simulate(updates(5, d), rounds=7, **keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation, "_BATCH_VALUES", values)
        assert_same(
            link.simulate(updates(5, d), rounds=5, **keys), whole[:5].dropna(axis=1, how="all")
        )


@pytest.mark.parametrize(
    "keys",
    [
        {"channel": {"name": "tdl", "speed_mps": 30}, "pilots": {}, "ris": {"elements": 2}},
        {"scheme": "digital", "ris": {"elements": 2}, "pilots": {}},
    ],
    ids=["doppler", "digital"],
)
@pytest.mark.usefixtures("rough")
def test_an_optimised_surface_is_set_for_each_round(keys, updates):
    link = make_link(keys)
    found, wanted = link.simulate(updates(), rounds=3), one_by_one(link, updates(), 3)
    pd.testing.assert_frame_equal(found, wanted, check_like=True, rtol=1e-3)


def test_a_scheduler_chooses_in_each_round(updates):
    link = make_link({"scheduling": {"name": "energy-queue", "budget_joules": 1e-7}})
    table = link.simulate(updates(), rounds=12, count=2)
    assert_same(table, one_by_one(link, updates(), 12, count=2))
    assert table["chosen"].nunique() > 1


def test_rounds_have_the_channels_own_draws_and_the_closed_forms_mean(updates, assert_mean):
    link, rows = make_link({"snr_db": 300}), updates(3, 8)
    gains = link.channel.draw(Key(5), range(3), link.grid(1234, 3)).gains.abs().flatten()
    table = link.simulate(rows, rounds=20_000, seed=5)
    assert table["mse"][1234] == pytest.approx(float(((gains - 1) @ rows / 3).square().mean()))
    assert_mean(table["mse"], link.predicted_mse(rows))


def test_state_dicts_are_sent_as_aggregate_sends_them():
    updates = [{"w": torch.full([3], n / 3).half(), "steps": torch.tensor(n)} for n in (1, 2)]
    link = make_link()
    assert_same(link.simulate(updates, rounds=3), one_by_one(link, updates, 3))


class OneRound(Scheme):
    def plan(self, csi):
        assert csi.response.shape == (4, 1, 1)
        precoder = csi.response[:, 0].sgn().conj()
        csi.response.zero_()  # its own copy
        return Plan(precoder, 1 / 4, {"odd": 1.0} if csi.round % 2 else {})

    def encode(self, upload, keys):
        assert upload.shape == (4, 75) and len(keys) == 4
        dither = np.stack([key.numpy().normal(size=75) for key in keys])
        return super().encode(upload + torch.from_numpy(dither), keys)

    def decode(self, symbols, levels, d):
        assert (symbols.shape, levels.shape) == ((38,), (4,))
        return super().decode(symbols, levels, d)


class ManyRounds(Scheme):
    takes_batches: ClassVar[bool] = True

    def plan(self, csi):
        rounds = torch.full([len(csi.response)], len(csi.response))
        return Plan(1 / csi.response[..., 0, :], 1 / csi.response.shape[-3], {"together": rounds})


def test_a_plug_in_sees_one_round_at_a_time_unless_it_takes_batches(updates):
    link = make_link(OneRound())
    table = link.simulate(updates(), rounds=5)
    assert_same(table, one_by_one(link, updates(), 5))
    assert table["odd"].isna().tolist() == [True, False, True, False, True]
    assert link.aggregate(updates()).per_client["snr_db"].isfinite().all()
    together = make_link(ManyRounds(snr_db=300)).simulate(updates(), rounds=5)
    assert together["together"].max() == 4 and together["nmse"].max() < 1e-20


class Ramp(Scheme):
    takes_batches: ClassVar[bool] = True

    def plan(self, csi):
        return Plan(torch.ones_like(csi.response[..., 0, :]) / (1 + csi.round), 1)


class Receding(Rayleigh):
    def draw(self, key, clients, grid):
        taps, fall = super().draw(key, clients, grid), 1 + grid.round
        return replace(taps, gains=taps.gains / fall, mean_power=taps.mean_power / fall**2)


class InPlace(Attack):
    def forge(self, upload, honest, round):
        return honest.mean.mul_(-3)


@pytest.mark.parametrize(
    "link",
    [Ramp(), {"scheme": "inversion", "channel": Receding()}, {"attack": InPlace()}],
    ids=["scheme", "channel", "attack"],
)
def test_the_rounds_of_a_plug_in_stay_apart(link, updates):
    link = make_link(link)
    assert_same(link.simulate(updates(), rounds=5), one_by_one(link, updates(), 5))


class Doubling(Scheme):
    """It doubles one of the tensors that it is given, in place or on a copy."""

    reads_levels: ClassVar[bool] = True
    target: str
    in_place: bool

    def doubled(self, name, values):
        return values if name != self.target else values.mul_(2) if self.in_place else 2 * values

    def plan(self, csi):
        names = "levels", "weights", "mean_power", "ids"
        return Plan(1, float(sum(self.doubled(n, getattr(csi, n)).sum() for n in names)))

    def encode(self, upload, keys):
        return super().encode(self.doubled("encode", upload), keys)

    def level(self, upload):
        return super().level(self.doubled("level", upload))


class DoublingCompressor(Compressor):
    in_place: bool

    def size(self, d):
        return d

    def compress(self, x, round):
        return x.mul_(2) if self.in_place else 2 * x

    def recover(self, y, round, noise):
        return y / 2


@pytest.mark.parametrize(
    "target", ["levels", "weights", "mean_power", "ids", "encode", "level", "compress"]
)
def test_a_plug_in_that_works_in_place_equals_one_that_copies(target, updates):
    def link(in_place):
        if target == "compress":
            return make_link({"compressor": DoublingCompressor(in_place=in_place)})
        return make_link(Doubling(target=target, in_place=in_place))

    rows, wanted = updates(), one_by_one(link(False), updates(), 4)
    assert_same(link(True).simulate(rows, rounds=4), wanted)
    assert_same(one_by_one(link(True), rows, 4), wanted)
    assert torch.equal(rows, updates())


class Dithered(ManyRounds):
    takes_batches: ClassVar[bool] = True

    def encode(self, upload, keys):
        return super().encode(upload + keys[0].numpy().normal(), keys)


class Growing(Rayleigh):
    def sample(self, rng, count, grid):
        return np.ones((count, 1, 1 + grid.round))


class Clashing(Scheme):
    def plan(self, csi):
        return Plan(1, 1, {"energy": 1.0})


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (Dithered(), "remove takes_batches"),
        ({"channel": Growing()}, "number of taps"),
        (Clashing(), "'energy' .*link's own"),
    ],
)
def test_a_plug_in_that_would_spoil_the_table_is_refused(link, message, updates):
    with pytest.raises(InputError, match=message):
        make_link(link).simulate(updates(), rounds=4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(({"rounds": bad}, "rounds: .*whole number") for bad in (0, 2.5, True, 10**9, "3")),
        ({"count": 9}, "count: .*4 rows"),
        ({"weights": [1]}, "weights: .* 4"),
        ({"updates": [[math.nan]]}, r"updates\[0\]\[0\]: holds NaN"),
    ],
)
def test_bad_arguments_are_refused(keys, message, updates):
    with pytest.raises(InputError, match=message):
        make_link().simulate(**{"updates": updates(), "rounds": 3} | keys)


def test_a_link_only_sweep_is_the_mean_of_the_rows_with_any_workers(tmp_path):
    config = {"rounds": 300, "updates": {"clients": 4, "size": 20}}
    config["sweep"] = {"link.scheme": ["inversion", "digital"]}
    one, two = (otaflsim.sweep(config, tmp_path / str(n), workers=n) for n in (1, 2))
    pd.testing.assert_series_equal(two["mse"], one["mse"])
    values = LinkStudy.parse({"updates": config["updates"]}).updates.values(Key(0).child("updates"))
    rows = make_link("digital").simulate(values.astype("float32"), rounds=300)
    assert one["mse"].iloc[1] == pytest.approx(rows["mse"].mean())
    assert one["mse_sem"].iloc[1] == pytest.approx(rows["mse"].sem())
