"""The quantisers' common contract, and each one against its known error."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard
from scipy.stats import norm

import otaflsim
from otaflsim.catalogue import catalogue
from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.experiments.store.migrate.keys import spelt_out
from otaflsim.links import Quantiser, make_link
from otaflsim.links.quantisers import QUANTISERS, eden
from otaflsim.links.quantisers.uniform import Uniform
from otaflsim.theory.digital import lloyd_max

CLEAR = {"scheme": "digital", "channel": "constant", "rate": 1}


class Dithered(Quantiser):
    """A plug-in that works in place, and whose message has no scale."""

    is_biased = False

    def message_bits(self, size, bits):
        return size * bits

    def quantise(self, values, bits, draws):
        dither = draws.uniform(values.shape[-1], values) - 0.5
        return values.add_(dither).round_().sub_(dither)


class Shrinking(Uniform):
    def quantise(self, values, bits, draws):
        return 0.7 * super().quantise(values, bits, draws)


class Boastful(Shrinking):
    is_biased = False


class Flat(Dithered):
    def quantise(self, values, bits, draws):
        return values.flatten()


BUILT_IN = list(QUANTISERS.builtin)
EVERY = [*BUILT_IN, f"{__name__}:Dithered"]


def gaussian(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def coarse(name, **keys):
    bits = QUANTISERS.resolve(name).widths[0]
    return make_link(CLEAR | {"quantiser": name, "bits": bits} | keys)


def decoded(quantiser, bits, rows):
    draws = Draws(Key(0), range(1), range(len(rows)))
    return QUANTISERS.build(quantiser).quantise(rows[None].clone(), bits, draws)[0]


def vnmse(quantiser, bits, rows):
    return (decoded(quantiser, bits, rows) - rows).square().sum(1) / rows.square().sum(1)


@pytest.mark.parametrize("name", EVERY)
def test_results_depend_on_neither_batch_nor_chunk_nor_order(name):
    link, rows = coarse(name, error_feedback=False), gaussian(5, 37)
    each = [link.aggregate(rows, seed=3, round=round) for round in range(4)]
    table = link.simulate(rows, rounds=4, seed=3)
    np.testing.assert_allclose(table["mse"], [reception.mse for reception in each], rtol=1e-12)
    uplink = link.open(Key(3), range(5), 37, round=2, population=5)
    for ids in ([4, 1], [0], [3, 2]):
        uplink.add(ids, rows[ids])
    torch.testing.assert_close(uplink.close().estimate, each[2].estimate)
    assert torch.equal(rows, gaussian(5, 37))


@pytest.mark.parametrize("name", [name for name in EVERY if name != "sign"])
def test_an_unbiased_error_averages_out_over_the_clients(name):
    rows = gaussian(1, 64).expand(2000, -1)
    errors = decoded(name, 2, rows) - rows
    assert (errors.mean(0).abs() <= 4.5 * errors.std(0) / math.sqrt(2000) + 1e-12).all()
    assert not coarse(name).has_state


@settings(max_examples=60)
@given(st.sampled_from(BUILT_IN), st.integers(1, 70), st.integers(-25, 25), st.data())
def test_any_length_and_scale_is_quantised_alike_and_zeros_stay(name, d, power, data):
    bits = data.draw(st.sampled_from(QUANTISERS.resolve(name).widths))
    rows = gaussian(3, d).float() * torch.tensor([[1], [1], [0]])
    plain, scale = decoded(name, bits, rows), 8.0**power
    assert plain.dtype == rows.dtype
    assert not plain[2].any()
    torch.testing.assert_close(decoded(name, bits, rows * scale) / scale, plain)


@pytest.mark.parametrize("name", EVERY)
def test_feedback_delivers_the_sum_and_stays_bounded_however_coarse(name):
    link, state, total = coarse(name, error_feedback=True), None, 0
    rows = gaussian(2, 64) ** 3
    for round in range(60):
        kept = state.clients.load([0, 1]) if state else [{"error": 0 * row} for row in rows]
        wanted = rows + torch.stack([own["error"] for own in kept])
        reception = link.aggregate(rows, round=round, state=state)
        state, total = reception.state, total + reception.estimate
        errors = torch.stack([own["error"] for own in state.clients.load([0, 1])])
        assert (errors.norm(dim=1) < wanted.norm(dim=1)).all()
    torch.testing.assert_close(total + errors.mean(0), 60 * rows.mean(0))
    assert errors.mean(0).norm() < 0.3 * total.norm()


@pytest.mark.parametrize(
    ("keys", "bits"),
    [
        ({"bits": 5}, 5 * 1100 + 64),
        ({"quantiser": "qsgd", "bits": 5}, 5 * 1100 + 3 * 32),
        ({"quantiser": {"name": "qsgd", "bucket": False}, "bits": 5}, 5 * 1100 + 32),
        ({"quantiser": "eden", "bits": 2}, 2 * 2048 + 32),
        ({"quantiser": "sign"}, 1100 + 32),
        ({"quantiser": Dithered(), "bits": 3}, 3 * 1100),
        ({"quantiser": Dithered(), "bits": 3, "error_feedback": True}, 3 * 1100 + 32),
    ],
)
def test_a_message_pays_for_its_scales_and_padding(keys, bits):
    assert make_link(CLEAR | keys).aggregate(gaussian(2, 1100)).channel_uses == 2 * bits


@pytest.mark.parametrize(
    ("quantiser", "bits", "known"),
    [
        ("uniform", 5, 0.0073),
        ("qsgd", 5, 0.0078),
        ({"name": "qsgd", "bucket": False, "norm": "l2"}, 5, 0.7533),
        ("eden", 1, math.pi / 2 - 1),
        ("eden", 2, 0.1331),
        ("eden", 3, 0.0358),
        ("eden", 4, 0.0096),
        ("sign", 1, 1 - 2 / math.pi),
    ],
)
def test_the_error_on_gaussian_values_is_the_known_one(quantiser, bits, known):
    errors = vnmse(quantiser, bits, gaussian(1000, 1024))
    # The limits hold as d grows, and the figures are rounded to four places.
    slack = 4 * float(errors.std()) / math.sqrt(1000) + 2 * known / 1024 + 5e-5
    assert float(errors.mean()) == pytest.approx(known, abs=slack)


def test_qsgd_keeps_its_bound_and_its_levels():
    paper, rows = {"name": "qsgd", "bucket": False, "norm": "l2"}, gaussian(50, 1024) ** 3
    assert vnmse(paper, 5, rows).mean() < min(1024 / 15**2, math.sqrt(1024) / 15)
    steps = rows.unflatten(1, (2, 512)).abs().amax(2).repeat_interleave(512, 1) / 3
    levels = (decoded("qsgd", 3, rows) / steps).round(decimals=9)
    assert levels.unique().tolist() == list(range(-3, 4))


@pytest.mark.parametrize("bits", range(1, 9))
def test_each_lloyd_max_level_is_the_mean_of_its_cell(bits):
    levels = lloyd_max(bits)
    edges = np.concatenate([[-np.inf], (levels[1:] + levels[:-1]) / 2, [np.inf]])
    assert len(levels) == 2**bits
    assert (np.diff(levels) > 0).all()
    means = -np.diff(norm.pdf(edges)) / np.diff(norm.cdf(edges))
    np.testing.assert_allclose(levels, means, atol=1e-7)


@pytest.mark.parametrize("n", [1, 2, 32, 64, 2048])
def test_the_rotation_is_hadamards(n):
    rows = gaussian(2, n)
    np.testing.assert_allclose(
        eden._hadamard(rows), rows.numpy() @ hadamard(n) / n**0.5, atol=1e-12
    )


def test_one_pass_is_biased_on_sparse_values_and_two_are_not():
    rows = torch.zeros(1000, 1024, dtype=torch.float64)
    rows[:, :2] = torch.tensor([2.0, 1.0])
    once = decoded({"name": "eden", "passes": 1}, 1, rows)[:, :2]
    assert once.mean(0).tolist() == pytest.approx([2.5, 0])
    twice = decoded("eden", 1, rows)[:, :2]
    assert twice.mean(0).tolist() == pytest.approx(
        [2, 1], abs=4 * float(twice.std(0).max()) / 1000**0.5
    )


@pytest.mark.parametrize("name", ["qsgd", "sign"])
def test_the_predicted_mse_is_met_under_outage(name, updates, assert_mean):
    link = coarse(name, channel="rayleigh", snr_db=1, error_feedback=False)
    assert_mean(link.simulate(updates(2), rounds=20_000)["mse"], link.predicted_mse(updates(2)))


def test_sign_has_feedback_and_one_bit_without_being_told():
    link = make_link(CLEAR | {"quantiser": "sign"})
    assert (link.has_state, link.bits) == (True, 1)
    assert make_link(link.to_table() | {"quantiser": "qsgd"}).bits == 8


def test_an_error_that_is_not_remembered_is_left_as_it_is():
    link, rows = coarse("qsgd"), gaussian(3, 40)
    keys = {"quantiser": {"name": "qsgd", "remembered": False}, "bits": 2, "error_feedback": True}
    reception = make_link(CLEAR | keys).aggregate(rows)
    assert torch.equal(reception.estimate, link.aggregate(rows).estimate)
    assert not reception.state.clients.load([0])[0]["error"].any()


@pytest.mark.parametrize("feedback", [True, False])
def test_an_old_run_keeps_a_feedback_that_left_the_quantiser_out(feedback):
    old = spelt_out({"link.scheme": "digital", "link.error_feedback": feedback}, 2)
    assert old["link.quantiser.remembered"] is not feedback


def test_a_subclass_that_quantises_otherwise_inherits_no_claims():
    link = make_link(CLEAR | {"quantiser": Shrinking()})
    assert link.has_state
    assert link.expected_mse(np.ones((2, 3))) is None


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_is_listed_and_passes_validate(name):
    assert name in catalogue()["link.quantiser.name"]
    bits = {} if name == "sign" else {"bits": 2}
    table = {"scheme": "digital", "quantiser": name, **bits}
    report = otaflsim.validate(table, updates=gaussian(8, 32))
    assert report.passed, report


def test_validate_finds_a_bias_that_is_denied():
    report = otaflsim.validate(CLEAR | {"quantiser": Boastful()}, updates=gaussian(8, 32))
    assert report.table.query("result == 'FAIL'")["check"].tolist() == ["Quantiser's bias"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"scheme": "analog", "quantiser": "eden"}, "quantiser: .*no packets of bits"),
        ({"scheme": "ideal", "quantiser": "eden"}, "quantiser: .*no packets of bits"),
        (CLEAR | {"quantiser": "edn"}, "quantiser.*did you mean 'eden'"),
        (CLEAR | {"quantiser": "sign", "bits": 8}, "bits: sign takes only 1"),
        (CLEAR | {"quantiser": "qsgd", "bits": 1}, "bits: qsgd takes from 2"),
        (CLEAR | {"quantiser": "eden", "bits": 9}, "bits: eden .*1 to 8"),
        (CLEAR | {"quantiser": Flat()}, "quantiser: quantise gave"),
    ],
)
def test_refusals(table, cause):
    with pytest.raises(InputError, match=rf"link\.{cause}"):
        make_link(table).aggregate(gaussian(2, 8))
