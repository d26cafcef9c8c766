"""Neighbouring cells, against the interference that their geometry and power control imply."""

import numpy as np
import pytest
import torch
from scipy import integrate, special

from otaflsim.core.errors import InputError
from otaflsim.links import make_link

RING = {"radius_m": 100, "min_distance_m": 100}
BASE = {"cell": RING, "snr_db": 300, "fidelity": "symbol", "waveform": {"block": 64}}


def cross_over_own(distance):
    """The mean over angles, for a client 100 m from its server and an exponent of 3."""
    total, _ = integrate.quad(lambda a: abs(distance / 100 + np.exp(1j * a)) ** -3, 0, 2 * np.pi)
    return total / (2 * np.pi)


def independent(clients, d):
    return torch.from_numpy(np.random.default_rng(1).choice([-1.0, 1.0], (clients, d)))


def interference(keys, rows, seeds):
    link = make_link(BASE | keys)
    return [link.aggregate(rows, seed=seed).extras["interference"] for seed in range(seeds)]


@pytest.mark.parametrize("channel", ["rayleigh", {"name": "multipath", "taps": 3}])
def test_full_power_interferes_by_its_cross_gain(channel, assert_mean):
    keys = {"scheme": "analog", "channel": channel, "neighbours": {"cells": 2, "distance_m": 300}}
    assert_mean(interference(keys, independent(20, 128), 60), 2 * 20 * cross_over_own(300))


def test_a_truncated_inverter_interferes_by_rho_e1(assert_mean):
    keys = {"scheme": "cotaf", "threshold": 0.3, "neighbours": {"cells": 3, "distance_m": 400}}
    wanted = 3 * 20 * 0.3 * special.exp1(0.3) * cross_over_own(400)
    assert_mean(interference(keys, independent(20, 128), 80), wanted)


def test_far_cells_add_up_to_a_poisson_field(assert_mean):
    """A field of density λ beyond R gives 2πλP·R^(2−α)/(α − 2). Rings of cells stand for it."""
    density, nearest, rows = 1e-4, 2000, independent(20, 128)
    # With r = R/u, the integral over the plane is Gauss's rule on u in (0, 1).
    nodes, weights = np.polynomial.legendre.leggauss(2)
    cell = {"radius_m": 10, "min_distance_m": 10}
    total = 0
    for u, weight in zip((nodes + 1) / 2, weights / 2, strict=True):
        keys = {"scheme": "analog", "cell": cell}
        keys |= {"neighbours": {"cells": 1, "distance_m": nearest / u}}
        each = np.array(interference(keys, rows, 40)) / 20 * 10.0**-3
        total += each * 2 * np.pi * density * nearest**2 / u**3 * weight
    assert_mean(total, 2 * np.pi * density / nearest)


def test_the_interference_takes_the_place_of_noise_in_the_error():
    rows = independent(10, 2**15)
    keys = BASE | {"scheme": "cotaf", "channel": "constant", "threshold": 1, "snr_db": 3}
    alone, beside = (make_link(keys | k).aggregate(rows) for k in ({}, {"neighbours": {}}))
    wanted = alone.mse * (1 + beside.extras["interference"] / 10**-0.3)
    assert beside.mse == pytest.approx(wanted, rel=4 * np.sqrt(2 / 2**15))
    assert beside.mse > 3 * alone.mse
    assert (beside.energy, beside.airtime_seconds) == (alone.energy, alone.airtime_seconds)


def test_what_the_neighbours_send_is_not_correlated_with_our_mean():
    rows = independent(1, 2**14).expand(6, -1)
    keys = BASE | {"scheme": "cotaf", "channel": "constant", "threshold": 1, "neighbours": {}}
    error = make_link(keys).aggregate(rows).estimate - rows[0]
    assert abs(np.corrcoef(error, rows[0])[0, 1]) < 4 / 2**7


def test_under_power_the_cross_gain_is_absolute(assert_mean):
    """Wherever our own clients stand, the noise rises by the same watts."""
    keys = {"scheme": "analog", "power": {}, "fidelity": "symbol", "waveform": {"block": 64}}
    link = make_link(keys | {"cell": {}, "neighbours": {"cells": 2, "distance_m": 1e4}})
    heard = [link.aggregate(independent(10, 128), seed=seed) for seed in range(60)]
    over_noise = [each.extras["interference"] * 10 ** (each.snr_db / 10) for each in heard]
    each_db = 23 - 30 - 120 + 174 - 10 * np.log10(15.36e6)
    assert_mean(over_noise, 20 * 10 ** (each_db / 10))


def test_captured_noise_holds_the_neighbours(updates):
    keys = {"scheme": "cotaf", "cell": {}, "snr_db": 200}
    alone, beside = (
        make_link(keys | k).aggregate(updates(), capture=True).signals
        for k in ({}, {"neighbours": {}})
    )
    torch.testing.assert_close(beside.rx - beside.noise, alone.rx)
    assert beside.noise.abs().mean() > 1e6 * alone.noise.abs().mean()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, r"link\.neighbours: need .*metres.*add link\.cell"),
        ({"cell": {"radius_m": 250}}, r"link\.neighbours\.distance_m: .*radius is 250 m; raise it"),
        ({"cell": {}, "channel": "umi", "power": {}}, "link.neighbours: umi .*another cell"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        make_link({"neighbours": {}} | keys)
