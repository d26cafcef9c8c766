"""A link budget, pilots and front ends in runs and sweeps, and what a run says it assumed."""

import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import otaflsim
from otaflsim import InputError
from otaflsim.experiments import overrides, tables
from otaflsim.experiments.sweeps.points import expand

ROOT = Path(__file__).parents[2]
SALEH = f"{ROOT}/waveforms/custom_front_end.py:Saleh"
REAL = {
    "scheme": "cotaf",
    "waveform": {"name": "nr", "channel_mhz": 5, "resource_blocks": 1},
    "power": {},
    "cell": {"distances_m": [20, 25, 30, 35, 40, 90]},
    "scheduling": "cell-interior",
    "pilots": {"every": 2},
    "interleave": True,
    "error_feedback": True,
    "impairments": {"cfo": 0.01},
    "transmitter": {"amplifier": {"name": SALEH}, "phase-noise": {}},
    "receiver": "adc",
}
pytestmark = pytest.mark.filterwarnings("error")


def assumed(folder):
    return json.loads((folder / "manifest.json").read_bytes())["assumed"]


def test_a_real_radio_trains_and_resumes_from_its_own_config(tiny, tmp_path):
    whole = otaflsim.run(tiny(link=REAL, algorithm__beta=0.3))
    otaflsim.run(tiny(link=REAL, algorithm__beta=0.3, rounds=3, chunk_size=2), tmp_path)
    resumed = otaflsim.run(tables.read(tmp_path / "config.toml") | {"rounds": 6}, tmp_path)
    last, again = whole.metrics.iloc[-1], resumed.metrics.iloc[-1]
    for column in ("accuracy", "energy", "airtime_seconds", "participation"):
        assert again[column] == pytest.approx(last[column], rel=1e-3)
    assert last["participation"] == pytest.approx(5 / 6) and last["nmse"] < 1
    assert assumed(tmp_path) == resumed.assumed == whole.assumed
    assert whole.assumed.endswith(
        "(23 dBm); channel knowledge: lmmse pilots; synchronisation: cfo, phase noise; "
        "hardware: amplifier, phase-noise, adc; perfect downlink"
    )
    with pytest.raises(InputError, match=r"link.transmitter.amplifier.turn \(1.0 there"):
        otaflsim.run(
            tables.read(tmp_path / "config.toml") | {"link.transmitter.amplifier.turn": 0}, tmp_path
        )


def test_a_run_says_what_its_sigma_g_amounts_to(cli, blobs, tmp_path):
    keys = [f"--set={key}" for key in (f"data.path={blobs}", "data.clients=6", "model.name=mlp")]
    keys.append("--set=link.sigma_g=0.001")
    cli("export", "--gradients", "--out", "first", *keys)
    loudest = np.sqrt(np.mean(np.load("first/updates.npy") ** 2, axis=1)).max()
    snr_db = 10 * math.log10(4 / math.pi * (loudest / (6 * 1e-3)) ** 2)
    line = (
        f"rayleigh channel without path loss; mean SNR {snr_db:.1f} dB (sigma_g = 0.001, on its "
        "first uploads); ideal channel knowledge, synchronisation, hardware; perfect downlink"
    )
    for rounds in (2, 2, 3):
        assert f"assumed: {line}\n" in cli("run", "--out", "a", f"--set=rounds={rounds}", *keys)[1]
        assert assumed(tmp_path / "a") == line


def test_the_new_keys_can_be_swept(tmp_path):
    axes = {"link.power.tx_dbm": [-10, 0], "link.transmitter.rapp": [False, {"backoff_db": 0}]}
    link = {"cell": {"distances_m": [100] * 3}}
    config = {"rounds": 2, "updates": {"clients": 3}, "link": link, "sweep": axes}
    rows = otaflsim.sweep(config, tmp_path)
    assert rows["snr_db"].round(1).tolist() == [2.1, 2.1, 12.1, 12.1]
    assert rows["energy"][2] == pytest.approx(10 * rows["energy"][0], rel=0.02)
    assert rows["energy"][1] < 0.6 * rows["energy"][0]
    assert sum("hardware: rapp" in assumed(point) for point in (tmp_path / "points").iterdir()) == 2


@pytest.mark.parametrize(
    ("base", "change", "left"),
    [
        ({"link.sigma_g": 1}, {"link.power": {}}, {"link.power"}),
        ({"link.power.tx_dbm": 1}, {"link.snr_db": 3}, {"link.snr_db"}),
        ({"link.snr_db": 1}, {"link.power": False}, {"link.snr_db", "link.power"}),
    ],
)
def test_one_key_for_the_noise_displaces_another(base, change, left):
    assert overrides.assign(base, change).keys() == left


def test_digital_inherits_the_antennas_of_the_scheme_that_it_replaces():
    base = {"link.scheme": "blind", "link.antennas": 8, "sweep.link.scheme": ["blind", "digital"]}
    assert [point.config.link.antennas for point in expand(base)] == [8, 8]


def test_pilots_learn_some_of_the_example_amplifier(capsys):
    runpy.run_path(SALEH.rpartition(":")[0], run_name="__main__")
    bare, sounded = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert sounded < bare < 0.1


def test_the_measured_apartment_trains_behind_guards(real_data, tiny):
    channel = {"name": "trace", "path": real_data / "uwb-apartment.npz"}
    link = {"scheme": "cotaf", "channel": channel, "bandwidth_hz": 998.4e6, "snr_db": 15}
    keys = {"rounds": 30, "eval_every": 30, "algorithm__beta": 0.3, "model__hidden": [200]}
    guarded, ideal = (
        otaflsim.run(tiny(link=link | change, **keys)).metrics.iloc[-1]
        for change in ({"waveform": {"guard": 0.5}}, {"scheme": "ideal"})
    )
    assert guarded["accuracy"] == pytest.approx(ideal["accuracy"], abs=0.03)


@pytest.mark.parametrize("start", ["rapp", {"rapp": True}, {"rapp": {}}])
def test_a_resolved_config_takes_nr_and_the_keys_of_a_named_front_end(start):
    resolved = tables.read(otaflsim.Config()) | tables.read({"link": {"transmitter": start}})
    changes = tables.parse_assignments(["link.waveform=nr", "link.transmitter.rapp.backoff_db=3"])
    link = otaflsim.Config.parse(tables.nest(overrides.assign(resolved, changes))).link
    assert (link.bandwidth_hz, link.transmitter["rapp"].backoff_db) == (30.72e6, 3)


def test_listed_distances_displace_the_ring_and_must_be_the_clients_own(tiny):
    ring = tables.read(otaflsim.Config.parse({"link": {"cell": {}}}))
    listed = overrides.assign(ring, {"link.cell.distances_m": [10] * 7})
    assert "link.cell.distances_m" not in overrides.assign(listed, {"link.cell.radius_m": 50})
    with pytest.raises(InputError, match=r"distances_m: .*6 clients"):
        otaflsim.run(tiny(link=tables.nest(listed)["link"], rounds=1))
