"""Algorithms whose step size can follow a schedule."""

from __future__ import annotations

import math
from typing import Annotated, ClassVar

from pydantic import BeforeValidator

from otaflsim.core.errors import InputError
from otaflsim.learning.algorithms.base import Algorithm
from otaflsim.learning.cohort import Task
from otaflsim.learning.schedules import SCHEDULES, Schedule


class Scheduled(Algorithm):
    """An algorithm whose step size can follow a schedule.

    Its methods read a plain step size, because each round runs on a copy of the algorithm that has
    that round's step size.
    """

    scheduled_key: ClassVar[str] = "learning_rate"

    schedule: Annotated[Schedule | None, BeforeValidator(SCHEDULES.build_optional)] = None
    """A schedule that multiplies ``beta`` or ``learning_rate`` by a factor in each round. The
    adaptation before a test ignores it."""

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        step, copies = self.scheduled_key, (in_round(self, t) for t in range(rounds))
        if self.schedule and all(getattr(c, step) == getattr(self, step) for c in copies):
            return {"schedule": f"it never changes {step} in this run; shorten it, or raise rounds"}
        return {}


def in_round(algorithm: Algorithm, round: int) -> Algorithm:
    """Return ``algorithm`` with the step size of the zero-based ``round``."""
    if not isinstance(algorithm, Scheduled) or not (schedule := algorithm.schedule):
        return algorithm
    factor, step = float(schedule.factor(round)), algorithm.scheduled_key
    if not 0 <= factor < math.inf:
        raise InputError(
            f"algorithm.schedule: gives {factor} in round {round}; its factor must be finite, so "
            "give 0 or more"
        )
    return algorithm.model_copy(update={step: factor * getattr(algorithm, step)})
