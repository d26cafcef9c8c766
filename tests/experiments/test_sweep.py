import gc
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.experiments.hardware import cores
from otaflsim.experiments.sweeps import cluster
from otaflsim.experiments.trainer import Trainer

two_cores = pytest.mark.skipif(cores() < 2, reason="needs two cores")

PLUG_IN = """
import os
from otaflsim.learning.algorithms.fomaml import Fomaml

class Fragile(Fomaml):
    fault: str = "none"

    def update(self, server, received):
        if self.fault == "raise":
            raise RuntimeError("planted")
        if self.fault == "die":
            os._exit(9)
        return super().update(server, received)
"""


@pytest.fixture
def config(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_IN)
    cases = [
        {"label": "Analog"},
        {"label": "Digital, 4 bit", "link": {"scheme": "digital", "bits": 4}},
    ]
    sweep = {"seed": [0, 1], "cases": cases}
    return tiny(threads=1, algorithm__name=f"{tmp_path / 'mine.py'}:Fragile", sweep=sweep)


def assert_same(first, second, rtol=1e-5):
    """Points in lockstep agree to float32's rounding."""
    tables = (table.drop(columns="train_seconds") for table in (first, second))
    pd.testing.assert_frame_equal(*tables, rtol=rtol, atol=0)


def test_a_point_is_the_run_of_its_config(config, tiny, tmp_path):
    results = otaflsim.sweep(config, tmp_path / "out")
    head = ["point", "label", "seed", "link.scheme", "link.bits", "status", "round"]
    assert list(results.columns[:7]) == head
    point = results.query("seed == 1 and `link.bits` == 4")
    alone = otaflsim.run(tiny(seed=1, link={"scheme": "digital", "bits": 4})).metrics
    assert_same(point[alone.columns].reset_index(drop=True), alone)
    assert len(pd.read_csv(tmp_path / "out" / "results.csv")) == len(results) == 16
    assert_same(otaflsim.sweep(tmp_path / "out" / "config.toml", tmp_path / "out"), results, 0)


def test_more_seeds_values_and_rounds_reuse_finished_work(tiny, tmp_path, monkeypatch):
    otaflsim.sweep(tiny(rounds=3, link__snr_db=20, sweep={"seed": [0]}), tmp_path / "out")
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *call: steps.append(1) or step(*call))
    grown = tiny(sweep={"seed": [0, 1], "link.snr_db": [20, 0]})
    results = otaflsim.sweep(grown, tmp_path / "out")
    assert len(steps) == 4 * 6 - 3
    assert_same(results, otaflsim.sweep(grown, tmp_path / "fresh"))
    with pytest.raises(InputError, match=r"algorithm\.beta"):
        otaflsim.sweep(grown | {"algorithm.beta": 0.5}, tmp_path / "out")


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"link.sigma_g": [0.1, -1]}, r"link\.sigma_g: .*point link\.sigma_g=-1"),
        ({"data.clients": [5, 5000]}, "point data.clients=5000"),
        ({"seed": 3}, "an axis is a list"),
        ({"seed": [1, 1]}, "twice"),
        ({"cases": [{"seed": 1}]}, "needs a label"),
        ({"link.sigma_g": [1], "cases": [{"label": "a", "link.snr_db": 1}]}, "keep one"),
        ({"seed": list(range(400)), "rounds": list(range(1, 400))}, "over the limit"),
    ],
)
@pytest.mark.filterwarnings("ignore::otaflsim.SimulationWarning")
def test_every_point_is_checked_before_any_runs(tiny, tmp_path, sweep, message):
    with pytest.raises(InputError, match=message):
        otaflsim.sweep(tiny(sweep=sweep), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_fixed_sigma_g_across_client_counts_is_warned_of(tiny, tmp_path):
    config = tiny(sweep={"data.clients": [3, 6]})
    with pytest.warns(SimulationWarning, match="snr_db"):
        rows = otaflsim.sweep(config | {"link.sigma_g": 0.01}, tmp_path / "out", dry_run=True)
    assert set(rows["status"]) == {"pending"}
    with warnings.catch_warnings(action="error"):
        otaflsim.sweep(config | {"link.snr_db": 10}, tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fault", "workers"), [("raise", 1), pytest.param("die", 2, marks=two_cores)]
)
def test_bad_points_are_recorded_and_the_rest_go_on(config, tmp_path, fault, workers):
    cases = [{"algorithm.fault": fault}, {"algorithm.beta": 1e12}, {}]
    config["sweep"] = {"cases": [{"label": str(i), **case} for i, case in enumerate(cases)]}
    with pytest.warns(SimulationWarning) as caught:
        results = otaflsim.sweep(config, tmp_path / "out", workers=workers)
    assert results.groupby("label")["status"].last().tolist() == ["failed", "diverged", "done"]
    assert ("planted" if fault == "raise" else "died") in str(caught[0].message)


def test_shards_equal_one_worker(config, tmp_path):
    first = otaflsim.sweep(config, tmp_path / "shards", shard=(0, 3))
    assert first.groupby("status")["point"].nunique().to_dict() == {"done": 2, "pending": 2}
    for index in (2, 1):
        sharded = otaflsim.sweep(config, tmp_path / "shards", shard=(index, 3))
    assert_same(sharded, otaflsim.sweep(config, tmp_path / "one"))


@two_cores
def test_two_workers_killed_outright_and_restarted_equal_one(config, tmp_path):
    config, out = config | {"rounds": 40}, tmp_path / "killed"
    (tmp_path / "c.toml").write_text(tomli_w.dumps(config))
    command = [sys.executable, "-m", "otaflsim", "sweep", tmp_path / "c.toml", "--out", out]
    with subprocess.Popen([*command, "--workers", "2"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(out.glob("points/*/checkpoint.safetensors")):
            time.sleep(0.005)
        process.kill()
    assert "pending" in set(otaflsim.sweep(config, out, dry_run=True)["status"])
    assert_same(otaflsim.sweep(config, out, workers=2), otaflsim.sweep(config, tmp_path / "one"))


def test_more_threads_than_cores_are_refused(config, tmp_path):
    with pytest.raises(InputError, match="cores"):
        otaflsim.sweep(config, tmp_path / "out", workers=cores() + 1)


def test_dask_with_a_worker_killed_and_no_shared_files_equals_one_worker(config, tmp_path):
    distributed = pytest.importorskip("distributed")
    config, private = config | {"rounds": 30}, str(tmp_path.parent)

    def forbid_our_files(event, arguments):
        if event == "open" and str(arguments[0]).startswith(private):
            raise PermissionError("this worker shares no disk")

    out, options = tmp_path / "dask", {"host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        client.run(lambda: sys.addaudithook(forbid_our_files))
        killed = []

        def kill_a_busy_worker():
            while not (
                busy := [w for w, tasks in client.processing().items() if "work" in str(tasks)]
            ):
                time.sleep(0.01)
            nanny = next(n for n in local.workers.values() if n.worker_address == busy[0])
            killed.append(nanny.pid)
            os.kill(nanny.pid, signal.SIGKILL)

        killer = threading.Thread(target=kill_a_busy_worker, daemon=True)
        killer.start()
        results = otaflsim.sweep(config, out, scheduler=local.scheduler_address)
        killer.join()
    assert killed
    assert_same(results, otaflsim.sweep(config, tmp_path / "one"))
    assert_same(results, otaflsim.sweep(config, out), 0)


def test_dask_workers_with_many_threads_get_a_team_and_a_gpu_each(tiny, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    both_busy, given, work = threading.Barrier(2, timeout=60), [], cluster._work

    def place(rank, threads):
        given.append((distributed.get_worker().address, rank))
        return {"threads": 1}

    def in_pairs(*arguments):
        both_busy.wait()
        return work(*arguments)

    # The workers are in this process, and find these by name rather than by pickle.
    in_pairs.__module__, in_pairs.__qualname__ = cluster.__name__, "_work"
    monkeypatch.setattr(cluster, "_work", in_pairs)
    monkeypatch.setattr(cluster, "place", place)
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=8, processes=False, **options
    ) as local:
        first, second = sorted(worker.address for worker in local.workers.values())
        config = tiny(rounds=1, sweep={"seed": [0, 1, 2, 3], "link.snr_db": [0, 10]})
        results = otaflsim.sweep(config, tmp_path / "out", scheduler=local.scheduler_address)
    assert set(results["status"]) == {"done"}
    assert Counter(given) == {(first, 0): 2, (second, 1): 2}


def test_dask_workers_are_numbered_on_each_host_and_keep_their_numbers():
    pytest.importorskip("distributed")
    a, b, c, elsewhere = "tcp://one:1", "tcp://one:2", "tcp://one:3", "tcp://two:1"
    ranks = cluster._ranked([a, b, elsewhere], {})
    assert ranks == {a: 0, b: 1, elsewhere: 0}
    assert cluster._ranked([b, c, elsewhere], ranks) == {b: 1, c: 0, elsewhere: 0}


def test_points_leave_no_tensors_behind(tiny, tmp_path):
    def live_tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    otaflsim.sweep(tiny(rounds=1, sweep={"seed": [0]}), tmp_path / "out")
    before = live_tensors()
    otaflsim.sweep(tiny(rounds=1, sweep={"seed": [1, 2, 3]}), tmp_path / "out")
    assert live_tensors() <= before


def test_a_link_only_sweep_meets_eq_13(tmp_path):
    updates = np.random.default_rng(0).standard_normal((5, 64)) + 1
    np.save(tmp_path / "updates.npy", updates)
    config = {"updates.path": tmp_path / "updates.npy", "link.channel.name": "nakagami"}
    axes = {"link.channel.mu_h": [0.5, 1], "link.channel.sigma_h": [0.3], "link.sigma_g": [0, 0.4]}
    results = otaflsim.sweep(config | {"sweep": axes}, tmp_path / "out")
    mu, sigma_h, sigma_g = (results[key] for key in axes)
    bias, spread = (updates.mean(0) ** 2).mean(), (updates**2).mean() / 5
    expected = (mu - 1) ** 2 * bias + sigma_h**2 * spread + sigma_g**2
    np.testing.assert_allclose(results["mse_predicted"], expected, rtol=1e-5)
    assert ((results["mse"] - expected).abs() < 4 * results["mse_sem"]).all()


def test_a_dropped_key_is_refused(tiny, tmp_path):
    schemes = {"link.scheme": ["analog", "inversion"]}
    with pytest.raises(InputError, match=r"link\.sigma_g: .* set link\.snr_db"):
        otaflsim.sweep(tiny(link__sigma_g=1, sweep=schemes), tmp_path, dry_run=True)
    with pytest.raises(InputError, match=r"link\.bits: no point"):
        config = tiny(link={"scheme": "digital", "bits": 3}, sweep=schemes)
        otaflsim.sweep(config, tmp_path, dry_run=True)


STOPPED = """
import os, otaflsim
from otaflsim.experiments.link_study import LinkStudy

measure = LinkStudy.measure
def stop_at_the_third(study):
    if study.seed == 2:
        os.kill(os.getpid(), {signal})
    return measure(study)

LinkStudy.measure = stop_at_the_third
otaflsim.sweep({{"rounds": 2, "updates.size": 8, "sweep.seed": [0, 1, 2, 3]}}, "out")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize(("name", "done"), [("SIGTERM", 2), ("SIGKILL", 1)])
def test_a_stopped_sweep_leaves_a_table_of_its_finished_points(tmp_path, name, done):
    number = int(getattr(signal, name))
    ended = subprocess.run([sys.executable, "-c", STOPPED.format(signal=number)], cwd=tmp_path)
    rows = pd.read_csv(tmp_path / "out" / "results.csv")
    assert ended.returncode == -number
    assert (rows["status"][:done] == "done").all() and rows["mse"][:done].notna().all()
    assert rows["status"][2:].tolist() == ["pending", "pending"]


def test_points_share_a_folder_only_if_they_compute_alike(tiny, tmp_path):
    cases = [{"label": "a"}, {"label": "b"}, {"label": "c", "chunk_size": 1}]
    cases += [{"label": "d", "rounds": 2}, {"label": "e", "link": {"impairments": {}}}]
    config = tiny(link__impairments__csi_error=0.5, sweep={"cases": cases, "seed": np.arange(1)})
    points = otaflsim.sweep(config, tmp_path, dry_run=True)["point"]
    assert points.factorize()[0].tolist() == [0, 0, 1, 2, 3]


def test_a_setting_that_was_unset_makes_another_sweep(tiny, tmp_path):
    otaflsim.sweep(tiny(rounds=1), tmp_path)
    with pytest.raises(InputError, match=r"clients_per_round \(unset there"):
        otaflsim.sweep(tiny(rounds=1, clients_per_round=2), tmp_path)


def test_a_label_is_no_formula_in_the_results_file(tiny, tmp_path):
    results = otaflsim.sweep(tiny(rounds=1, sweep__cases=[{"label": "=1+1"}]), tmp_path)
    assert set(results["label"]) == {"=1+1"}
    assert set(pd.read_csv(tmp_path / "results.csv")["label"]) == {"'=1+1"}
