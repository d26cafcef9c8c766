"""Clients that took no part in training."""

from collections.abc import Sequence
from dataclasses import replace

from otaflsim.data.samples import Samples
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Cohort, State, Task


def with_newcomers(task: Task, train: Sequence[Samples]) -> Task:
    """Return a task for testing only, in which new clients take the ids after the others."""
    return replace(task, train=[*task.train, *train])


def first_visit(
    algorithm: Algorithm, server: State, task: Task, clients: Sequence[int], round: int
) -> list[State]:
    """Let new ``clients`` train for one round, and return their private state, such as a head.

    Their upload is discarded.
    """
    weights, buffers = algorithm.broadcast(server, task, clients), server["buffers"]
    blank: list[State] = [{} for _ in clients]
    visitors = Cohort(task, clients, weights, buffers, blank, task.key.child("first visit"), round)
    kept = algorithm.local(server, visitors).private
    if not algorithm.shares_buffers:
        kept = {"buffers": visitors.buffers} | kept
    kept = {name: values.detach().cpu() for name, values in kept.items()}
    return [{name: values[row] for name, values in kept.items()} for row in range(len(clients))]


def ready_for_test(
    algorithm: Algorithm,
    server: State,
    task: Task,
    clients: Sequence[int],
    round: int,
    private: Sequence[State] | None = None,
) -> Cohort:
    """Return the cohort in which new ``clients`` are tested after ``round`` rounds.

    ``private`` is the result of their `first_visit`, which is run here if it is not given.
    """
    private = private or first_visit(algorithm, server, task, clients, round)
    weights, key = algorithm.broadcast(server, task, clients), task.key.child("evaluation")
    return Cohort(task, clients, weights, server["buffers"], private, key, round)
