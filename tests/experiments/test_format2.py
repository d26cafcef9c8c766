"""Folders and exports of format 2, against what 0.2.0 itself made of them."""

import io
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import otaflsim
from otaflsim import InputError
from otaflsim.core.files import write_text
from otaflsim.experiments import tables
from otaflsim.experiments.config import parse_run
from otaflsim.experiments.recordings.decode import decode
from otaflsim.experiments.store.checkpoint import CHECKPOINT, Checkpoint
from otaflsim.experiments.store.configs import read_config
from otaflsim.experiments.store.migrate import errata, keys
from otaflsim.experiments.store.migrate.old import Old
from otaflsim.waveforms.timing import Timing

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*begun with other versions", "ignore:.*status is running"
)

STORED = Path(__file__).with_name("format2")
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))
RUNS = [name for name, found in EXPECTED.items() if "personalise" in found]
SOUND = ["stateful", "heads", "pilots", "attackers", "regression", "stopped", "metavers", "digital"]
POOLED = ["heads", "metavers", "private"]
STOPPED = {"rounds": 6, "eval_every": 2, "device": "cpu", "dtype": "float64"}
STOPPED |= {"data.path": "blobs.npz", "data.clients": 4, "data.concentration": 1}
STOPPED |= {"model.name": "mlp", "model.hidden": [4], "algorithm.batch_size": 8}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A copy of the folders, in the working directory."""
    monkeypatch.setattr("otaflsim.figures.run_summary", lambda _, path: write_text(path, ""))
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def assert_tabulates(name, out):
    rows = pd.read_csv(io.StringIO(EXPECTED[name]["rows"]))
    otaflsim.plot(name, x="link.scheme" if name == "link-only" else "round", out=out / "table.md")
    found = pd.read_csv(out / "table.csv")
    np.testing.assert_allclose(found[["mean", "sem"]], rows[["mean", "sem"]], rtol=1e-12)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_predicts_as_it_did_and_is_left_alone(old, name):
    before, expected = files(old), EXPECTED[name]
    data = np.load("values.npz" if name == "regression" else "blobs.npz")
    for path in old.glob("*.npz"):
        before.pop(path)
        path.rename(old / f".{path.name}")
    run, x = otaflsim.load(name, plug_ins=name == "clashing"), data["x_test"][:6]
    if "predict" in expected:
        found = run.embed(x) if name == "metavers" else run.predict(x)
        np.testing.assert_allclose(found, expected["predict"], atol=1e-9)
    if name not in ("heads", "private"):  # which draw batches to adapt
        own = run.personalise(data["x_train"][:24], data["y_train"][:24])
        np.testing.assert_allclose(own(x).detach(), expected["personalise"], atol=1e-9)
    assert run.metrics["round"].tolist() == pd.read_csv(f"{name}/metrics.csv")["round"].tolist()
    assert files(old) == before


@pytest.mark.parametrize("name", [*RUNS, "sweep", "link-only"])
def test_a_folder_tabulates_as_it_did_and_is_left_alone(old, name, tmp_path_factory):
    before = files(old)
    assert_tabulates(name, tmp_path_factory.mktemp("table"))
    assert files(old) == before


@pytest.mark.parametrize("name", SOUND)
def test_a_run_is_extended_by_its_own_config(old, cli, steps, name):
    before = otaflsim.load(name).metrics
    for rounds in (6, 8):
        status, _, error = cli(
            "run", f"{name}/config.toml", f"--set=rounds={rounds}", "--out", name
        )
        assert status == 0, error
    assert steps == list(range(3 if name == "stopped" else 4, 8))
    after = otaflsim.load(name).metrics
    assert after["round"].tolist() == [0, 2, 4, 6, 8]
    pd.testing.assert_frame_equal(after[before.columns][: len(before)], before, check_dtype=False)
    assert (after["channel_uses"].diff().dropna() > 0).all()


@pytest.mark.parametrize("name", POOLED)
def test_a_pooled_accuracy_takes_the_name_that_it_has_today(old, name):
    stored, found = pd.read_csv(f"{name}/metrics.csv"), otaflsim.load(name).metrics
    assert (stored["accuracy"] != stored["accuracy_mean"]).any()
    np.testing.assert_allclose(found["accuracy"], stored["accuracy_mean"])
    np.testing.assert_allclose(found["accuracy_pooled"], stored["accuracy"])
    np.testing.assert_allclose(found["accuracy_majority_pooled"], stored["accuracy_majority"])
    assert found["accuracy_majority"].isna().all()
    if name == "heads":  # its validation score never rose
        np.testing.assert_allclose(found["accuracy_selected"], stored["accuracy_mean"][0])
        np.testing.assert_allclose(found["accuracy_selected_pooled"], stored["accuracy_selected"])


def test_the_refusal_of_a_changed_default_gives_what_continues_the_run(old, cli, steps):
    config = [f"--set={key}={value}" for key, value in STOPPED.items()]
    config += ["--out=stopped"]
    before = files(old)
    status, _, error = cli("run", *config)
    assert status == 2 and files(old) == before
    added = shlex.split(re.search(r"add (--set .*); or", error)[1])
    assert "link.sigma_g=0.001" in added and "allow_copies" not in error
    assert cli("run", *config, *added)[0] == 0
    assert steps == [3, 4, 5]


def test_every_key_that_is_new_or_has_another_default_has_a_row():
    def settings(flat):
        return {key: value for key, value in flat.items() if value not in ({}, "<None>")}

    stored, wrong = json.loads((STORED / "resolved.json").read_text(encoding="utf-8")), set()
    for given, changed, lacking in stored:
        usual = {
            k: v for k, v in stored[0][1].items() if not {k, k.rpartition(".")[0]} & {*lacking}
        }
        then = settings(keys.spelt_out(usual | changed, 2))
        if any(holds(Old(then, 2)) for holds in errata.WRONG_SETTINGS.values()):
            continue
        for config in (given, usual | changed):
            parsed = parse_run(keys.spelt_out(config, 2))
            now = settings(tables.as_text(tables.read(parsed)))
            wrong |= {key for key in then | now if then.get(key) != now.get(key)}
    assert not wrong


def test_a_scheme_of_a_script_is_held_to_what_it_read(old, steps, monkeypatch):
    def extend(gain):
        variables = {"__name__": "__main__"}
        exec(compile(Path("script.txt").read_text(), old / "script.txt", "exec"), variables)
        variables["GAIN"] = gain
        monkeypatch.setattr(sys.modules["__main__"], "Mine", variables["Mine"], raising=False)
        otaflsim.run(read_config("script/config.toml") | {"rounds": 3}, "script")

    with pytest.raises(InputError, match=r"link\.scheme content"):
        extend(2.0)
    extend(1.0)
    assert steps == [2]


def test_a_run_on_data_with_copies_goes_on_only_with_its_old_split(tiny, cli, tmp_path):
    rng = np.random.default_rng(0)
    np.savez("twice.npz", x=np.tile(rng.normal(size=(60, 6)), (2, 1)), y=np.arange(120) % 3)
    config = tiny(data__path="twice.npz", data__partition="iid", link__scheme="ideal", rounds=2)
    otaflsim.run(config | {"data.allow_copies": True}, "run")
    manifest = json.loads(Path("run/manifest.json").read_text()) | {"format": 2}
    del manifest["identity"]["data.allow_copies"]
    Path("run/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"add --set data\.allow_copies=true;"):
        otaflsim.run(config | {"rounds": 4}, "run")


def test_a_run_without_a_folder_finds_its_old_one(old, cli, steps):
    shutil.copytree("stopped", "runs/0123456789ab")
    shutil.copytree("stopped", "runs/a-name-of-the-users")
    assert "runs/0123456789ab" in cli("run", "stopped/config.toml")[1].replace("\\", "/")
    assert steps == [3, 4, 5]


def test_a_sweep_finds_its_points_by_their_settings(old, cli, steps):
    stored = pd.read_csv("sweep/results.csv")
    for number, path in enumerate(sorted(old.glob("sweep/points/*"))):
        path.rename(path.with_name(f"point-{number}"))
    for _ in range(2):
        rows = otaflsim.sweep("sweep/config.toml", "sweep")
        np.testing.assert_allclose(rows["accuracy"], stored["accuracy_mean"])
    assert not steps
    assert cli("sweep", "sweep/config.toml", "--set=rounds=3", "--out=sweep")[0] == 0
    assert steps == [2] * 6 and len(list(old.glob("sweep/points/*"))) == 6


def test_a_link_only_sweep_keeps_its_points(old, cli):
    stored = pd.read_csv("link-only/results.csv")
    assert (
        cli("sweep", "link-only/config.toml", "--set=sweep.seed=[0,1]", "--out=link-only")[0] == 0
    )
    rows = pd.read_csv("link-only/results.csv")
    assert len(rows) == 4 and rows["mse"][rows["seed"] == 0].tolist() == stored["mse"].tolist()


def test_a_sweep_is_not_replaced_in_silence_when_a_default_has_changed(old, cli):
    shutil.copy("link-only/config.toml", "mine.toml")
    before = files(old)
    status, _, error = cli("sweep", "mine.toml", "--out=link-only")
    assert status == 2 and files(old) == before
    added = shlex.split(re.search(r"add (--set .*); or", error)[1])
    assert cli("sweep", "mine.toml", "--out=link-only", *added)[0] == 0
    assert len(list(old.glob("link-only/points/*"))) == 2


def test_a_digital_point_keeps_the_keys_that_it_had(old, cli):
    stored = pd.read_csv("inherited/results.csv")
    shutil.copy("inherited/config.toml", "mine.toml")
    status, _, error = cli("sweep", "mine.toml", "--out=inherited")
    assert status == 2 and re.search(r"link\.pilots.*link\.ris.* --set defaults_of_format=2", error)
    rows = otaflsim.sweep("inherited/config.toml", "inherited")
    assert rows["point"].tolist() == stored["point"].tolist()
    np.testing.assert_allclose(rows["mse"], stored["mse"])


def test_wrong_results_are_shown_and_not_extended(old, cli, steps, monkeypatch, tmp_path_factory):
    reason = "the sum was halved"
    monkeypatch.setitem(errata.WRONG_SETTINGS, reason, lambda old: old.scheme in ("blind", "cotaf"))
    # The reason comes before any refusal of the settings themselves.
    config = old / "attackers" / "config.toml"
    config.write_text(config.read_text().replace("count = 4", "count = -4"))
    before = files(old)
    for command, name in [("run", "attackers"), ("sweep", "sweep")]:
        status, _, error = cli(command, f"{name}/config.toml", "--set=rounds=6", "--out", name)
        assert status == 2 and reason in error
        assert_tabulates(name, tmp_path_factory.mktemp("table"))
    with pytest.raises(InputError, match=reason):
        otaflsim.run(config, "attackers")
    assert otaflsim.load("attackers").predict(np.zeros((2, 4))).shape == (2, 3)
    assert files(old) == before and not steps

    shutil.copytree("sweep/points", "again/points")
    assert set(otaflsim.sweep("sweep/config.toml", "again")["status"]) == {"done"}
    assert steps == [0, 1] * 2


def test_a_plug_ins_field_that_is_now_a_key_is_named(old, cli):
    status, _, error = cli("run", "clashing/config.toml", "--set=rounds=6", "--out=clashing")
    assert status == 2 and "link.power, algorithm.schedule, link.scaling; rename" in error


def test_seeds_of_two_formats_are_averaged(old, cli):
    config = old / "regression" / "config.toml"
    config.write_text(config.read_text().replace('"../values.npz"', f"'{old / 'values.npz'}'"))
    assert cli("run", "regression/config.toml", "--set=seed=1", "--out=second")[0] == 0
    otaflsim.plot(["regression", "second"], x="round", out="both.md")
    assert pd.read_csv("both.csv")["seeds"].tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["plain", "interleaved", "pilots", "surface", "echoes", "spread"])
def test_an_export_decodes(name, cli, monkeypatch):
    folder, expected = STORED / "exports" / name, EXPECTED[f"exports/{name}"]
    out = cli("decode", folder, folder / "received.sigmf-meta")[1]
    assert ("approximate" in out) == (name == "pilots")
    nmse, simulated = map(float, re.search(r"NMSE (\S+) \D+(\S+)\)", out).groups())
    assert nmse == pytest.approx(simulated, rel=0.1 if name == "pilots" else 0.01)
    # That release took the recording's mean for its DC offset, and fitted none.
    monkeypatch.setattr(Timing, "dc", lambda _, indices: np.zeros(indices.shape))
    found, estimate = decode(folder, folder / "received.sigmf-meta"), np.array(expected["estimate"])
    error = np.linalg.norm(found.estimate - estimate) / np.linalg.norm(estimate)
    assert error < (0.1 if name == "pilots" else 1e-3)


def test_an_export_is_planned_from_its_taps_if_the_seed_now_gives_others(old):
    folder = old / "exports" / "plain"
    record = json.loads((folder / "round.json").read_text())
    record["link"]["channel.name"] = "rician"
    (folder / "round.json").write_text(json.dumps(record))
    found = decode(folder, folder / "received.sigmf-meta")
    assert np.corrcoef(found.estimate, EXPECTED["exports/plain"]["estimate"])[0, 1] > 0.9999
    assert "mean gain" in found.approximate


def test_a_run_that_lost_its_models_state_loads_and_is_not_extended(make_clients, exact, tmp_path):
    class Counting(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.passes = 0.0

        def forward(self, x):
            self.passes += self.training
            return super().forward(x) / (1 + self.passes)

    arguments = exact(), tmp_path, Counting().double(), make_clients()
    trained = otaflsim.run(*arguments).model
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format": 2}))
    state = Checkpoint.load(tmp_path / CHECKPOINT, torch.device("cpu"))
    server = state.state.server
    server["buffers"] = server["buffers"][:0]
    state.save(tmp_path / CHECKPOINT)
    loaded = otaflsim.load(tmp_path, model=arguments[2]).model
    assert loaded.weight.equal(trained.weight) and loaded.passes == 0
    with pytest.raises(InputError, match="results were wrong: the state"):
        otaflsim.run(*arguments)


@pytest.mark.parametrize(("name", "cause"), [("scheduled", "step size"), ("private", "sizes")])
def test_a_run_whose_link_was_wrong_is_not_extended(old, cli, steps, name, cause):
    before = files(old)
    status, _, error = cli("run", f"{name}/config.toml", "--set=rounds=6", "--out", name)
    assert status == 2 and re.search(f"results were wrong: .*{cause}", error)
    assert files(old) == before and not steps


@pytest.mark.parametrize(
    ("wrong", "mend"),
    [
        ({"power.tx_dbm": 23}, {"cell.radius_m": 50}),
        ({"scheme": "inversion", "scheduling": "energy-queue"}, {"error_feedback": True}),
        ({"ris.phases": "optimised", "pilots.uses": 4}, {"ris.phases": "random"}),
        ({"privacy.delta": 0.1, "channel.name": "tdl"}, {"channel.name": "rician"}),
        ({"scheme": "digital", "channel.name": "multipath"}, {"channel.taps": 1}),
        ({"scheme": "obda", "compressor.name": "projection"}, {"scheme": "cotaf"}),
        ({"waveform.name": "nr", "waveform.transform_precoding": True}, {"scheme": "ideal"}),
    ],
    ids=str,
)
def test_only_the_wrong_links_are_errata(wrong, mend):
    def why(link):
        identity = {f"link.{key}": value for key, value in link.items()}
        return errata.why_wrong({"format": 2, "kind": "run", "identity": identity, "versions": {}})

    assert why(wrong) and not why(wrong | mend)


def test_a_sweep_over_schemes_and_channels_keeps_every_point(old, cli, steps):
    stored = pd.read_csv("schemes/results.csv")
    status, _, error = cli("sweep", "schemes/config.toml", "--set=rounds=3", "--out=schemes")
    assert status == 0, error
    assert steps == [2] * stored["point"].nunique()
    assert set(pd.read_csv("schemes/results.csv")["point"]) == set(stored["point"])
