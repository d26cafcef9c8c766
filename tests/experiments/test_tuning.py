"""``[tune]``, against choices made with pandas from a plain sweep."""

import json
import random
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.experiments import tables
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.sweeps import tuning
from otaflsim.experiments.sweeps.grids import Grid
from otaflsim.experiments.sweeps.jobs import teams
from otaflsim.experiments.sweeps.points import expand
from otaflsim.experiments.sweeps.sweeping import Sweep
from otaflsim.experiments.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("error::otaflsim.SimulationWarning")

BETA, SCORE = "algorithm.beta", "accuracy_validation"


@pytest.fixture
def tuned(tiny):
    """Makes a sweep whose best step lies above its grid."""

    def config(**changes):
        base = {"rounds": 4, "eval_every": 4, "dtype": "float64", "algorithm__name": "fedsgd"}
        base |= {"sweep": {"seed": [0, 1]}, "tune": {BETA: [0.1, 0.3]}}
        return {key: value for key, value in tiny(**base | changes).items() if value is not None}

    return config


def candidates(out):
    return pd.read_csv(out / "tuning.csv").drop(columns="point")


def scripted(monkeypatch, score):
    """Candidates score ``score(config)``."""
    monkeypatch.setattr(tuning, "validation_score", lambda job: score(job.point.config))


def test_each_seed_takes_its_best_validation_score(tuned, tmp_path):
    rows, tried = otaflsim.sweep(tuned(), tmp_path / "tuned"), candidates(tmp_path / "tuned")
    assert list(tried) == ["label", "seed", BETA, "status", SCORE, "chosen"]
    assert tried[BETA].max() > 0.3
    for seed, own in tried.groupby("seed"):
        axes = {"seed": [seed], BETA: list(own[BETA])}
        config = tuned(tune=None, sweep=axes, data__validation_fraction=0.2)
        last = otaflsim.sweep(config, tmp_path / "plain").query("round == 4")
        np.testing.assert_allclose(own[SCORE], last[SCORE])
        best, shown = last.loc[last[SCORE].idxmax()], rows[rows["seed"] == seed].iloc[-1]
        assert own[BETA].min() < best[BETA] < own[BETA].max()
        assert list(own.query("chosen == 1")[BETA]) == [best[BETA]] == [shown[BETA]]
        assert shown["accuracy"] == best["accuracy"] and shown["point"] == best["point"]
        assert json.loads(shown["tuned"]) == {BETA: sorted(own[BETA])}


def test_no_test_label_changes_a_choice(tuned, blobs, tmp_path):
    arrays = dict(np.load(blobs))
    np.savez(tmp_path / "other.npz", **arrays | {"y_test": (arrays["y_test"] + 1) % 4})
    right = otaflsim.sweep(tuned(), tmp_path / "right")
    wrong = otaflsim.sweep(tuned(data__path=str(tmp_path / "other.npz")), tmp_path / "wrong")
    assert (
        wrong.query("round == 4")["accuracy"] < right.query("round == 4")["accuracy"] - 0.2
    ).all()
    pd.testing.assert_frame_equal(candidates(tmp_path / "right"), candidates(tmp_path / "wrong"))


def test_clients_from_python_are_tuned_without_their_test_labels(make_clients, exact, tmp_path):
    clients, config = make_clients(), exact(rounds=2) | {"model": "mlp", "objective": "regression"}
    clients = [(x, x[:, :1], u, u[:, :1]) for x, _, u, _ in clients]
    config |= {"tune": {BETA: [0.001, 0.03, 3]}}
    rows = otaflsim.sweep(config, tmp_path / "right", clients=clients)
    otaflsim.sweep(config, tmp_path / "wrong", clients=[(*c[:3], -c[3]) for c in clients])
    tried = candidates(tmp_path / "right")
    pd.testing.assert_frame_equal(tried, candidates(tmp_path / "wrong"))
    assert tried["chosen"].idxmax() == tried["test_nmse_validation"].idxmin() == 1
    assert otaflsim.load(tmp_path / "right/points" / rows["point"][0]).status == "done"


def test_a_sweep_that_is_killed_anywhere_makes_the_same_choices(tuned, tmp_path, monkeypatch):
    # A copy of the folder at some instant is what a kill at that instant leaves.
    rng, copies = random.Random(0), []

    def copying(call):
        def after_copy(*arguments):
            if rng.random() < 0.2:
                copies.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(copies))))
            return call(*arguments)

        return after_copy

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", copying(Trainer.step))
        patch.setattr(Folder, "write_table", copying(Folder.write_table))
        unbroken = otaflsim.sweep(tuned(), tmp_path / "live").drop(columns="train_seconds")
    begun = [len(list((copy / "points").iterdir())) for copy in copies]
    assert min(begun) <= 4 < max(begun)
    for copy in copies:
        resumed = otaflsim.sweep(tuned(), copy).drop(columns="train_seconds")
        pd.testing.assert_frame_equal(resumed, unbroken, rtol=1e-9)
        pd.testing.assert_frame_equal(candidates(copy), candidates(tmp_path / "live"))


@pytest.mark.parametrize("count", [2, 3])
def test_shards_make_the_choices_of_one_process(tuned, tmp_path, steps, count):
    otaflsim.sweep(tuned(), tmp_path / "one")
    trained = len(steps)
    first = otaflsim.sweep(tuned(), tmp_path / "shards", shard=(0, count))
    waiting = first[first["status"] == "pending"]
    assert len(waiting) and waiting[BETA].isna().all() and "done" not in set(waiting["status"])
    for index in range(1, count):
        otaflsim.sweep(tuned(), tmp_path / "shards", shard=(index, count))
    assert len(steps) == 2 * trained
    pd.testing.assert_frame_equal(candidates(tmp_path / "shards"), candidates(tmp_path / "one"))


def test_dask_makes_the_choices_of_one_process(tuned, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, processes=False, **options) as local:
        otaflsim.sweep(tuned(), tmp_path / "dask", scheduler=local.scheduler_address)
    otaflsim.sweep(tuned(), tmp_path / "one")
    pd.testing.assert_frame_equal(candidates(tmp_path / "dask"), candidates(tmp_path / "one"))


def test_candidates_train_in_lockstep(tuned, tmp_path):
    assert [len(team) for team in teams(Sweep(tables.read(tuned()), tmp_path).jobs)] == [2, 2]


def test_a_candidate_that_diverges_loses_and_only_all_of_them_fail_the_sweep(tuned, cli, tmp_path):
    def sweep(grid):
        flat = tables.read(tuned(sweep=None, tune={BETA: grid}))
        Folder(tmp_path).write_config(flat)
        return cli("sweep", "config.toml", "--out", "out")[0]

    assert sweep([0.001, 0.3, 1e200]) == 0
    tried = candidates(tmp_path / "out")
    assert list(tried["status"]) == ["done", "done", "diverged"]
    assert list(tried["chosen"]) == [0, 1, 0]
    with pytest.warns(SimulationWarning, match="every candidate diverged"):
        rows = otaflsim.sweep(tuned(sweep=None, tune={BETA: [1e200, 1e201]}), tmp_path / "out")
    assert set(rows["status"]) == {"diverged"} and "accuracy" not in rows
    assert not candidates(tmp_path / "out")["chosen"].any()
    with pytest.raises(InputError, match="failed or diverged"):
        otaflsim.plot(tmp_path / "out", at="round=0", out=tmp_path / "table.md")


def test_nothing_is_chosen_while_a_candidate_has_failed(tuned, tmp_path, monkeypatch):
    step, config = Trainer.step, tuned(sweep=None)

    def failing(trainer, state):
        return 1 / 0 if trainer.parties.algorithm.beta == 0.3 else step(trainer, state)

    with monkeypatch.context() as patch, pytest.warns(SimulationWarning, match="ZeroDivision"):
        patch.setattr(Trainer, "step", failing)
        rows = otaflsim.sweep(config, tmp_path)
    assert list(rows["status"]) == ["failed"] and "accuracy" not in rows
    assert set(otaflsim.sweep(config, tmp_path)["status"]) == {"done"}


@pytest.mark.parametrize(
    ("key", "values", "below", "above"),
    [
        (BETA, (0.001, 0.01, 0.1), [1e-4, 1e-5, 1e-6], [1, 10, 100]),
        (BETA, (0.1, 0.01, 0.03), [0.003, 0.001, 0.0003], [0.3, 1, 3]),
        ("link.threshold", (0, 0.01, 0.1), [-0.01, -0.02, -0.03], [1, 10, 100]),
        ("link.clip_db", (3, 6), [0, -3, -6], [9, 12, 15]),
        ("link.bits", (6, 8, 10), [4, 2, 1], [12, 14, 16]),
        ("algorithm.batch_size", (64, 128), [32, 16, 8], [256, 512, 1024]),
        ("algorithm.gamma", (0.3, 0.4, 0.5), [0.2, 0.1, 0.05], [0.6, 0.7, 0.8]),
        (BETA, (10, 20, 30), [5, 2.5, 1.2], [40, 50, 60]),
        (BETA, (1, 100), [0.01, 1e-4, 1e-6], [1e4, 1e6, 1e8]),
    ],
)
def test_a_grid_goes_on_as_it_is_spaced(key, values, below, above):
    is_whole = key.endswith(("bits", "size"))
    for side, expected in ((-1, below), (1, above)):
        found = [sorted(values)[::side][-1]]
        for step in (1, 2, 3):
            found.append(next(Grid(key, values).beyond(found[-1], side, step, is_whole=is_whole)))
        assert found[1:] == expected


def test_extension_ends_after_three_steps_or_where_the_key_does(tuned, tmp_path, monkeypatch):
    scripted(monkeypatch, lambda config: config.algorithm.beta + config.clients_per_round)
    grids = {BETA: [1e-6, 1e-5], "clients_per_round": [2, 4]}
    with pytest.warns(SimulationWarning, match=r"tune\.algorithm\.beta.*edge") as warned:
        rows = otaflsim.sweep(tuned(sweep=None, tune=grids, rounds=1), tmp_path)
    assert len(warned) == 1
    extended = {BETA: [1e-6, 1e-5, 1e-4, 1e-3, 1e-2], "clients_per_round": [2, 4, 6]}
    assert json.loads(rows["tuned"][0]) == extended and len(candidates(tmp_path)) == 15
    assert (rows[BETA][0], rows["clients_per_round"][0]) == (1e-2, 6)


def test_points_of_other_lengths_keep_their_candidates_apart(tuned, tmp_path, monkeypatch):
    scripted(monkeypatch, lambda config: -abs(np.log(config.algorithm.beta / config.rounds * 10)))
    config = tuned(rounds=None, sweep={"rounds": [3, 1]}, tune={BETA: [0.01, 0.03]})
    for index in (0, 1):
        rows = otaflsim.sweep(config, tmp_path, shard=(index, 2))
    last = rows.groupby("rounds").last()
    assert last["round"].to_dict() == {1: 1, 3: 3} and last[BETA].to_dict() == {1: 0.09, 3: 0.27}


def test_candidates_are_scored_at_the_cost_or_at_their_best_round(tuned, tmp_path):
    def first_candidate(name, **changes):
        out = tmp_path / name
        otaflsim.sweep(tuned(sweep=None, tune={BETA: [1.0]}, **changes), out)
        return candidates(out)[SCORE][0], pd.read_csv(out / "results.csv")

    score, rows = first_candidate("cost", stop_at__channel_uses=1000, rounds=50)
    assert rows["channel_uses"].iloc[-1] > 1000 and score != rows[SCORE].iloc[-1]
    assert score == pytest.approx(np.interp(1000, rows["channel_uses"], rows[SCORE]))
    score, rows = first_candidate("patience", patience=2, eval_every=1, rounds=50)
    assert score == rows[SCORE].max() > rows[SCORE].iloc[-1]


def test_the_keys_type_and_not_the_grids_spelling_keeps_values_whole(tuned, tmp_path, monkeypatch):
    scripted(monkeypatch, lambda config: -abs(np.log(config.algorithm.beta / 0.1)))
    rows = otaflsim.sweep(tuned(sweep=None, tune={BETA: [1, 10]}, rounds=1), tmp_path)
    assert rows[BETA][0] == 0.1 and json.loads(rows["tuned"][0]) == {BETA: [0.01, 0.1, 1, 10]}


def test_a_loser_that_ran_out_of_rounds_is_warned_of_at_every_start(tuned, tmp_path, monkeypatch):
    scripted(monkeypatch, lambda config: config.link.scheme == "digital")
    config = tuned(sweep=None, tune={"link.scheme": ["analog", "digital"]}, rounds=2)
    for _ in range(2):
        with pytest.warns(SimulationWarning, match=r"scheme=analog: stop_at.*raise rounds"):
            otaflsim.sweep(config | {"stop_at.channel_uses": 1000}, tmp_path)
    assert list(candidates(tmp_path)["out_of_rounds"]) == [1, 0]


@pytest.mark.parametrize(
    ("grid", "fixed", "words"),
    [
        (
            {"link.scheme": ["analog", "inversion"]},
            {"link.scheme": "inversion", "link.threshold": 0.3},
            "analog and channel inversion",
        ),
        (
            {"link.compressor": [False, {"name": "rand-k", "fraction": 0.5}]},
            {"link.compressor": {"name": "rand-k", "fraction": 0.2}},
            r"false.*rand-k, fraction = 0\.5",
        ),
    ],
)
def test_seeds_that_choose_other_parts_stay_one_series(
    tuned, tmp_path, monkeypatch, grid, fixed, words
):
    def score(config):
        return bool(config.link.compressor or config.link.scheme != "analog") == config.seed % 2

    scripted(monkeypatch, score)
    cases = [{"label": "Best", "tune": grid}, {"label": "Fixed", **fixed}]
    config = tuned(tune=None, sweep={"seed": [0, 1], "cases": cases}, rounds=1)
    rows = otaflsim.sweep(config, tmp_path / "out").query("round == 1 and label == 'Best'")
    assert rows[next(iter(grid))].nunique() == 2
    text = otaflsim.plot(tmp_path / "out", kind="bars", out=tmp_path / "table.md")
    shown = pd.read_csv(tmp_path / "table.csv")
    assert list(shown["seeds"]) == [2, 2] and re.search(f"(?i)For Best, .*{words}", text)
    assert shown["mean"][0] == pytest.approx(rows["accuracy"].mean())


def test_seeds_that_patience_ends_apart_give_their_selected_score(tuned, tmp_path):
    config = tuned(tune={BETA: [1.0]}, patience=1, eval_every=1, rounds=50)
    last = otaflsim.sweep(config, tmp_path / "out").groupby("seed").last()
    assert last["round"].nunique() == 2
    with pytest.raises(InputError, match="--value accuracy_selected"):
        otaflsim.plot(tmp_path / "out", kind="bars", out=tmp_path / "t.md")
    otaflsim.plot(tmp_path / "out", kind="bars", value="accuracy_selected", out=tmp_path / "t.md")
    assert pd.read_csv(tmp_path / "t.csv")["mean"][0] == pytest.approx(
        last["accuracy_selected"].mean()
    )


def test_two_commands_give_paired_intervals_at_equal_energy(tuned, cli, tmp_path):
    schemes, energy = ["analog", "full-power", "optimal-power"], 5e-8
    axes = {"seed": [0, 1, 2], "link.scheme": schemes}
    config = tuned(sweep=axes, tune={BETA: [0.01, 0.5, 1, 100]}, link__power={"tx_dbm": 0})
    Folder(tmp_path).write_config(tables.read(config | {"rounds": 99, "stop_at.energy": energy}))
    assert cli("sweep", "config.toml", "--out", "out")[0] == 0
    options = "--at", f"energy={energy}", "--versus", "scheme=analog"
    assert cli("plot", "out", *options, "--out", "table.tex")[0] == 0
    text, rows = (tmp_path / "table.tex").read_text("utf-8"), pd.read_csv("out/results.csv")
    assert "50 nJ" in text and "tuned over" in text and rows[BETA].nunique() > 1
    runs = rows.groupby(["link.scheme", "seed"])
    assert runs["round"].max().nunique() > 1
    at = runs[["energy", "accuracy"]].apply(lambda run: np.interp(energy, *run.T.to_numpy()))
    shown = pd.read_csv("table.csv").dropna(subset="mean").set_index("link.scheme")
    for scheme in schemes[1:]:
        interval = stats.ttest_rel(at[scheme], at["analog"]).confidence_interval()
        assert list(shown.loc[scheme, ["low", "high"]]) == pytest.approx(interval)


def test_a_case_adds_replaces_fixes_or_drops_a_grid_and_all_hold_out_alike(tuned):
    cases = [
        {"label": "inherits"},
        {"label": "adds", "link.compressor": "rand-k", "tune": {"link.compressor.fraction": [0.1]}},
        {"label": "replaces", "tune": {BETA: [5]}},
        {"label": "fixes", BETA: 7},
        {"label": "drops", "tune": False},
        {"label": "names", "tune": {BETA: False, "algorithm.optimizer": ["sgd", "adam"]}},
    ]
    points = expand(tables.read(tuned(sweep={"cases": cases})))
    assert [(point.label, *point.choice) for point in points] == [
        *[("inherits", 0.1), ("inherits", 0.3), ("adds", 0.1, 0.1), ("adds", 0.3, 0.1)],
        *[("replaces", 5), ("fixes",), ("drops",), ("names", "sgd"), ("names", "adam")],
    ]
    assert {point.config.data.validation_fraction for point in points} == {0.2}
    [own, _] = expand(tables.read(tuned(sweep=None, data__validation_fraction=0.3)))
    assert own.config.data.validation_fraction == 0.3


def test_only_the_sweeps_own_table_of_candidates_is_replaced_or_removed(tuned, tmp_path):
    keys, table = {"data__validation_fraction": 0.2, "rounds": 1}, tmp_path / "tuning.csv"
    plain, tuning = tuned(tune=None, sweep={BETA: [1]}, **keys), tuned(tune={BETA: [1]}, **keys)
    otaflsim.sweep(tuning, tmp_path)
    otaflsim.sweep(plain, tmp_path)
    assert not table.exists()
    table.write_text("mine")
    otaflsim.sweep(plain, tmp_path)
    with pytest.raises(InputError, match=r"tuning\.csv"):
        otaflsim.sweep(tuning, tmp_path)
    assert table.read_text() == "mine"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sweep": {BETA: [1, 2]}}, r"algorithm\.beta.*tuned.*axis"),
        ({"sweep": {"link.snr_db": [0]}, "tune": {"link.sigma_g": [1]}}, r"sigma_g.*tuned.*axis"),
        ({"tune": {BETA: []}}, r"tune\.algorithm\.beta.*list"),
        ({"tune": {BETA: 0.1}}, r"tune\.algorithm\.beta.*list"),
        ({"tune": {}}, "tune.*table"),
        ({"tune": {BETA: [0.1, 0.1]}}, r"beta=0\.1.*twice"),
        ({"tune": {BETA: [0.1, -1]}}, r"algorithm\.beta.*beta=-1"),
        ({"tune": {"algorithm.bet": [1]}}, "did you mean 'beta'"),
        ({"sweep": None, "tune": {"seed": [0, 1]}}, r"tune\.seed"),
        ({"tune": {"rounds": [1, 2]}}, r"tune\.rounds.*patience"),
        ({"tune": {"data.clients": [4, 5]}}, r"tune\.data\.clients.*comparable"),
        ({"tune": {"data": [{"clients": 4}]}}, r"tune\.data\.clients.*comparable"),
        ({"data__validation_fraction": 0}, r"data\.validation_fraction"),
        ({"sweep": {"cases": [{"label": "a", BETA: 1}]}}, r"tune\.algorithm\.beta.*every case"),
        ({"patience": 2, "stop_at__energy": 1}, "patience.*stop_at"),
        (
            {"sweep": {"cases": [{"label": "a"}]}, "tune": {"link.bits": [2]}},
            r'"link\.bits" = false',
        ),
        ({"updates": {"size": 8}}, "tune.*updates"),
        ({"tune": {BETA: list(range(1, 400)), "algorithm.alpha": list(range(400))}}, "limit"),
    ],
)
def test_bad_grids_are_refused_before_anything_is_written(tuned, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        otaflsim.sweep(tuned(**changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_run_and_set_do_not_ignore_a_grid(tuned, cli, tmp_path):
    Folder(tmp_path).write_config(tables.read(tuned(sweep=None)))
    status, _, error = cli("run", "config.toml")
    assert status == 2 and "tune" in error and "otaflsim sweep" in error
    status, _, error = cli("sweep", "config.toml", "--out", "out", "--set", f"{BETA}=1")
    assert status == 2 and f"tune.{BETA}" in error
    options = "--out", "out", "--dry-run", "--set", f"tune.{BETA}=[1,2,3]"
    assert "3 valid points" in cli("sweep", "config.toml", *options)[1]
