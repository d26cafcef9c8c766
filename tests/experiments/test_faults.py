"""Kills, full disks, Ctrl-C, damage and rivals. The reference is always an unbroken run."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import tomli_w
import torch

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.core.files import write_text
from otaflsim.experiments import record
from otaflsim.experiments.hardware import cores
from otaflsim.experiments.store.checkpoint import CHECKPOINT, Checkpoint, load_tensors
from otaflsim.experiments.store.folder import MANIFEST, METRICS, RESULTS, Folder
from otaflsim.experiments.store.history import History
from otaflsim.experiments.trainer import Trainer

DITTO = {"algorithm": {"name": "ditto", "local_steps": 1}, "clients_per_round": 2, "threads": 1}
METAVERS = {
    "algorithm": {"name": "metavers", "shots": 2, "warmup_rounds": 3, "margin_window": 4},
    "data__validation_fraction": 0.2,
}
REMEMBERING = {
    "link": {
        "scheme": "inversion",
        "scheduling": "energy-queue",
        "compressor": {"name": "rand-k", "fraction": 0.3},
        "error_feedback": True,
        "scaling": "first-round",
    },
    "clients_per_round": 3,
}
SEEDS = {"sweep": {"seed": [0, 1]}}
# As text, since the other process cannot import this module.
SAVING_OFTEN = """
from otaflsim.experiments import record
record.LEAST_SECONDS = 0
function(*arguments)
"""


@pytest.fixture(autouse=True)
def quick_figure(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr("otaflsim.figures.run_summary", lambda _, path: write_text(path, ""))


@pytest.fixture(scope="module")
def start():
    """Starts a function in a process that is forked after the imports, and ends it at the last."""
    context, started = multiprocessing.get_context("forkserver"), []
    heavy = ["pytest", "otaflsim.experiments.sweeps.sweeping", "otaflsim.data.readers"]
    context.set_forkserver_preload([*heavy, "otaflsim.figures.summary"])

    def call(function, *arguments):
        scope = {"function": function, "arguments": arguments}
        started.append(context.Process(target=exec, args=(SAVING_OFTEN, scope)))
        started[-1].start()
        return started[-1]

    yield call
    for process in started:
        process.kill()


@pytest.fixture
def command(cli, tmp_path):
    """Runs or sweeps a config on the command line: (status, stderr)."""

    def call(config, out):
        (tmp_path / "c.toml").write_text(tomli_w.dumps(config))
        status, _, error = cli("sweep" if "sweep" in config else "run", "c.toml", "--out", out)
        return status, error

    return call


def content(folder):
    """Every file below ``folder`` but the locks, less timings and pictures."""
    found = {}
    for path in (p for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"):
        value = None
        if path.suffix == ".csv":
            value = pd.read_csv(path).drop(columns="train_seconds", errors="ignore").to_csv()
        elif path.suffix == ".safetensors":
            tensors = load_tensors(path, torch.device("cpu"))
            value = {k: v.tolist() for k, v in tensors.items() if k != "history"}
        elif path.suffix == ".json":
            value = json.loads(path.read_text()) | {"metrics_sha256": None}
        found[path.relative_to(folder).as_posix()] = value
    return found


def before_each_write(monkeypatch, action):
    """Call ``action`` with the count of earlier writes, when a file is written but not in place."""
    count = itertools.count()
    monkeypatch.setattr(os, "fsync", lambda _: action(next(count)))


def kill_after(process, out, reached, rng):
    while process.is_alive() and Folder(out).manifest().get("round", -1) < reached:
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.02))
    process.kill()
    process.join()
    assert process.exitcode in (-signal.SIGKILL, 0)


def count_steps(monkeypatch):
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *call: steps.append(call[-1].round) or step(*call))
    return steps


@pytest.mark.parametrize(
    ("changes", "kills"),
    [(DITTO, 12), (METAVERS, 4), ({"link__channel__correlation": 0.9}, 4), (REMEMBERING, 8)],
)
def test_kills_at_random_moments_each_resume_to_the_unbroken_result(
    tiny, start, tmp_path, changes, kills
):
    config, rng, unfinished = tiny(rounds=16, eval_every=3, **changes), random.Random(8), 0
    otaflsim.run(config, tmp_path / "whole")
    for out in (tmp_path / str(index) for index in range(kills)):
        process, reached = start(otaflsim.run, config, out), rng.randrange(12)
        kill_after(process, out, reached, rng)
        unfinished += Folder(out).manifest()["status"] == "running"
        otaflsim.run(config, out)
        assert content(out) == content(tmp_path / "whole")
    assert unfinished >= kills / 2


def test_a_links_state_survives_kills_at_any_chunk_size(tiny, start, tmp_path):
    config = tiny(rounds=40, eval_every=3, dtype="float64", **REMEMBERING)
    whole, rng, out = otaflsim.run(config), random.Random(3), tmp_path / "killed"
    for chunk_size, reached in ((1, 3), (2, 12), (6, 21)):
        process = start(otaflsim.run, config | {"chunk_size": chunk_size}, out)
        kill_after(process, out, reached, rng)
    resumed = otaflsim.run(config | {"chunk_size": 3}, out)
    tables = (result.metrics.drop(columns="train_seconds") for result in (resumed, whole))
    pd.testing.assert_frame_equal(*tables, rtol=1e-9, atol=0)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    assert whole.metrics["participation"].nunique() > 2


@pytest.mark.parametrize("sweep", [{}, SEEDS], ids=["run", "sweep"])
def test_a_kill_within_any_write_loses_nothing(tiny, command, tmp_path, monkeypatch, sweep):
    config = tiny(rounds=1 if sweep else 3, **DITTO, **sweep)
    with monkeypatch.context() as patch:
        before_each_write(patch, lambda n: shutil.copytree("whole", f"killed/{n}"))
        assert command(config, "whole")[0] == 0
    killed, steps = list((tmp_path / "killed").iterdir()), count_steps(monkeypatch)
    assert len(killed) > 15
    for out in killed:
        (scratch,) = out.rglob(".partial-*")
        os.truncate(scratch, scratch.stat().st_size // 2)
        saved = [Checkpoint.load(path, torch.device("cpu")) for path in out.rglob(CHECKPOINT)]
        steps.clear()
        assert command(config, out)[0] == 0
        assert content(out) == content("whole")
        assert len(steps) + sum(past.history.round for past in saved) == (2 if sweep else 3)


@pytest.mark.parametrize("sweep", [{}, {"sweep": {"seed": [0]}}], ids=["run", "sweep"])
def test_a_disk_that_fills_at_any_write_is_named_and_loses_nothing(
    tiny, command, monkeypatch, sweep
):
    config, writes = tiny(rounds=1 if sweep else 3, **DITTO, **sweep), []
    with monkeypatch.context() as patch:
        before_each_write(patch, writes.append)
        command(config, "whole")
    assert len(writes) > 15
    for room in writes:

        def write(count, room=room):
            if count >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            before_each_write(patch, write)
            status, error = command(config, f"full{room}")
        message = error.splitlines()[-1]
        assert status == 1 and message.startswith(f"error: full{room}/")
        assert "No space left on device" in message and ".partial" not in message
        assert not list(Path(f"full{room}").rglob(".partial-*"))
        assert command(config, f"full{room}")[0] == 0
        assert content(f"full{room}") == content("whole")


def test_a_point_too_large_for_the_disk_fails_aloud_and_is_tried_again(tiny, tmp_path, monkeypatch):
    def refuse(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.warns(SimulationWarning, match="No space left"):
        patch.setattr(Path, "write_bytes", refuse)
        assert set(otaflsim.sweep(tiny(**SEEDS), tmp_path / "out")["status"]) == {"failed"}
    for name in ("out", "whole"):
        otaflsim.sweep(tiny(**SEEDS), tmp_path / name)
    assert content(tmp_path / "out") == content(tmp_path / "whole")


@pytest.mark.parametrize("sweep", [{}, {"sweep": {"seed": [0]}}], ids=["run", "sweep"])
@pytest.mark.parametrize(
    ("owner", "method", "calls", "repeated"),
    [
        (Trainer, "step", 3, [3, 4, 5]),
        (Trainer, "evaluate", 1, [4, 5]),
        # Here the state is half changed, so the last checkpoint must stand.
        (History, "add_round", 3, [0, 1, 2, 3, 4, 5]),
        (History, "add_row", 1, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_ctrl_c_keeps_the_finished_rounds(
    tiny, command, monkeypatch, sweep, owner, method, calls, repeated
):
    config, count = tiny(eval_every=4, **DITTO, **sweep), itertools.count()
    original = getattr(owner, method)

    def interrupted(*arguments, **keywords):
        if next(count) == calls:
            raise KeyboardInterrupt
        return original(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, interrupted)
        status, error = command(config, "out")
    assert status == 130 and "interrupted" in error and "same command" in error
    command(config, "whole")
    steps = count_steps(monkeypatch)
    assert command(config, "out")[0] == 0
    assert steps == repeated
    assert content("out") == content("whole")


@pytest.mark.skipif(cores() < 2, reason="needs two cores")
def test_ctrl_c_while_workers_start_prints_no_traceback(tiny, tmp_path):
    (tmp_path / "c.toml").write_text(tomli_w.dumps(tiny(rounds=10**6, **DITTO, **SEEDS)))
    line = [sys.executable, "-m", "otaflsim", "sweep", "c.toml", "--out", "out", "--workers", "2"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A job in the background of a shell inherits that Ctrl-C is ignored.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(line, **options) as process:
        try:
            assert "0 of 2 points" in process.stderr.readline()
            time.sleep(0.5)
            os.killpg(process.pid, signal.SIGINT)  # a terminal signals the workers too
            error = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "interrupted" in error and "Traceback" not in error
    assert set(pd.read_csv(tmp_path / "out" / RESULTS)["status"]) == {"pending"}


@pytest.mark.parametrize("pattern", [CHECKPOINT, "private/*"])
def test_a_flipped_bit_or_a_cut_anywhere_in_a_saved_state_is_noticed(tiny, tmp_path, pattern):
    otaflsim.run(tiny(rounds=1, **DITTO), tmp_path)
    path = min(tmp_path.glob(pattern))
    whole = path.read_bytes()
    places = range(0, len(whole), 7 if pattern == CHECKPOINT else 1)
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places]
    for damaged in [*flipped, *(whole[:i] for i in places[::16])]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load_tensors(path, torch.device("cpu"))


@pytest.mark.usefixtures("recwarn")
@pytest.mark.parametrize("pattern", [CHECKPOINT, "private/*"])
def test_a_damaged_state_is_named_and_either_remedy_works(tiny, command, pattern):
    config = tiny(**DITTO)
    command(config, "whole")
    for remedy in ("restore", "delete"):
        command(config | {"rounds": 3}, remedy)
        path, rows = min(Path(remedy).glob(pattern)), Path(remedy, METRICS).read_bytes()
        whole = path.read_bytes()
        path.write_bytes(whole[:-1])
        status, error = command(config, remedy)
        assert status == 2 and error.splitlines()[-1].startswith(f"error: {path} is damaged")
        assert Path(remedy, METRICS).read_bytes() == rows
        path.write_bytes(whole) if remedy == "restore" else Path(remedy, CHECKPOINT).unlink()
        assert command(config, remedy)[0] == 0
        assert content(remedy) == content("whole")


def test_a_lost_checkpoint_is_warned_of(tiny, tmp_path):
    otaflsim.run(tiny(), tmp_path)
    (tmp_path / CHECKPOINT).unlink()
    with pytest.warns(SimulationWarning, match="trained afresh"):
        otaflsim.run(tiny(), tmp_path)


@pytest.mark.usefixtures("recwarn")
@pytest.mark.parametrize("changes", [{}, SEEDS, SEEDS | {"algorithm__beta": 1e12}])
def test_damaged_metrics_never_reach_the_results(tiny, command, changes):
    config = tiny(**changes)
    usual, before = command(config, "out")[0], content("out")
    path = min(Path("out").rglob(METRICS))
    whole = path.read_text()
    for damaged in ("", whole[:-1].rpartition("\n")[0] + "\n", whole.replace("0.", "1.", 1)):
        path.write_text(damaged)
        status, error = command(config, "out")
        assert status == 2 and f"{path} is damaged" in error
    path.write_text(whole, newline="\r\n")
    assert command(config, "out")[0] == usual
    path.unlink()
    assert command(config, "out")[0] == usual
    assert content("out") == before


def test_a_damaged_manifest_is_named(tiny, command):
    command(tiny(), "out")
    path = Path("out", MANIFEST)
    whole = json.loads(path.read_text())
    needed = ("format", "kind", "status", "round", "rounds", "versions", "identity")
    wrong = [whole | {name: "x"} for name in needed]
    wrong += [{key: whole[key] for key in whole if key != name} for name in needed]
    for text in ("", "[]", "null", json.dumps(whole)[:-9], *map(json.dumps, wrong)):
        path.write_text(text)
        status, error = command(tiny(), "out")
        assert status == 2 and error.startswith(f"error: {path} is damaged")


def test_a_sweep_survives_the_loss_of_its_own_files(tiny, command, monkeypatch):
    command(tiny(**SEEDS), "out")
    before, steps = content("out"), count_steps(monkeypatch)
    Path("out", MANIFEST).write_text("{")
    assert "move points/" in command(tiny(**SEEDS), "out")[1]
    Path("new").mkdir()
    shutil.move("out/points", "new")
    assert command(tiny(**SEEDS), "new")[0] == 0
    assert content("new") == before and not steps


def test_a_second_process_is_refused_until_the_first_has_died(tiny, start, command, tmp_path):
    config, out = tiny(rounds=10**6, eval_every=10**6), tmp_path / "out"
    first = start(otaflsim.run, config, out)
    while first.is_alive() and not (out / METRICS).exists():
        time.sleep(0.005)
    status, error = command(config, out)
    assert status == 2 and "another process is writing" in error and first.is_alive()
    first.kill()
    first.join()
    assert command(config | {"rounds": 2}, out)[0] == 0


def test_two_processes_on_one_sweep_give_the_result_of_one(tiny, start, tmp_path):
    config = tiny(**DITTO, **SEEDS)
    both = [start(otaflsim.sweep, config, tmp_path / "both") for _ in range(2)]
    otaflsim.sweep(config, tmp_path / "one")
    for process in both:
        process.join()
        assert process.exitcode == 0
    assert content(tmp_path / "both") == content(tmp_path / "one")


def test_saves_are_a_second_apart_and_none_is_forgotten(tiny, tmp_path, monkeypatch):
    clock, saved, step = [10.0], [], Trainer.step

    def slow(*arguments):
        clock[0] += 0.3
        return step(*arguments)

    monkeypatch.setattr(record, "LEAST_SECONDS", 1)
    monkeypatch.setattr(record, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Trainer, "step", slow)
    monkeypatch.setattr(Checkpoint, "save", lambda self, _: saved.append(self.history.round))
    otaflsim.run(tiny(rounds=10, eval_every=3), tmp_path)
    assert saved == [0, 4, 8, 10]


def test_a_killed_sweep_in_lockstep_resumes_to_the_unbroken_result(tiny, start, tmp_path):
    axes = {"algorithm.beta": [0.03, 0.1], "link.snr_db": [0, 20]}
    config, rng = tiny(rounds=30, eval_every=3, dtype="float64", sweep=axes), random.Random(1)
    whole, out = otaflsim.sweep(config, tmp_path / "whole"), tmp_path / "killed"
    for reached in (3, 9, 18):
        point = out / "points" / rng.choice(list(whole["point"]))
        kill_after(start(otaflsim.sweep, config, out), point, reached, rng)
    assert Folder(point).manifest()["status"] == "running"
    tables = (t.drop(columns="train_seconds") for t in (otaflsim.sweep(config, out), whole))
    pd.testing.assert_frame_equal(*tables, rtol=1e-9, atol=0)
