"""Step-size schedules. None depends on the run's ``rounds``, so a run can be extended."""

import math
from abc import abstractmethod

from pydantic import Field, PositiveFloat, PositiveInt

from otaflsim.core.family import Component, Family


class Schedule(Component):
    """Multiplies the step size by a factor in each round.

    Its fields are the keys of ``algorithm.schedule``.
    """

    @abstractmethod
    def factor(self, round: int) -> float:
        """Return the factor on the step size in the zero-based ``round`` t."""


class InverseTime(Schedule):
    """The factor in round t is (1 + t/τ)^(−p), the decay that convergence proofs assume."""

    rounds: PositiveFloat = 100.0
    """The time constant τ, in rounds."""
    power: PositiveFloat = 1.0
    """The exponent p."""

    def factor(self, round: int) -> float:
        return math.pow(1 + round / self.rounds, -self.power)


class Step(Schedule):
    """The factor in round t is γ^⌊t/T⌋, so the step size drops every T rounds."""

    rounds: PositiveInt = 100
    """The number T of rounds between two drops."""
    gamma: float = Field(0.5, gt=0, lt=1)
    """The factor γ by which each drop multiplies the step size."""

    def factor(self, round: int) -> float:
        return self.gamma ** (round // self.rounds)


class Cosine(Schedule):
    """The factor falls along half a cosine from 1 to a floor, and stays there from round T on."""

    rounds: PositiveInt = 300
    """The round T in which the factor reaches the floor."""
    floor: float = Field(0.01, gt=0, lt=1)
    """The final factor."""

    def factor(self, round: int) -> float:
        height = (1 + math.cos(math.pi * min(1, round / self.rounds))) / 2
        return self.floor + (1 - self.floor) * height


SCHEDULES: Family[Schedule] = Family(
    "step-size schedule",
    Schedule,
    {
        "inverse-time": "otaflsim.learning.schedules:InverseTime",
        "step": "otaflsim.learning.schedules:Step",
        "cosine": "otaflsim.learning.schedules:Cosine",
    },
)
