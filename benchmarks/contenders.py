"""What a contender's own process runs. It reaches otaflsim through the public API alone.

Nothing heavy is imported before `start` has chosen the package and the number of threads.
Each kind of work returns its final score.
"""

import copy
import gc
import os
import pickle
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def start(tree: Path) -> None:
    """Make this process use one thread, and the otaflsim that lies in the folder ``tree``."""
    for library in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    sys.path.insert(0, str(tree))
    import torch

    import otaflsim

    torch.set_num_threads(1)
    if not Path(otaflsim.__file__).is_relative_to(tree):
        raise RuntimeError(f"{otaflsim.__file__} was imported in place of the package in {tree}")


def timed(pickled_work: bytes, rounds: int, device: str) -> tuple[float, float]:
    """Return the work's seconds and its score. The seconds are CPU time, except on a GPU."""
    work = pickle.loads(pickled_work)
    clock = time.process_time if device == "cpu" else time.perf_counter
    with tempfile.TemporaryDirectory() as out:
        gc.collect()
        started = clock()
        score = work(rounds, device, out)
        return clock() - started, score


def training(config: dict, given: dict, rounds: int, device: str, out: str) -> float:
    """One run, or a sweep, whose score is the mean over its points."""
    import otaflsim

    config = config | {"rounds": rounds, "device": device, "threads": 1}
    if "sweep" in config:
        rows = otaflsim.sweep(config, out, **given)
        statuses = set(rows["status"])
    else:
        result = otaflsim.run(config, out, **given)
        rows, statuses = result.metrics, {result.status}
    if statuses != {"done"}:
        raise RuntimeError(f"{config} did not train to the end: {statuses}")
    last = rows[rows["round"] == rounds]
    return float(last["accuracy" if "accuracy" in last else "test_nmse"].mean())


def aggregation(table: dict, updates: Any, rounds: int, device: str, out: str) -> float:
    """A link on its own, scored by its mean NMSE."""
    import otaflsim

    link, updates = otaflsim.make_link(table), updates.to(device)
    return statistics.fmean(link.aggregate(updates, round=round).nmse for round in range(rounds))


def plain_loops(points: list[tuple], rounds: int, device: str, out: str) -> float:
    """The plain loop for each (model, clients, settings), scored by the mean over them."""
    import torch

    from benchmarks.plain import Loop

    torch.manual_seed(0)
    if device != "cpu":  # otaflsim computes in full float32, with deterministic convolutions
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    scores = []
    for model, clients, settings in points:
        placed = [[each.to(device) for each in client] for client in clients]
        train, test = [own[:2] for own in placed], [own[2:] for own in placed]
        scores.append(Loop(copy.deepcopy(model).to(device), train, **settings).run(test, rounds))
    return statistics.fmean(scores)
