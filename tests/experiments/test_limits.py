import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import otaflsim
from otaflsim import InputError
from otaflsim.core.keys import Key
from otaflsim.experiments import memory, tables
from otaflsim.experiments.config import parse_run
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.link_study import LinkStudy, Updates

GIB = 2**30
STATED = {
    "Clients": "data.limits.MAX_CLIENTS",
    "Rounds": "experiments.config.MAX_ROUNDS",
    "The population of client ids, with path loss or a scheduler": "channels.base.MAX_POPULATION",
    "Points in a sweep": "experiments.sweeps.points.MAX_POINTS",
    "A config file": "experiments.tables.MAX_CONFIG_BYTES",
    "Nesting of a config's tables": "experiments.tables.MAX_DEPTH",
    "Classes": "data.limits.MAX_CLASSES",
    "Clients × classes": "data.limits.MAX_CLASS_CLIENT_PAIRS",
    "Input values in a data set": "data.limits.MAX_VALUES",
    "Files in a folder or archive": "data.limits.MAX_FILES",
    "One of those files, uncompressed": "data.limits.MAX_FILE_BYTES",
    "An archive, uncompressed": "data.limits.MAX_ARCHIVE_BYTES",
    "A line of a table": "core.sheets.MAX_LINE_CHARACTERS",
    "Cells of a Parquet table": "core.sheets.MAX_PARQUET_CELLS",
    "One of LEAF's JSON files": "data.limits.MAX_FILE_BYTES",
    "Synthetic updates, clients × size": "experiments.link_study.MAX_VALUES",
    "pFedHN's hypernetwork": "learning.algorithms.pfedhn.MAX_PARAMETERS",
    "Values in a channel trace": "channels.trace.MAX_TRACE_VALUES",
    "Taps of a channel": "channels.multipath.MAX_TAPS",
    "Doppler cycles in a round": "channels.multipath.MAX_DOPPLER_CYCLES",
    "Taps that pilots estimate": "links.radio.estimators.pilots.MAX_PILOT_TAPS",
    "Samples of a pilot": "links.radio.estimators.pilots.MAX_PILOT_SAMPLES",
    "Samples of a recording, in all its channels": "waveforms.sigmf_files.MAX_RECORDING_SAMPLES",
    "Clients in `validate`": "validation.report.MAX_CLIENTS",
    "A block in `validate`": "validation.bench.MAX_BLOCK_SAMPLES",
}
PEAK = """
import re, otaflsim, otaflsim.experiments.running
from pathlib import Path

def resident(entry):
    return 1024 * int(re.search(entry + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before = resident("VmRSS")
otaflsim.run({config!r})
print(resident("VmHWM") - before)
"""


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, "2")


def images(clients, samples, side=32):
    """Clients that all hold the same images."""
    x, y = torch.zeros(samples, 3, side, side), torch.arange(samples) % 10
    return [(x, y, x[:1], y[:1])] * clients


def prepare(config, clients=None):
    return Experiment.prepare(parse_run(tables.read(config)), clients=clients)


def test_the_manual_states_the_limits_in_force():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.+?) \| ([\d,]+)( GiB)?", page, re.MULTILINE)
    stated = {what: int(n.replace(",", "")) * (GIB if unit else 1) for what, n, unit in rows}
    places = {what: f"otaflsim.{name}".rpartition(".") for what, name in STATED.items()}
    assert stated == {
        what: getattr(importlib.import_module(module), name)
        for what, (module, _, name) in places.items()
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rounds = 10_000_001", "rounds: .* 10000000"),
        ("data.clients = 100_001", "data.clients: .* 100000"),
        ("link.waveform.oversampling = 1_000_000", "link.waveform.oversampling: .* 64"),
        ("#" * 1_000_001, "at most 1,000,000 bytes"),
        ("a." * 5000 + "a = 1", "nest at most 12"),
        ("a = " + "[" * 5000 + "]" * 5000, "c.toml"),
        ("a = " + "{a = " * 5000 + "1" + "}" * 5000, "c.toml"),
    ],
    ids=lambda value: value[:20],
)
def test_a_config_past_a_limit_gets_one_line(cli, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    status, _, error = cli("run", "c.toml")
    assert (status, error.count("\n")) == (2, 1) and re.search(message, error)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"model__hidden": [10**9]}, "model"),
        ({"model__hidden": [10**30]}, "model"),
        ({"model__hidden": [8, 10**5, 10**5]}, "model"),
        ({"algorithm": {"name": "fedem", "components": 10**9}}, "model"),
        (
            {"model__hidden": [10**6], "link__waveform__oversampling": 64}
            | {"link__impairments__interference": {}},
            "link",
        ),
        ({"model__hidden": [10**5], "link": {"scheme": "blind", "antennas": 1024}}, "link"),
    ],
)
def test_too_much_memory_is_refused_with_its_key(tiny, tmp_path, changes, key):
    with pytest.raises(InputError, match=rf"^{key}: needs at least .* limit of 2.0 GiB here; \w+"):
        otaflsim.run(tiny(data__clients=50, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "samples", "key"),
    [
        ({"algorithm": {"name": "fedavg", "batch_size": 10**9}}, 8000, "algorithm"),
        ({}, 8000, "algorithm.adapt_samples"),
        ({"chunk_size": 250}, 32, "chunk_size"),
    ],
)
def test_too_many_samples_at_once_are_refused(changes, samples, key):
    model = parse_run({"model.name": "conv4"}).model.build((3, 32, 32), 10)
    clients = images(changes.get("chunk_size", 1), samples)
    with pytest.raises(InputError, match=f"^{key}: needs at least"):
        otaflsim.run(changes | {"rounds": 1}, model=model, clients=clients)


def test_uploads_that_the_server_keeps_apart_are_counted():
    config = {"algorithm": "pfedhn", "model": {"name": "mlp", "hidden": [80_000]}, "link": "ideal"}
    with pytest.raises(InputError, match=r"^clients_per_round: .*memory"):
        prepare(config | {"clients_per_round": 300}, images(300, 2, side=2))


@pytest.mark.parametrize("keys", [{"adapt_steps": 0}, {"adapt_samples": 64}])
def test_samples_that_no_client_adapts_on_are_not_counted(keys):
    model = parse_run({"model.name": "conv4"}).model.build((3, 32, 32), 10)
    config = parse_run(tables.read({"algorithm": {"name": "fomaml"} | keys}))
    assert Experiment.prepare(config, model, images(1, 8000)).federation.train


def test_recorded_updates_are_sized_without_being_loaded(tmp_path, monkeypatch):
    np.save(tmp_path / "u.npy", np.ones((3, 1000), np.float32))
    monkeypatch.delattr(Updates, "values")
    needs = LinkStudy(updates={"path": tmp_path / "u.npy"}, link="ideal").memory_need()
    assert sum(needs.values()) == 3000 * 20


def test_updates_built_in_place_follow_their_formula_exactly():
    common = Key(1).child("common").numpy().standard_normal(5)
    own = Key(1).child("own").numpy().standard_normal((3, 5))
    values = Updates(clients=3, size=5, scale=0.3, similarity=0.2).values(Key(1))
    assert np.array_equal(values, 0.3 * (np.sqrt(0.2) * common + np.sqrt(0.8) * own))


def test_a_link_only_sweep_is_refused_before_it_draws_its_updates(tmp_path):
    config = {"updates.clients": 10, "sweep": {"updates.size": [10, 10**8]}}
    with pytest.raises(InputError, match=r"needs at least .*point updates\.size=100000000"):
        otaflsim.sweep(config, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_validate_refuses_more_gradients_than_it_can_hold(cli):
    sizes = "--set", "model={name='mlp', hidden=[1000]}", "--set", "data.clients=500"
    status, _, error = cli("validate", "--gradients", *sizes)
    assert status == 2 and error.startswith("error: clients_per_round: needs at least")


def test_real_use_fits_in_two_gibibytes():
    array = otaflsim.make_link({"scheme": "digital", "antennas": 512, "channel": "multipath"})
    memory.require(memory.of_link(array, 300, 300, 4000, torch.float32))
    link = otaflsim.make_link({"channel": "tdl"})
    memory.require(memory.of_link(link, 1000, 1000, 11_000_000, torch.float32))
    resnet = prepare({"model.name": "resnet18"}, images(500, 4))
    assert sum(weights.numel() for weights in resnet.module.parameters()) > 11_000_000
    assert len(prepare({}, images(5000, 2, side=16)).federation.train) == 5000


def test_a_huge_batch_is_only_as_large_as_its_client(tiny):
    huge, full = (otaflsim.run(tiny(algorithm__batch_size=size)) for size in (10**12, "full"))
    assert huge.metrics["loss"].equals(full.metrics["loss"])


def test_a_model_whose_activations_cannot_be_measured_still_trains():
    class Slopes(torch.nn.Linear):
        def forward(self, x):
            return super().forward(torch.func.grad(lambda v: v.sin().sum())(x).flatten(1))

    result = otaflsim.run({"rounds": 1}, model=Slopes(12, 10), clients=images(2, 10, side=2))
    assert result.status == "done"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_estimate_lies_between_half_the_real_peak_and_all_of_it(tiny, monkeypatch):
    config = tiny(threads=1, data__clients=2, rounds=1, model__hidden=[2500, 2500])
    script = [sys.executable, "-c", PEAK.format(config=config)]
    peak = int(subprocess.run(script, capture_output=True, check=True).stdout)
    monkeypatch.setenv(memory.VARIABLE, str(peak / GIB))
    prepare(config)
    monkeypatch.setenv(memory.VARIABLE, str(peak / GIB / 2))
    with pytest.raises(InputError, match="needs at least"):
        prepare(config)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_batch_jobs_share_is_the_limit(tmp_path, monkeypatch, membership, file):
    files = {"cgroup": f"3:cpu:/\n{membership}\n", "job/step/memory.max": "max\n", file: "4096\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    assert memory.limit() == 2 * GIB
    monkeypatch.delenv(memory.VARIABLE)
    assert memory.limit() == 4096


@pytest.mark.parametrize("text", ["8GB", "0", "nan"])
def test_a_limit_that_is_no_positive_number_is_refused(monkeypatch, text):
    monkeypatch.setenv(memory.VARIABLE, text)
    with pytest.raises(InputError, match=f"{memory.VARIABLE}: expected a positive number"):
        memory.limit()


def test_an_allocation_that_the_estimate_missed_fails_in_one_line(cli, monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, "inf")
    window = f"algorithm={{name='metavers', margin_window={10**17}}}"
    status, _, error = cli("run", "--set", window)
    assert (status, error.count("\n")) == (1, 1) and "out of memory" in error
