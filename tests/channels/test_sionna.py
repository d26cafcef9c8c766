import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import j0

from otaflsim.channels import backend, cellular
from otaflsim.channels.backend import specification
from otaflsim.channels.base import CHANNELS, Grid
from otaflsim.channels.multipath import Request
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key

GRID = Grid(population=16)


@pytest.fixture(scope="module")
def sionna():
    return backend.phy().channel


def draw(table, grid=GRID, seed=0):
    return CHANNELS.build(table).draw(Key(seed), range(grid.population), grid)


def test_taps_are_sionnas_own_up_to_one_factor_a_client(sionna):
    taps = draw({"name": "tdl", "profile": "C"}, replace(GRID, antennas=2))
    model = sionna.tr38901.TDL("C", 100e-9, 3.5e9, num_rx_ant=2, **backend.options())
    with backend.seeded(Key(0).child("fading", 0, 0)):
        a, tau = model(64, 1, 1.0)
    last_lag = taps.first_lag + taps.gains.shape[-1] - 1
    theirs = sionna.cir_to_time_channel(GRID.bandwidth_hz, a, tau, taps.first_lag, last_lag)
    ratio = taps.gains.numpy() / np.asarray(theirs)[:16, 0, :, 0, 0, 0]
    np.testing.assert_allclose(ratio / ratio[:, :1, :1], 1, rtol=1e-8)
    np.testing.assert_allclose(np.abs(ratio), np.abs(ratio).mean(), rtol=1e-8)


def test_the_taps_have_the_delay_spread_asked_for():
    grid = Grid(bandwidth_hz=40e6, population=512)
    taps = draw({"name": "tdl", "delay_spread_seconds": 300e-9}, grid)
    profile = taps.gains.abs().square().mean(dim=(0, 1)).numpy()
    spread = np.sqrt(np.cov(np.arange(len(profile)), aweights=profile, ddof=0)) / grid.bandwidth_hz
    assert spread == pytest.approx(300e-9, rel=0.06)


def test_line_of_sight_clients_do_not_add_coherently():
    taps = draw({"name": "cdl", "profile": "D"}, Grid(population=64))
    assert taps.gains.sum(dim=-1).mean().abs() < 4 / 64**0.5


def test_doppler_follows_jakes_and_starts_from_the_static_draw():
    channel = CHANNELS.build({"name": "tdl", "speed_mps": 30})
    assert channel.doppler_hz == pytest.approx(350.2, abs=0.1)
    grid = Grid(population=512, instants=(0.0, 0.37e-3, 1.1e-3, 1.7e-3))
    taps = channel.draw(Key(0), range(512), grid)
    still = channel.draw(Key(0), range(512), replace(grid, instants=None))
    torch.testing.assert_close(taps.gains, still.gains)
    torch.testing.assert_close(taps.gains_at[0], still.gains)
    products = (taps.gains_at * taps.gains.conj()).sum(dim=-1).real[..., 0] / taps.mean_power
    expected = j0(2 * np.pi * channel.doppler_hz * np.array(grid.instants))
    assert np.all(
        np.abs(products.mean(1).numpy() - expected) < 4 * products.std(1).numpy() / 512**0.5
    )


@pytest.mark.parametrize("name", ["cdl", "umi"])
def test_instants_between_steps_match_a_direct_draw(name):
    channel = CHANNELS.build({"name": name, "speed_mps": 30})
    request, instant = Request(Key(0), Key(1), range(4), 2), 0.777e-3
    direct = channel._paths(replace(request, steps=2, rate_hz=1 / instant)).gains
    spline = channel._paths_at(request, Grid(instants=(0.0, instant))).gains
    assert np.linalg.norm(spline - direct) < 1e-3 * np.linalg.norm(direct)
    assert np.linalg.norm(direct[..., 1] - direct[..., 0]) > 0.1 * np.linalg.norm(direct)


@pytest.mark.usefixtures("rough")
def test_cellular_path_loss_is_one_gain_a_client_fixed_by_the_seed():
    ratios = []
    for round in (0, 1):
        grid = replace(GRID, round=round)
        kept, compensated = draw({"name": "umi", "path_loss": True}, grid), draw("umi", grid)
        ratios.append(kept.gains / compensated.gains)
    expected = (kept.mean_power / compensated.mean_power).sqrt()[:, None, None] + 0j
    for ratio in ratios:
        torch.testing.assert_close(ratio, expected.expand_as(ratio))
    assert kept.mean_power.max() / kept.mean_power.min() > 100


def test_sionnas_attenuation_leaves_the_rays_as_they_were():
    channel, request = CHANNELS.build("uma"), Request(Key(0), Key(1), range(8), 1)
    plain, attenuated = (
        channel._paths(request, attenuated=flag).energies for flag in (False, True)
    )
    shares = [energies / energies.sum(axis=1, keepdims=True) for energies in (plain, attenuated)]
    np.testing.assert_allclose(*shares, atol=1e-12)
    assert np.all(attenuated.sum(axis=1) < 1e-6 * plain.sum(axis=1))


def test_truncation_is_reported():
    short = draw({"name": "rma", "max_delay_seconds": 1e-9}, Grid(400e6, population=16))
    assert short.gains.shape[-1] == 14
    assert short.lost_energy.max() > 0.3 > 0.05 > draw("rma").lost_energy.mean() > 0


def test_limits_are_refused_before_any_large_draw():
    with pytest.raises(InputError, match="limit is 4096"):
        draw({"name": "tdl", "delay_spread_seconds": 100})
    with pytest.raises(InputError, match="Doppler cycles"):
        draw({"name": "tdl", "speed_mps": 30}, replace(GRID, instants=(10.0,)))


def test_a_users_model_is_measured_and_its_generator_is_put_back(sionna):
    model = sionna.tr38901.TDL("B", 50e-9, 3.5e9, min_speed=30.0, num_rx_ant=2)
    channel = CHANNELS.build(model)
    assert channel.doppler_hz == pytest.approx(350.2, rel=0.1)
    with backend.seeded(Key(3)):
        undisturbed = np.asarray(model(1, 1, 1.0)[0])
    with backend.seeded(Key(3)):
        assert channel.draw(Key(0), [0], replace(GRID, antennas=2)).gains.shape == (1, 2, 17)
        np.testing.assert_array_equal(np.asarray(model(1, 1, 1.0)[0]), undisturbed)
    with pytest.raises(InputError, match="has 2 receive antennas"):
        channel.draw(Key(0), [0], GRID)


def test_each_transmitter_of_a_model_is_a_client_with_its_own_gain(sionna):
    fading = sionna.RayleighBlockFading(1, 1, 3, 1)
    loss = np.array([1, 0.1, 0.01])

    def model(batch, steps, rate):
        a, tau = fading(batch, steps, rate)
        return np.asarray(a) * loss[:, None, None, None], tau

    grid = Grid(population=3)
    kept, compensated = (
        draw({"name": "sionna", "model": model, "path_loss": p}, grid) for p in (True, False)
    )
    ratio = (kept.gains / compensated.gains).real.ravel()
    np.testing.assert_allclose(ratio / ratio[0], loss, rtol=4 / 8192**0.5)
    with pytest.raises(InputError, match="3 transmitters for 16 clients"):
        draw({"name": "sionna", "model": model})


def test_a_system_level_model_is_named_in_a_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from sionna.phy.channel import gen_single_sector_topology\n"
        "from sionna.phy.channel.tr38901 import PanelArray, RMa\n"
        "array = PanelArray(1, 1, 'single', 'V', 'omni', 2e9)\n"
        "model = RMa(2e9, array, array, 'uplink')\n"
        "model.set_topology(*gen_single_sector_topology(1, 64, 'rma'))\n"
    )
    taps = draw({"name": "sionna", "model": f"{tmp_path}/mine.py:model"}, Grid(population=64))
    powers = (taps.gains.abs().square().sum(dim=(1, 2)) / taps.mean_power).numpy()
    assert powers.mean() == pytest.approx(1, abs=4 * powers.std() / 8)


def test_every_generator_of_sionna_is_seeded_and_put_back(monkeypatch):
    config = backend.phy().config
    sources = [config.np_rng.random, config.py_rng.random]
    if hasattr(type(config), "torch_rng"):
        gpu = torch.Generator()
        monkeypatch.setattr(type(config), "available_devices", ["cpu", "cuda:0"])
        monkeypatch.setitem(config._torch_rngs, "cuda:0", gpu)
        sources.append(lambda: torch.rand(1, generator=gpu).item())

    def draws(seed):
        with backend.seeded(Key(seed)):
            return np.array([source() for source in sources])

    first = draws(0)
    with backend.seeded(Key(0)):
        assert np.all(draws(1) != first)
        assert [source() for source in sources] == list(first)


def outdoor_delay_spread(**keys):
    """The median for a client of UMa without a line of sight, which is the largest."""
    model = cellular._drop(CHANNELS.build({"name": "uma", **keys}), Key(0), range(32), 1, False)[0]
    return 10 ** np.asarray(model._scenario.lsp_log_mean)[..., 0].max()


def test_the_version_of_tr_38_901_is_honoured_or_refused(sionna):
    # Table 7.5-6, in which carriers below 6 GHz count as 6 GHz.
    old, new = 10**-6.28 * 6**-0.204, 10**-6.47 * 6**-0.134
    assert outdoor_delay_spread(spec_version=16.1) == pytest.approx(old)
    if "spec_version" in inspect.signature(sionna.tr38901.UMa).parameters:
        assert outdoor_delay_spread(spec_version="19.2") == pytest.approx(new)
        assert outdoor_delay_spread() == pytest.approx(new)


def test_a_sionna_without_versions_has_only_the_older():
    class Scenario:
        def __init__(self, carrier_frequency): ...

    assert specification(Scenario, "16.1") == {}
    with pytest.raises(InputError, match=r"install sionna-no-rt>=2\.1"):
        specification(Scenario, CHANNELS.build("umi").spec_version)


def test_the_version_is_always_in_the_table():
    assert CHANNELS.build("uma").to_table()["spec_version"] == "19.2"
    assert (
        CHANNELS.build({"name": "umi", "spec_version": 19.2}).to_table()["spec_version"] == "19.2"
    )


@pytest.mark.parametrize(("name", "share"), [("uma", 0.8), ("rma", 0.5)])
def test_clients_are_indoors_and_in_cars_as_the_manual_says(sionna, name, share):
    scenario = cellular._drop(CHANNELS.build(name), Key(0), range(400), 1, True)[0]._scenario
    indoors = np.asarray(scenario.indoor)
    assert indoors.mean() == pytest.approx(share, abs=0.075)
    if name == "rma" and hasattr(scenario, "in_car"):
        assert (np.asarray(scenario.in_car) != indoors).all()


def test_unusable_models_are_refused(sionna):
    def unseeded(batch, steps, rate):
        return np.random.default_rng().normal(size=(batch, 1, 1, 1, 1, 1, steps)), np.zeros(1)

    for model, problem in [
        (sionna.RayleighBlockFading(2, 1, 1, 1), "one receiver"),
        (unseeded, "do not repeat"),
        (lambda: None, "calling it failed"),
    ]:
        with pytest.raises(InputError, match=problem):
            draw({"name": "sionna", "model": model})
