"""Converts the state of a run's clock and protocol to named tensors, and back."""

from dataclasses import replace
from typing import Any

import torch

from otaflsim.learning.cohort import State
from otaflsim.protocols.state import Broadcast, Job, RunState


def as_tensors(state: RunState) -> State:
    """Return the time, the batteries, the protocol's state and the pending jobs as named tensors.

    The models that those jobs started from are included.
    """
    groups = {"batteries": state.batteries, "memory": state.protocol}
    for (step, cell), version in state.versions.items():
        groups |= {f"server {step} {cell}": version.server, f"record {step} {cell}": version.record}
    numbers = {"time": state.time, "jobs": state.jobs}
    groups["clock"] = {k: torch.tensor(v, dtype=torch.float64) for k, v in numbers.items() if v}
    return {f"{group}/{name}": own for group, each in groups.items() for name, own in each.items()}


def restored(state: RunState, tensors: State) -> RunState:
    """Return ``state`` with what `as_tensors` gave. The models stay on their device."""

    def group(name: str) -> State:
        return groups.get(name, {})

    groups: dict[str, State] = {}
    for name, tensor in tensors.items():
        head, _, entry = name.partition("/")
        groups.setdefault(head, {})[entry] = tensor if head.startswith("server") else tensor.cpu()
    clock: dict[str, Any] = {name: tensor.tolist() for name, tensor in group("clock").items()}
    jobs = tuple(Job(int(row[0]), *row[1:4], *map(int, row[4:])) for row in clock.get("jobs", ()))
    versions = {
        (step, cell): Broadcast(
            group(f"server {step} {cell}"), step, group(f"record {step} {cell}")
        )
        for step, cell in (job.version for job in jobs)
    }
    return replace(
        state,
        time=clock.get("time", 0.0),
        jobs=jobs,
        versions=versions,
        batteries=group("batteries"),
        protocol=group("memory"),
    )
