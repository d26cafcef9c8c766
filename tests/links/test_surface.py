"""A reconfigurable surface, against closed forms for one client and scipy for several."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize

from otaflsim.channels.cell import Cell
from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.core.keys import Key
from otaflsim.links import Cascade, Csi, make_link
from otaflsim.links.radio import reflection
from otaflsim.links.radio.phase_search import max_min_phases
from otaflsim.links.schemes.cotaf import Cotaf

QUIET = {"fidelity": "symbol", "waveform": {"block": 4}}
ONE = torch.ones(1, 2, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _fewer_draws(monkeypatch):
    monkeypatch.setattr(reflection, "_CLIENT_DRAWS", 2**12)
    monkeypatch.setattr(reflection, "_MOST_ROUNDS", 512)


def cascade(clients, antennas, elements, gain=1.0, rounds=(), seed=0):
    rng = np.random.default_rng(seed)
    shapes = (clients, antennas), (clients, elements), (antennas, elements)
    direct, first, second = (
        torch.from_numpy(rng.normal(size=(*rounds, *shape, 2)).view(complex)[..., 0] / 2**0.5)
        for shape in shapes
    )
    return Cascade(direct, first * gain, second, 0.0)


def gains(ris, rounds, rows=ONE, **keys):
    """Each client's |H|² over the direct path's mean, [rounds, N], from the SNRs reported."""
    link = make_link(QUIET | {"scheme": "cotaf", "snr_db": 0, "ris": ris} | keys)
    heard = [link.aggregate(rows, round=round) for round in range(rounds)]
    return np.array([10 ** (each.per_client["snr_db"].numpy() / 10) for each in heard])


def mean_gain_db(ris):
    return make_link({"snr_db": 0, "ris": ris}).aggregate(ONE).snr_db


def test_aligned_and_random_phases_have_their_closed_forms(assert_mean):
    ris = {"elements": 40, "gain_db": 80}  # which leaves no direct path to speak of
    assert_mean(gains(ris, 30) / 1e8, 1002.3)
    assert_mean(gains(ris | {"phases": "random"}, 400) / 1e8, 40)
    assert mean_gain_db(ris) == pytest.approx(80 + 10 * math.log10(1002.3), abs=0.15)


def test_few_bits_lose_what_they_should():
    ris = {"elements": 40, "gain_db": 80}
    for bits, loss_db in [(1, 3.92), (2, 0.91), (3, 0.22)]:
        # Only the L(L − 1) cross terms lose it.
        wanted = 40 + (1002.3 - 40) * 10 ** (-loss_db / 10)
        found = mean_gain_db(ris | {"phase_bits": bits}) - mean_gain_db(ris)
        assert found == pytest.approx(10 * math.log10(wanted / 1002.3), abs=0.06)


def test_one_clients_paths_all_line_up():
    paths = cascade(1, 1, 12, 0.2)
    best = paths.direct.abs() + (paths.to_surface * paths.to_server).abs().sum()
    assert float(paths.response(max_min_phases(paths)).abs()) == pytest.approx(float(best))


@pytest.mark.parametrize("antennas", [1, 3])
def test_the_search_is_as_good_as_scipys(antennas):
    """Both find local optima, so only their means over problems can be compared."""
    gaps, scheme = [], make_link({"scheme": "beamforming", "antennas": antennas})
    for seed in range(6):
        paths = cascade(5, antennas, 12, 0.3, seed=seed)
        response = paths.response(max_min_phases(paths))
        plan = scheme.transceiver.plan(Csi(response[..., None], torch.ones(5), 0.0, 1, 1.0))
        ours = 1 / float(5 * plan.combiner.norm()) ** 2
        direct, first, second = (
            p.numpy() for p in (paths.direct, paths.to_surface, paths.to_server)
        )

        def powers(v, direct=direct, first=first, second=second):
            beam = v[12:-1].view(complex) / np.linalg.norm(v[12:-1])
            return abs((direct + (first * np.exp(1j * v[:12])) @ second.T) @ beam) ** 2

        start = np.append(np.random.default_rng(seed).normal(size=12 + 2 * antennas), 0)
        above = {"type": "ineq", "fun": lambda v: powers(v) - v[-1]}
        found = optimize.minimize(lambda v: -v[-1], start, constraints=above, method="SLSQP")
        gaps.append(10 * math.log10(ours / powers(found.x).min()))
    assert np.mean(gaps) > -0.5


def test_many_rounds_at_once_are_each_solved_alone():
    paths = cascade(3, 2, 6, rounds=[4])
    alone = Cascade(paths.direct[2], paths.to_surface[2], paths.to_server[2], 0.0)
    torch.testing.assert_close(max_min_phases(paths)[2], max_min_phases(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheme", ["analog", "inversion"])
def test_a_gain_lowers_the_noise_and_leaves_the_step(scheme):
    keys = QUIET | {"scheme": scheme, "snr_db": 300, "ris": {"elements": 8, "gain_db": -5}}
    link, rows = (
        make_link(keys | ({"threshold": 0.5} if scheme == "inversion" else {})),
        ONE.expand(6, 2),
    )
    steps = [float(link.aggregate(rows, round=round).estimate[0]) for round in range(100)]
    # The mean gain was itself measured, on 512 rounds.
    assert np.mean(steps) == pytest.approx(1, abs=4 * np.std(steps) * math.sqrt(1 / 100 + 1 / 512))


@pytest.mark.parametrize("noise", [{"snr_db": 0}, {"sigma_g": 0.1}, {"power": {"tx_dbm": -100}}])
def test_the_noise_falls_by_the_mean_gain_under_any_key(noise):
    """One client's E|H| is that of its direct path, plus π/4 for each element."""
    rows, ris = torch.ones(1, 20_000, dtype=torch.float64), {"elements": 16, "gain_db": 0}
    without, beside = (
        make_link({"fidelity": "symbol"} | noise | k).aggregate(rows).estimate.std()
        for k in ({}, {"ris": ris})
    )
    assert float(without / beside) == pytest.approx(1 + 16 * math.sqrt(math.pi) / 2, rel=0.04)


def test_a_placed_surface_follows_the_product_of_its_distances():
    cell, place = {"distances_m": [30, 80], "exponent": 2}, [0, 20]
    ris = {"elements": 4, "gain_db": -3, "phases": "random", "position_m": place}
    found = gains(ris, 700, ONE.expand(2, 2), cell=cell)
    clients = Cell(**cell).places(Key(0).child("geometry"), 2)
    assert abs(clients).tolist() == pytest.approx([30, 80])
    wanted = (80 / abs(clients)) ** 2 + 4 * 10**-0.3 * (40 * 40 / (20 * abs(clients - 20j))) ** 2
    assert (abs(found.mean(0) - wanted) < 4 * found.std(0) / math.sqrt(700)).all()


def test_a_frozen_channel_freezes_the_surface():
    found = gains({"elements": 4}, 3, channel={"correlation": 1})
    assert np.ptp(found) == 0 < np.ptp(gains({"elements": 4}, 3))


def test_optimising_costs_a_pilot_for_each_element(updates):
    plain, random, tuned = (
        make_link(QUIET | {"ris": ris}).aggregate(updates(3)).airtime_seconds * 15.36e6
        for ris in (False, {"elements": 5, "phases": "random"}, {"elements": 5})
    )
    assert (random - plain, tuned - plain) == pytest.approx((0, 3 * 5))


class Cancelling(Cotaf):
    """Turns every element against the first client's direct path."""

    def surface_phases(self, paths):
        return (-paths.direct[0, 0] / (paths.to_surface[0] * paths.to_server[0])).angle()


def test_a_scheme_sets_the_phases(assert_mean):
    keys = QUIET | {"snr_db": 0, "ris": {"elements": 2, "gain_db": -10}}
    link = Cancelling.parse(keys)
    found = [link.aggregate(ONE, round=t).per_client["snr_db"].item() for t in range(400)]
    mean, power = 2 * math.sqrt(0.1) * math.pi / 4, 0.1 * (2 + 2 * math.pi**2 / 16)
    assert_mean(10 ** (np.array(found) / 10), 1 - math.sqrt(math.pi) * mean + power)


class Complex(Cotaf):
    def surface_phases(self, paths):
        return paths.to_surface[0].sgn()


def test_a_hook_that_gives_no_angles_is_named():
    with pytest.raises(InputError, match=r"surface_phases .*64 .*angles"):
        Complex.parse({"ris": {}}).aggregate(ONE)


def test_a_scheduler_is_told_to_see_the_direct_paths_only():
    with pytest.warns(SimulationWarning, match="direct paths"):
        make_link({"scheme": "cotaf", "ris": {}, "scheduling": "best-channel"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ris": {"position_m": [1, 2]}}, r"link\.ris\.position_m: .*add link\.cell"),
        ({"channel": "umi"}, r"link\.ris: umi .*geometry"),
        ({"channel": {"mu_h": 2}}, r"link\.channel\.mu_h: .*surface"),
        ({"scheme": "blind"}, r"link\.ris\.phases: .*client's channel"),
        ({"scheme": "inversion", "cell": {}}, r"link\.ris: .*bias.*cotaf"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        make_link({"ris": {}} | keys)
