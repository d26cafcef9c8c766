"""Executes jobs on this machine: in this process, or in several.

The pools of pebble and loky would save nothing here, as their workers outlive a killed parent.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection

import torch

from otaflsim.core.errors import InputError
from otaflsim.core.settings import Table
from otaflsim.experiments.hardware import choose_device, choose_threads, cores, place
from otaflsim.experiments.store.folder import Folder
from otaflsim.experiments.sweeps.jobs import Job, Monitor, execute, execute_quietly, teams
from otaflsim.experiments.sweeps.points import at_point
from otaflsim.experiments.sweeps.portable import PortableTeam

_DIED = "the worker process died; it may have run out of memory"


def check_machine(jobs: list[Job], workers: int) -> None:
    """Refuse a device that is missing, more threads than cores, and updates that do not fit."""
    for point in (job.point for job in jobs):
        try:
            point.work.check_machine()
        except InputError as error:
            raise at_point(error, point) from None
    for device in {job.point.work.device for job in jobs}:
        choose_device(device)
    threads = max(job.point.work.threads for job in jobs)
    if workers * choose_threads(threads) > cores():
        raise InputError(
            f"workers: {workers} workers with {threads} thread(s) each need more than the "
            f"{cores()} cores here; ask for fewer"
        )


def in_this_process(jobs: list[Job], monitor: Monitor) -> None:
    for team in teams(jobs):
        execute(team, {}, monitor)


def in_processes(jobs: list[Job], monitor: Monitor, workers: int) -> None:
    """Execute ``jobs`` in processes that share the cores and take the GPUs in turn."""
    everyone = [_Worker(place(rank, cores() // workers)) for rank in range(min(workers, len(jobs)))]
    idle, waiting = list(everyone), deque(teams(jobs, workers))
    busy: dict[Future[list[list[str]]], tuple[_Worker, list[Job]]] = {}
    try:
        while waiting or busy:
            while waiting and idle:
                worker, team = idle.pop(), waiting.popleft()
                busy[worker.submit(team)] = worker, team
            for future in wait(busy, timeout=1, return_when=FIRST_COMPLETED).done:
                worker, team = busy.pop(future)
                idle.append(worker)
                try:
                    warned = future.result()
                except BrokenProcessPool:
                    worker.restart()
                    if len(team) > 1:  # each goes on alone, which also needs less memory
                        waiting.extendleft([job] for job in team)
                        continue
                    team[0].record("failed", _DIED)
                    warned = [[]]
                for job, own in zip(team, warned, strict=True):
                    monitor.finished(job, own)
            for job in (job for _, team in busy.values() for job in team):
                monitor.advanced(job, job.rounds_done())
    finally:
        for worker in everyone:
            worker.stop()


class _Worker:
    """One process with a pool of its own, so that a crash costs only the point that caused it."""

    def __init__(self, placement: Table) -> None:
        self._placement = placement
        self._start()

    def submit(self, team: list[Job]) -> Future[list[list[str]]]:
        folders = [job.folder for job in team]
        with _ctrl_c_held():
            return self._pool.submit(_work, PortableTeam.of(team), folders, self._placement)

    def restart(self) -> None:
        self.stop()
        self._start()

    def stop(self) -> None:
        self._lifeline.close()
        self._pool.shutdown()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        watched, self._lifeline = context.Pipe(duplex=False)
        self._pool = ProcessPoolExecutor(1, context, _end_with_parent, (watched,))


@contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """Defer Ctrl-C. A process started in this context never receives it, even while it imports."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_with_parent(lifeline: Connection) -> None:
    """Exit when the parent closes ``lifeline`` or dies, so that no orphan keeps a folder locked."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=watch, daemon=True).start()


def _work(portable: PortableTeam, folders: list[Folder], placement: Table) -> list[list[str]]:
    torch.set_num_threads(placement["threads"])
    try:
        team = portable.unpack(folders)
    except InputError as error:
        raise InputError(f"a worker cannot rebuild the config: {error}") from None
    return execute_quietly(team, placement)
