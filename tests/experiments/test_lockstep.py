"""A sweep's points in lockstep, against their separate runs."""

import random
import shutil
import warnings
from types import SimpleNamespace

import pandas as pd
import pytest

import otaflsim
from otaflsim.core.errors import SimulationWarning
from otaflsim.experiments import dense_route, trainer
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.sweeps.jobs import teams
from otaflsim.experiments.sweeps.sweeping import Sweep
from otaflsim.experiments.tables import flatten
from otaflsim.experiments.trainer import Trainer
from otaflsim.learning.dense.work import DenseWork

AXES = {"algorithm.alpha": [0.05, 0.2], "link.sigma_g": [0.001, 0.1]}


@pytest.fixture
def together(monkeypatch):
    """How many runs took part in each computation of uploads, and in each shared transmission."""
    counts, uploads, send = {"runs": [], "links": []}, DenseWork.uploads, dense_route.send_together

    def counted(self, runs, *others):
        counts["runs"].append(len(runs))
        return uploads(self, runs, *others)

    monkeypatch.setattr(DenseWork, "uploads", counted)
    monkeypatch.setattr(
        dense_route, "send_together", lambda *c: counts["links"].append(len(c[0])) or send(*c)
    )
    return counts


def config(tiny, sweep, **changes):
    return tiny(dtype="float64", algorithm__batch_size=5, **changes) | {"sweep": sweep}


def numbers(rows):
    return rows.drop(columns="train_seconds").reset_index(drop=True)


def assert_as_separate_runs(out):
    folders = sorted((out / "points").iterdir())
    assert len(folders) > 1
    for folder in folders:
        with warnings.catch_warnings(action="ignore"):
            alone = otaflsim.run(folder / "config.toml")
        stored = Folder(folder)
        assert (alone.status, alone.message) == tuple(
            map(stored.manifest().get, ("status", "message"))
        )
        assert alone.assumed == stored.manifest()["assumed"]
        tables = numbers(stored.metrics()), numbers(alone.metrics)
        pd.testing.assert_frame_equal(*tables, rtol=1e-8, check_dtype=False)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"algorithm__name": "maml", "clients_per_round": 4, "chunk_size": 3},
        {"algorithm__name": "fedsgd", "link__fidelity": "symbol", "model__hidden": [40, 41]},
        {"model__hidden": [], "data__validation_fraction": 0.2, "link__waveform": "rrc"},
    ],
    ids=str,
)
def test_points_share_their_work_and_equal_their_separate_runs(tiny, tmp_path, together, changes):
    otaflsim.sweep(config(tiny, AXES, **changes), tmp_path)
    assert set(together["runs"]) == {4} and together["links"] == [4] * 6
    assert_as_separate_runs(tmp_path)


def test_any_links_go_in_lockstep(tiny, tmp_path, together):
    links = [{"scheme": name} for name in ("ideal", "digital", "full-power", "blind")]
    links += [
        {"scheme": s, "snr_db": snr} for snr in (0, 9) for s in ("inversion", "cotaf", "analog")
    ]
    links += [{"sigma_g": 0.1}, {"compressor": "rand-k"}, {"pilots": {}}, {"channel": {"mu_h": 2}}]
    cases = [{"label": str(number), "link": link} for number, link in enumerate(links)]
    with warnings.catch_warnings(action="ignore", category=SimulationWarning):
        otaflsim.sweep(config(tiny, {"cases": cases}, rounds=3), tmp_path)
    assert set(together["runs"]) == {len(links)} and set(together["links"]) == {2}
    assert_as_separate_runs(tmp_path)


def test_points_whose_scheduler_picks_other_clients_get_their_own(tiny, tmp_path, together):
    keys = {"link__scheduling": "best-norm", "clients_per_round": 2}
    otaflsim.sweep(config(tiny, {"algorithm.beta": [0.01, 0.5, 2]}, **keys), tmp_path)
    assert set(together["runs"]) == {1, 3}
    assert_as_separate_runs(tmp_path)


@pytest.mark.parametrize("key", ["algorithm.beta", "algorithm.alpha"])
def test_a_point_that_diverges_leaves_the_others_unharmed(tiny, tmp_path, key):
    with pytest.warns(SimulationWarning) as caught:
        rows = otaflsim.sweep(config(tiny, {key: [0.01, 1e200, 0.1]}), tmp_path)
    assert list(rows.groupby(key)["status"].first()) == ["done", "done", "diverged"]
    assert all("1e+200" in str(warning.message) for warning in caught)
    assert_as_separate_runs(tmp_path)


def test_points_may_end_at_different_rounds(tiny, tmp_path):
    cases = [
        {"label": f"{b}", "rounds": r, "algorithm.beta": b} for r, b in ((3, 1), (7, 0.1), (4, 2))
    ]
    table = {k: v for k, v in config(tiny, {"cases": cases}).items() if k != "rounds"}
    otaflsim.sweep(table, tmp_path)
    assert_as_separate_runs(tmp_path)


def test_a_sweep_that_is_killed_anywhere_resumes_to_the_unbroken_result(
    tiny, tmp_path, monkeypatch
):
    table, step, write = config(tiny, AXES), Trainer.step, Folder.write_table
    unbroken = otaflsim.sweep(table, tmp_path / "unbroken")
    # A copy of the folder at some instant is what a kill at that instant leaves.
    rng, copies = random.Random(0), []

    def copying(call):
        def after_copy(*arguments):
            if rng.random() < 0.12:
                copies.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(copies))))
            return call(*arguments)

        return after_copy

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", copying(step))
        patch.setattr(Folder, "write_table", copying(write))
        otaflsim.sweep(table, tmp_path / "live")
    rounds = [{Folder(p).manifest()["round"] for p in (c / "points").iterdir()} for c in copies]
    assert any(len(own) > 1 for own in rounds)
    for copy in copies:
        resumed = otaflsim.sweep(table, copy)
        pd.testing.assert_frame_equal(numbers(resumed), numbers(unbroken), rtol=1e-9)


def test_ctrl_c_saves_every_point_and_each_resumes_alone(tiny, tmp_path, monkeypatch):
    table, step, calls = config(tiny, AXES), Trainer.step, iter(range(99))

    def interrupted(*arguments):
        if next(calls) == 14:
            raise KeyboardInterrupt
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", interrupted)
        otaflsim.sweep(table, tmp_path)
    folders = sorted((tmp_path / "points").iterdir())
    assert sorted(Folder(folder).manifest()["round"] for folder in folders) == [3, 3, 4, 4]
    for folder in folders:
        otaflsim.run(folder / "config.toml", folder)
    assert_as_separate_runs(tmp_path)


def test_teams_share_data_seed_and_model_and_fit_the_workers_and_the_memory(
    tiny, tmp_path, monkeypatch
):
    def sizes(axes, workers=1, **changes):
        jobs = Sweep(flatten(config(tiny, axes, **changes)), tmp_path).jobs
        return sorted(map(len, teams(jobs, workers)))

    assert sizes(AXES | {"seed": [0, 1], "algorithm.inner_steps": [1, 2]}) == [4] * 4
    assert sizes(AXES, workers=2) == [2, 2] and sizes(AXES, workers=9) == [1] * 4
    assert sizes({"link.snr_db": list(range(18))}) == [9, 9]
    assert sizes({"link.snr_db": [0, 1]}, algorithm__name="fedavg") == [1, 1]
    monkeypatch.setenv("OTAFLSIM_MEMORY_GIB", "0.02")
    assert 1 < max(sizes({"link.snr_db": list(range(8))})) < 8


def test_points_divide_the_time_of_their_shared_work(tiny, tmp_path, monkeypatch):
    clock, uploads = [0], DenseWork.uploads

    def taking_a_minute(*arguments):
        clock[0] += 60
        return uploads(*arguments)

    monkeypatch.setattr(DenseWork, "uploads", taking_a_minute)
    for module in (dense_route, trainer):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    rows = otaflsim.sweep(config(tiny, AXES), tmp_path)
    assert list(rows["train_seconds"]) == list(rows["round"] * 15)


def test_points_go_on_alone_if_their_shared_work_fails(tiny, tmp_path, monkeypatch, together):
    uploads = DenseWork.uploads

    def of_one_run(self, runs, *others):
        computed = uploads(self, runs, *others)
        if len(runs) > 1:
            raise MemoryError
        return computed

    monkeypatch.setattr(DenseWork, "uploads", of_one_run)
    otaflsim.sweep(config(tiny, AXES), tmp_path)
    assert together["runs"] == [4] + [1] * 24
    assert_as_separate_runs(tmp_path)
