"""What every channel promises, on either line of Sionna."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from otaflsim.channels import cellular, grouped
from otaflsim.channels.base import CHANNELS, Channel, Grid
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.settings import explain

EXAMPLE = f"{Path(__file__).parents[2]}/channels/custom_channel.py:Exponential"
NAMES = [*(name for name in CHANNELS.builtin if name not in ("raytraced", "trace")), EXAMPLE]
GRID = Grid(population=80, round=3)
each_channel = pytest.mark.parametrize("name", NAMES, ids=lambda name: name.split(":")[-1])


def forget_draws():
    grouped._recall.cache_clear()
    cellular._drop.cache_clear()


@each_channel
@pytest.mark.usefixtures("rough")
def test_a_draw_depends_on_seed_round_and_client_alone(name):
    channel = CHANNELS.build(name)
    state = torch.get_rng_state()
    together = channel.draw(Key(4), [70, 2, 5], GRID)
    forget_draws()
    alone = channel.draw(Key(4), [2], replace(GRID, population=3))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(alone.gains[0], together.gains[1])
    assert (alone.first_lag, alone.gains.dtype) == (together.first_lag, torch.complex128)
    assert channel.flat == (alone.gains.shape[-1] == 1)
    for key, grid in (Key(5), GRID), (Key(4), replace(GRID, round=4)):
        assert not torch.allclose(channel.draw(key, [2], grid).gains, alone.gains)


@each_channel
def test_clients_are_independent_with_the_stated_moments(name):
    channel, count = CHANNELS.build(name), 320
    grid = replace(GRID, population=count)
    taps = channel.draw(Key(6), range(count), grid)
    moments = channel.moments(Key(6), grid)
    response = np.fft.fft(taps.gains.numpy()[:, 0], 256)
    for values, expected in (np.abs(response), 1), (np.abs(response) ** 2, moments.power):
        each = values.mean(axis=1)
        error = np.hypot(each.std() / count**0.5, 2 * moments.error) + 1e-12
        assert each.mean() == pytest.approx(expected, abs=4 * error)
    np.testing.assert_allclose(taps.mean_power, moments.power)
    centre = response[:, 0] / moments.power**0.5
    assert abs(centre.mean()) < 4 / count**0.5
    assert abs(np.mean(centre[1:] * centre[:-1].conj())) < 4 / count**0.5


@each_channel
def test_the_table_round_trips(name):
    channel = CHANNELS.build({"name": name, "mu_h": 0.5, "correlation": 0.2, "path_loss": True})
    assert CHANNELS.build(channel.to_table()) == channel


def test_held_draws_decorrelate_geometrically_and_resume_exactly():
    channel, count = CHANNELS.build({"name": EXAMPLE, "correlation": 0.8}), 1000
    draws = [channel.draw(Key(0), range(count), Grid(population=count, round=t)) for t in (7, 9)]
    held = (draws[0].gains == draws[1].gains).all(dim=-1).double().mean()
    assert held == pytest.approx(0.64, abs=4 * (0.64 * 0.36 / count) ** 0.5)
    forget_draws()
    again = channel.draw(Key(0), range(count), Grid(population=count, round=9))
    assert torch.equal(again.gains, draws[1].gains)


def test_the_example_is_calibrated_to_its_closed_form():
    channel = CHANNELS.build({"name": EXAMPLE, "taps": 6, "mu_h": 2})
    moments = channel.moments(Key(0), Grid())
    assert 0 < moments.error < 0.002
    assert moments.power == pytest.approx(4 * 4 / np.pi, rel=4 * moments.error)


@pytest.mark.parametrize(
    ("taps", "problem"),
    [
        (lambda count: np.ones(count), r"return \[256, 1, taps\]"),
        (lambda count: np.full((count, 1, 1), np.nan), "NaN"),
        (lambda count: np.zeros((count, 1, 2)), "every tap"),
    ],
)
def test_a_faulty_user_channel_is_named(taps, problem):
    class Faulty(Channel):
        weights: list[float] = [1.0]  # noqa: RUF012

        def sample(self, rng, count, grid):
            return taps(count)

    with pytest.raises(InputError, match=problem):
        Faulty().draw(Key(0), [0], Grid())


@pytest.mark.parametrize(
    ("table", "key"),
    [
        ({"mu_h": 0}, "mu_h"),
        ({"correlation": 1.1}, "correlation"),
        ({"sigma_h": 0.3}, "sigma_h"),
        ({"name": "nakagami", "sigma_h": 50}, "sigma_h"),
        ({"path_loss_exponent": 2}, "path_loss_exponent"),
        ({"name": "umi", "path_loss": True, "path_loss_exponent": 2}, "path_loss_exponent"),
        ({"name": "tdl", "profile": "F"}, "profile"),
        ({"name": "sionna", "model": "TDL"}, "model"),
        ({"name": "trace", "correlation": 0.5}, "correlation"),
        ({"name": "trace", "path": "taps.csv"}, "path"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(table, key):
    with pytest.raises(ValidationError) as caught:
        CHANNELS.build(table)
    assert str(explain(caught.value)).startswith(f"{key}: ")


@pytest.mark.parametrize("clients", [[], [-1], [80]])
def test_ids_must_lie_in_the_population(clients):
    with pytest.raises(InputError, match="from 0 to 79"):
        CHANNELS.build("rayleigh").draw(Key(0), clients, GRID)


def test_settings_import_nothing_heavy_and_sionna_leaves_global_generators_alone():
    script = """
import random, sys
from otaflsim.channels.base import CHANNELS, Grid
from otaflsim.core.keys import Key
channels = {name: CHANNELS.build(name) for name in CHANNELS.builtin}
assert not {"numpy", "torch", "scipy", "sionna"} & set(sys.modules)
import numpy, torch
def states():
    return torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()
before = states()
channels["sionna-rayleigh"].draw(Key(0), [0], Grid())
assert "sionna.phy" in sys.modules and states() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
