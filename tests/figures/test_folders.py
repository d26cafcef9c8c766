"""What `plot` learns from manifests: which runs are one experiment, and what sets their noise."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from otaflsim import run, sweep
from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.figures import plot

pytestmark = pytest.mark.filterwarnings("error::otaflsim.SimulationWarning")
FIXED = r"fixed link\.sigma_g.*set link\.snr_db"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folders(tmp_path):
    """Runs a, b, c, ... of (seed, config, identity), which end at accuracies 0.1, 0.2, 0.3, ..."""

    def make(*runs):
        for index, (seed, config, identity) in enumerate(runs):
            path = tmp_path / "abcdef"[index]
            path.mkdir()
            last = (index + 1) / 10
            (path / "metrics.csv").write_text(f"round,accuracy,energy\n0,0,0\n5,{last},1\n")
            manifest = {"status": "done", "identity": {"seed": seed, **identity}}
            (path / "manifest.json").write_text(json.dumps(manifest))
            (path / "config.toml").write_text(f"seed = {seed}\n{config}")
        return list("abcdef"[: len(runs)])

    return make


def tabulated(sources, **options):
    """The keys of the series, and their means."""
    plot(sources, out="t.md", **options)
    table = pd.read_csv("t.csv")
    return table.get("plot_by", [""])[0], list(table["mean"].round(6))


@pytest.mark.parametrize(
    "entry",
    [
        "data checksum",
        "channel checksum",
        "link.scheme",
        "model content",
        "model.activation content",
        "link.scheme module helper content",
    ],
)
def test_runs_that_differ_unseen_are_split_with_a_warning(folders, entry):
    runs = folders(*((seed, "", {entry: kind}) for kind in "xy" for seed in (0, 1)))
    with pytest.warns(SimulationWarning, match=rf"differ in {entry} \(a and c\)") as caught:
        assert tabulated(runs) == ("experiment", [0.15, 0.35])
    assert len(caught) == 1
    assert tabulated(runs, where="experiment=c") == ("", [0.35])


@pytest.mark.parametrize("key", ["link.snr_db", "data.clients"])
def test_they_are_not_joined_in_a_curve(folders, key):
    runs = folders(*((0, f"{key} = {x}", {"data checksum": x > 15}) for x in (5, 10, 20)))
    with pytest.warns(SimulationWarning, match="data checksum"):
        tabulated(runs, x=key)
    assert list(pd.read_csv("t.csv")["experiment"]) == ["a", "a", "c"]


@pytest.mark.parametrize(
    ("key", "entries"),
    [
        ("data.name", ["data checksum"]),
        ("link.scheme", ["link.scheme", "link.scheme content"]),
    ],
)
def test_a_difference_that_the_config_shows_adds_nothing(folders, key, entries):
    identities = {x: dict.fromkeys(entries, f"Mine of file {x}") for x in (1, 2)}
    runs = folders(*((0, f'{key} = "n{x}"\nrounds = {x}', identities[x]) for x in (1, 2)))
    assert tabulated(runs) == (f"rounds|{key}", [0.1, 0.2])
    assert tabulated(runs, x="rounds") == (key, [0.1, 0.2])


def test_old_and_new_folders_of_one_experiment_are_pooled(folders):
    old = {"data checksum": "d", "model checksum": "w", "link.scheduling": "uniform"}
    runs = folders(
        (0, 'link.scheduling = "uniform"', old),
        (1, '[link.scheduling]\nname = "uniform"', old | {"model content": "m"}),
    )
    assert tabulated(runs) == ("", [0.15])


def started(seeds, weights, **entries):
    pairs = zip(seeds, weights, strict=True)
    return [(seed, "", {"model checksum": start, **entries}) for seed, start in pairs]


@pytest.mark.parametrize("weights", ["uvw", "www"])
def test_seeds_may_have_their_own_initial_weights(folders, weights):
    assert tabulated(folders(*started("012", weights, **{"model content": "m"}))) == ("", [0.2])


@pytest.mark.parametrize(
    ("seeds", "weights", "means"), [("012", "vvw", [0.15, 0.3]), ("00", "vw", [0.1, 0.2])]
)
def test_weights_that_the_seeds_do_not_explain_split(folders, seeds, weights, means):
    runs = folders(*started(seeds, weights, **{"model content": "m"}))
    with pytest.warns(SimulationWarning, match="shown apart: they differ in model checksum"):
        assert tabulated(runs) == ("experiment", means)


def test_models_that_cannot_be_told_apart_are_not_pooled(folders):
    runs = folders(*started("01", "vw"))
    with pytest.warns(SimulationWarning, match="shown apart: they differ in model checksum"):
        assert tabulated(runs) == ("experiment", [0.1, 0.2])


def test_real_runs_on_a_rewritten_file_are_split_and_edited_metrics_refused(tmp_path):
    config = {"rounds": 1, "data.path": "d.npz", "data.clients": 2, "data.partition": "iid"}
    model = torch.nn.Linear(3, 2)
    for seed, name in enumerate(["before", "after"]):
        x = np.random.default_rng(seed).normal(size=(40 + seed, 3)).astype("f4")
        np.savez("d.npz", x=x, y=np.arange(len(x)) % 2)
        run(config | {"seed": seed}, name, model=model)
    with pytest.warns(SimulationWarning, match=r"differ in data checksum \(before and after\),"):
        assert tabulated(["before", "after"])[0] == "experiment"

    metrics = tmp_path / "after" / "metrics.csv"
    metrics.write_bytes(metrics.read_bytes().replace(b"\n", b"\r\n"))
    intact = tabulated("after")
    metrics.write_bytes(metrics.read_bytes() + b"\n")
    with pytest.raises(InputError, match="damaged or was edited"):
        plot("after")
    assert tabulated(metrics) == intact


@pytest.mark.parametrize(
    "options", [{"x": "energy"}, {"value": "energy"}, {"x": "energy", "target": 0.05}]
)
def test_energy_at_a_fixed_sigma_g_warns_for_the_runs_shown(folders, options):
    runs = folders(*((0, f"{key} = 1", {key: 1.0}) for key in ("link.sigma_g", "link.snr_db")))
    with pytest.warns(SimulationWarning, match=FIXED):
        tabulated(runs, **options)
    assert tabulated(runs, where="snr_db=1", **options)[1]
    assert tabulated(runs)[1] == [0.1, 0.2]


def test_energy_of_a_sweep_warns_by_its_points_manifests():
    links = [{"scheme": "analog", "sigma_g": 0.01}, {"scheme": "cotaf"}, {"scheme": "ideal"}]
    cases = [{"label": link["scheme"], "link": link} for link in links]
    sweep({"rounds": 2, "updates": {"clients": 3, "size": 8}, "sweep.cases": cases}, "s")
    for source in ("s", "s/results.csv"):
        with pytest.warns(SimulationWarning, match=FIXED):
            tabulated(source, value="energy")
        others = tabulated(source, value="energy", where=["scheme=cotaf", "scheme=ideal"])
        assert len(others[1]) == 2


def test_energy_of_a_table_warns_by_its_column_or_its_attrs(make_run):
    def table(key, values):
        return pd.concat(make_run(0, [0.1, 0.5], {key: value}, energy=[0, 1]) for value in values)

    stated, named = table("link.sigma_g", [0.1, np.nan]), table("rounds", [10, 20])
    named.attrs["fixed_sigma_g"] = [named["point"].iloc[0]]
    for source, others in ((named, "rounds=20"), (stated, "sigma_g=")):
        assert tabulated(source, value="energy", where=others) == ("", [1])
        with pytest.warns(SimulationWarning, match=FIXED):
            tabulated(source, value="energy")
    with pytest.warns(SimulationWarning, match=FIXED):
        tabulated("t.csv")
