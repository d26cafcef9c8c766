import itertools

import h5py
import numpy as np
import pytest
import torch
from scipy.io import savemat

from otaflsim.channels import trace
from otaflsim.channels.base import CHANNELS, Grid
from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.core.keys import Key
from otaflsim.links import link_keys, make_link
from otaflsim.links.catalog import SCHEMES

RNG = np.random.default_rng(0)
TAPS = RNG.normal(size=(5, 4, 3, 2)).view(complex)[..., 0] * np.array([1, 2, 3, 40])[:, None]


def replay(path, population=4, rounds=range(5), **keys):
    channel = CHANNELS.build({"name": "trace", "path": path, **keys})
    grids = (Grid(population=population, round=round) for round in rounds)
    return np.stack([channel.draw(Key(0), range(population), g).gains[:, 0] for g in grids])


def save_hdf5(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in arrays.items():
            file[name] = np.rec.fromarrays([value.T.real, value.T.imag], names="real,imag")
            file[name].attrs["MATLAB_class"] = np.bytes_("double")


@pytest.fixture
def path(tmp_path):
    np.savez(tmp_path / "taps.npz", h=TAPS)
    return tmp_path / "taps.npz"


@pytest.mark.parametrize("save", [savemat, save_hdf5])
def test_matlab_files_replay_as_npz_does(path, save):
    save(path.with_suffix(".mat"), {"h": TAPS, "other": TAPS[0]})
    np.testing.assert_allclose(replay(path.with_suffix(".mat"), variable="h"), replay(path))


def test_a_field_of_a_struct_in_any_letter_case_and_under_any_file_name(path):
    saved = path.with_name("mesures été.MAT")
    savemat(saved, {"site": {"H": TAPS, "note": "roof"}}, appendmat=False)
    np.testing.assert_allclose(replay(saved, variable="Site.h"), replay(path))


def test_a_trace_over_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_TRACE_VALUES", TAPS.size - 1)
    with pytest.raises(InputError, match=r"\[5, 4, 3\] is over the limit"):
        replay(path)


def test_path_loss_keeps_the_file_up_to_one_scale(path):
    taps = replay(path, population=3, path_loss=True, mu_h=0.5)
    np.testing.assert_allclose(taps / TAPS[:, :3], taps[0, 0, 0] / TAPS[0, 0, 0])
    assert np.abs(np.fft.fft(taps, 12)).mean() == pytest.approx(0.5)


def test_compensation_levels_clients_but_not_rounds(path):
    powers = np.sum(np.abs(replay(path)) ** 2, axis=-1)
    np.testing.assert_allclose(powers.mean(axis=0), powers.mean())
    assert powers.std(axis=0).min() > 0.1


def test_a_short_trace_starts_again_with_a_warning(path):
    with pytest.warns(SimulationWarning, match="ends with round 4"):
        np.testing.assert_array_equal(replay(path, rounds=[6]), replay(path, rounds=[1]))


def test_a_rewritten_file_is_read_again(path):
    replay(path)
    np.savez(path, h=TAPS[..., 0])
    assert replay(path).shape == (5, 4, 1)


@pytest.mark.parametrize(
    ("arrays", "problem"),
    [
        ({"a": TAPS, "b": TAPS}, "channel.variable; .* a, b"),
        ({"h": TAPS[:, :2]}, "holds 2 clients"),
        ({"h": TAPS[:, :, None].repeat(2, axis=2)}, "holds 2 antennas"),
        ({"h": TAPS.ravel()}, r"\[rounds, clients, taps\]"),
        ({"h": TAPS * np.nan}, "NaN"),
        ({"h": TAPS * np.array([1, 0, 1, 1])[:, None]}, "client 1"),
        ({"h": np.array([{}])}, "never unpickled"),
    ],
)
def test_unusable_arrays_are_refused(path, arrays, problem):
    np.savez(path, **arrays)
    with pytest.raises(InputError, match=problem):
        replay(path)


def test_missing_and_damaged_files_are_refused(path):
    with pytest.raises(InputError, match="does not exist"):
        replay(path.with_suffix(".mat"))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="cannot be read"):
        replay(path)


def drawn(path, grid, **keys):
    channel = CHANNELS.build({"name": "trace", "path": path, "path_loss": True, **keys})
    return channel.draw(Key(0), range(grid.population), grid)


def assert_proportional(actual, expected, tolerance=1e-9):
    scale = np.linalg.norm(expected) / np.linalg.norm(actual)
    np.testing.assert_allclose(scale * np.asarray(actual), expected, atol=tolerance)


def response(gains, delays, frequencies):
    """Of paths [..., paths], with delays in samples and frequencies in bandwidths."""
    return np.asarray(gains) @ np.exp(-2j * np.pi * np.outer(delays, frequencies))


@pytest.mark.parametrize("order", list(itertools.permutations("rcat")), ids="".join)
def test_axes_in_any_order(tmp_path, order):
    taps = np.stack([TAPS, 1j * TAPS[::-1]], axis=2)
    savemat(tmp_path / "h.mat", {"h": np.einsum(f"rcat->{''.join(order)}", taps)})
    names = {"r": "Rounds", "c": "clients", "a": "antennas", "t": "TAPS"}
    grid = Grid(population=4, antennas=2, round=3)
    assert_proportional(
        drawn(tmp_path / "h.mat", grid, axes=[*map(names.get, order)]).gains, taps[3]
    )


@pytest.mark.parametrize(
    ("stored", "axes", "expected"),
    [
        (TAPS[0].T, ["taps", "clients"], TAPS[0]),
        (TAPS[None, :, :, None, None], ["rounds", "clients", "taps"], TAPS[2]),
        (TAPS[..., 0].T, ["clients", "rounds", "taps"], TAPS[2, :, :1]),
    ],
)
def test_axes_of_length_one_may_be_missing_on_either_side(tmp_path, stored, axes, expected):
    savemat(tmp_path / "h.mat", {"h": stored})
    taps = drawn(tmp_path / "h.mat", Grid(population=4, round=2), axes=axes)
    assert_proportional(taps.gains[:, 0], expected)


@pytest.mark.parametrize("count", [15, 64])
@pytest.mark.parametrize("domain", ["frequency", "fft"])
def test_the_taps_have_the_stored_response_for_paths_between_samples(path, count, domain):
    frequencies = (np.arange(count) - (count // 2 if domain == "frequency" else 0)) / count
    stored = response(TAPS, [0.4, 1.7, 3.2], frequencies)
    np.savez(path, h=stored.T)
    axes = ["subcarriers", "clients", "rounds"]
    taps = drawn(path, Grid(population=4, round=1), domain=domain, axes=axes)
    lags = taps.first_lag + np.arange(taps.gains.shape[-1])
    assert_proportional(response(taps.gains[:, 0], lags, frequencies), stored[1])


@pytest.mark.parametrize(("first", "zeros"), [(-2, 0), (0, 0), (3, 3)])
def test_paths_on_samples_come_back_as_themselves(path, first, zeros):
    stored = response(TAPS, first + np.arange(3), np.arange(-32, 32) / 64)
    np.savez(path, h=stored.astype(np.complex64))
    taps = drawn(path, Grid(population=4), domain="frequency")
    assert taps.first_lag == first - zeros
    assert_proportional(taps.gains[:, 0], np.pad(TAPS[0], [(0, 0), (zeros, 0)]), 1e-4)


@pytest.mark.parametrize("length", [1, 3])
def test_a_link_is_the_same_from_taps_and_from_their_response(tmp_path, length):
    taps = TAPS[..., :length]
    np.savez(tmp_path / "t.npz", h=taps)
    np.savez(tmp_path / "f.npz", h=response(taps, range(length), np.arange(-32, 32) / 64))
    updates = torch.from_numpy(np.random.default_rng(1).normal(size=(4, 300)))
    first, second = (
        make_link({"channel": {"name": "trace", **keys}}).aggregate(updates)
        for keys in (
            {"path": tmp_path / "t.npz"},
            {"path": tmp_path / "f.npz", "domain": "frequency"},
        )
    )
    torch.testing.assert_close(first.estimate, second.estimate)
    assert first.channel_uses == second.channel_uses


@pytest.mark.parametrize("delays", [[0, 0, 0], [0.4, 1.7, 6.2]])
def test_a_response_that_is_read_as_taps_is_refused(path, delays, recwarn):
    stored = response(TAPS, delays, np.arange(-32, 32) / 64)
    np.savez(path, h=stored)
    assert_proportional(replay(path, path_loss=True, domain="time"), stored)
    assert not recwarn
    with pytest.raises(InputError, match=r"frequency response.*channel.domain"):
        replay(path)


@pytest.mark.parametrize("length", [2, 8, 64])
def test_taps_of_equal_power_get_no_warning(path, length, recwarn):
    np.savez(path, h=np.random.default_rng(0).normal(size=(5, 4, 2 * length)).view(complex))
    assert replay(path).shape == (5, 4, length) and not recwarn


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"axes": ["rounds", "taps"]}, "axes: should name clients"),
        ({"axes": ["clients", "taps", "taps"]}, "no axis twice"),
        ({"axes": ["clients", "users"]}, "axes: should be 'rounds', .* got 'users'"),
        ({"axes": ["clients", "subcarriers"]}, 'domain: .* set it to "frequency"'),
        ({"axes": ["clients", "taps"], "domain": "fft"}, "name that axis subcarriers"),
        ({"axes": ["clients", "taps"]}, r"names 2 axes, but .* has shape \[5, 4, 3\]"),
        ({"axes": ["rounds", "clients", "antennas", "taps"]}, "names 4 axes"),
        ({"axes": ["rounds", "taps", "clients"]}, "holds 3 clients.*channel.axes"),
    ],
)
def test_axes_that_do_not_fit_are_refused(path, keys, problem):
    with pytest.raises(InputError, match=problem):
        make_link({"channel": {"name": "trace", "path": path, **keys}}).aggregate(torch.ones(4, 8))


@pytest.mark.parametrize("scheme", SCHEMES.builtin)
@pytest.mark.parametrize("round", [0, 1])
def test_blocked_clients_leave_every_scheme_finite(path, scheme, round):
    taps = TAPS[..., :1].copy()
    taps[0, 2] = taps[1] = 0
    np.savez(path, h=taps)
    table = {"scheme": scheme, "channel": {"name": "trace", "path": path}}
    if "antennas" in link_keys(scheme):
        table["antennas"] = 1
    updates = torch.from_numpy(np.random.default_rng(1).normal(size=(4, 200)))
    link = make_link(table)
    got = link.aggregate(updates, round=round, state=link.start())
    assert got.estimate.isfinite().all() and np.isfinite([got.airtime_seconds, got.energy]).all()


def test_a_blocked_client_is_missing_from_the_sum(path):
    np.savez(path, h=[[1.0, 1, 0, 1], [1, 1, 1, 1]])
    updates = torch.from_numpy(np.random.default_rng(1).normal(size=(4, 200)))
    channel = {"name": "trace", "path": path, "path_loss": True}
    link = make_link({"scheme": "analog", "snr_db": 200, "channel": channel})
    # The server divides by the trace's mean gain, 7/8.
    expected = updates[[0, 1, 3]].sum(0) / 4 / (7 / 8)
    torch.testing.assert_close(link.aggregate(updates).estimate, expected)


GAINS = np.abs(TAPS[..., 0]) * 1e-4


@pytest.mark.parametrize(
    ("name", "values", "unit"),
    [
        ("h", 20 * np.log10(GAINS), "db"),
        ("h", 20 * np.log10(GAINS / np.median(GAINS)) + 0j, "db"),
        ("h", -20 * np.log10(GAINS), "loss-db"),
        ("rx_power", GAINS**2, "power"),
        ("channel_gain", GAINS**2, "power"),
        ("h", 1e6 * GAINS, "amplitude"),
    ],
)
def test_real_values_are_read_in_their_unit(path, name, values, unit):
    np.savez(path, **{name: values})
    with pytest.raises(InputError, match=r"real values.*channel.unit"):
        replay(path)
    assert_proportional(replay(path, path_loss=True, unit=unit)[..., 0], GAINS)


def test_losses_in_db_keep_their_level_in_a_link_budget(path):
    np.savez(path, h=[[100, 110, 90]])
    channel = {"name": "trace", "path": path, "unit": "loss-db"}
    link = make_link({"scheme": "digital", "power": {"tx_dbm": 23}, "channel": channel})
    snr_db = np.asarray(link.aggregate(torch.ones(3, 8)).per_client["snr_db"])
    noise_dbm = -174 + 10 * np.log10(link.bandwidth_hz) + link.power.noise_figure_db
    np.testing.assert_allclose(snr_db, 23 - np.array([100, 110, 90]) - noise_dbm, atol=0.1)


def test_a_real_filter_is_read_but_i_and_q_are_not_taken_for_taps(path):
    np.savez(path, h=(taps := TAPS.real / 100))
    assert_proportional(replay(path, path_loss=True), taps)
    np.savez(path, h=taps[..., :2])
    with pytest.raises(InputError, match="I and Q"):
        replay(path)


@pytest.mark.parametrize(("values", "unit"), [(TAPS, "db"), (-GAINS, "power")])
def test_a_unit_that_cannot_hold_is_refused(path, values, unit):
    np.savez(path, h=values)
    with pytest.raises(InputError, match=r"channel\.unit"):
        replay(path, unit=unit)


@pytest.mark.parametrize(("length", "count"), [(24, 64), (44, 64), (8, 16)])
def test_the_response_of_a_long_channel_is_not_taken_for_taps(path, length, count):
    taps = np.random.default_rng(0).normal(size=(5, 4, 2 * length)).view(complex)
    np.savez(path, H=np.fft.fft(taps, count))
    with pytest.raises(InputError, match=r"channel\.domain"):
        replay(path)
    assert_proportional(replay(path, path_loss=True, domain="fft"), taps)


@pytest.mark.parametrize("name", ["h_freq_selective", "frequencySelective", "h_20dB", "gains"])
def test_taps_are_read_under_a_name_that_only_resembles_a_unit_or_domain(path, name):
    np.savez(path, **{name: TAPS})
    assert_proportional(replay(path, path_loss=True), TAPS)


def test_complex_values_that_are_named_db_need_a_unit(path):
    np.savez(path, h_db=TAPS)
    with pytest.raises(InputError, match=r"says dB.*channel\.unit"):
        replay(path)
    assert_proportional(replay(path, path_loss=True, unit="amplitude"), TAPS)


def test_a_response_is_known_by_its_name_too(path):
    np.savez(path, H_freq=TAPS)
    with pytest.raises(InputError, match=r"channel\.domain"):
        replay(path)


@pytest.mark.parametrize("name", ["tau", "pathDelays", "pathTau", "rayTauNs", "path_times", "ToA"])
@pytest.mark.parametrize("samples", [[0, 0.4, 7.3], [0, 2, 4]])
def test_paths_are_not_taken_for_taps(tmp_path, name, samples):
    path, keys = tmp_path / "cir.mat", {"variable": "a", "path_loss": True}
    savemat(path, {"a": TAPS, name: np.array(samples) / Grid().bandwidth_hz})
    with pytest.raises(InputError, match=f"delays '{name}'"):
        replay(path, domain="time", **keys)
    assert_proportional(replay(path, ignore_delays=True, **keys), TAPS)
    savemat(path, {"a": TAPS, name: np.arange(3) / Grid().bandwidth_hz})
    assert_proportional(replay(path, **keys), TAPS)
