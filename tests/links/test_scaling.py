"""The shared scale: the noise on an entry is s²/(snr·N²) for a budget of rms s."""

import math

import numpy as np
import pytest

from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.links import make_link

D = 20_000
SAMPLING = 4 * math.sqrt(2 / D)


def link(**keys):
    plain = {"scheme": "cotaf", "threshold": 1, "channel": "constant", "fidelity": "symbol"}
    return make_link({**plain, "snr_db": 10, **keys})


def signs(*rms):
    return np.random.default_rng(0).choice([-1.0, 1.0], (len(rms), D)) * np.array(rms)[:, None]


def test_a_loud_client_raises_everyones_noise_unless_the_scale_is_fixed():
    rows = signs(1, 1, 1, 100)
    assert link().aggregate(rows).mse == pytest.approx(100**2 / 10 / 16, rel=SAMPLING)
    reception = link(scaling=1).aggregate(rows)
    noise = reception.estimate - signs(1, 1, 1, 1).mean(0)
    assert np.mean(noise**2) == pytest.approx(1 / 10 / 16, rel=SAMPLING)
    assert reception.mse == pytest.approx(np.mean((reception.estimate - rows.mean(0)) ** 2))
    assert reception.extras["scaled_down"] == pytest.approx(0.99 / 4)
    assert np.ptp(reception.per_client["energy"]) < 1e-15


def test_cotaf_follows_shrinking_updates_where_the_first_rounds_scale_leaves_a_floor():
    fixed, rows = link(scaling="first-round"), signs(2, 1)
    first = fixed.aggregate(rows)
    assert first.mse == link().aggregate(rows).mse
    later = fixed.aggregate(rows / 100, round=1, state=first.state)
    assert later.mse == pytest.approx(2**2 / 10 / 4, rel=SAMPLING)
    assert link().aggregate(rows / 100, round=1).mse == pytest.approx(later.mse / 100**2)
    assert later.state.server == first.state.server


def test_a_scale_that_cuts_most_clients_is_warned_about():
    with pytest.warns(SimulationWarning, match=r"link.scaling: .*scaled down"):
        assert link(scaling=0.1).aggregate(signs(1, 1)).extras["scaled_down"] == pytest.approx(0.9)


def test_a_fixed_scale_needs_no_reported_levels():
    rows = signs(1, 1, 1)
    assert link().aggregate(rows).channel_uses - link(scaling=1).aggregate(rows).channel_uses == 48


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ({"scaling": "median"}, 'link.scaling: .*"largest".*"first-round".*rms'),
        ({"scaling": 0}, "link.scaling: .*from 1e-30 to 1e30, got 0"),
        (
            {"scaling": 1, "scheme": "obda"},
            "link.scaling: .*linearly",
        ),
        ({"scaling": 1, "privacy": {}}, "link.scaling: .*privacy.clip_norm"),
        ({"scaling": 1, "scheme": "digital"}, "link.scaling: .*over-the-air"),
    ],
)
def test_a_scale_that_cannot_apply_is_refused(table, problem):
    with pytest.raises(InputError, match=problem):
        make_link(table)
