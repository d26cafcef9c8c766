"""The clients' processors and batteries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import BadKey, Settings
from otaflsim.learning.cohort import State

Hertz = Annotated[float, Field(ge=1e3, le=1e18)]
_ROUNDING = 1e-9  # a battery that holds five rounds exactly must last for five


class Devices(Settings):
    """The clients' processors and batteries. This table turns the simulated clock on.

    To process n samples, a client spends c = n·``cycles_per_sample`` cycles. At its clock frequency
    f, these take (c/f)·(1 + ``jitter``·X) seconds, with X ~ Exp(1). They cost ``capacitance``·c·f²
    joules.
    """

    cycles_per_sample: float = Field(1e7, gt=0, le=1e18)
    """The processor cycles that one sample's gradient takes. A Hessian-vector product counts as two
    gradients."""
    clock_hz: Hertz | tuple[Hertz, Hertz] = 1e9
    """The clock frequency f in hertz. With ``[low, high]``, each client draws its own frequency
    once, uniformly from that range."""
    jitter: float = Field(0.0, ge=0, le=1e3)
    """The mean of a random exponential delay, as a fraction of the computing time."""
    capacitance: float = Field(1e-28, ge=0, le=1)
    """The processor's switched capacitance, in J·s² for each cycle."""
    battery_joules: PositiveFloat | None = None
    """The energy, in joules, that each client may spend on computing and sending. By default there
    is no limit."""

    def clocks(self, key: Key, population: int) -> np.ndarray:
        """Draw each client's f [population], in hertz."""
        low, high = self.clock_hz if isinstance(self.clock_hz, tuple) else [self.clock_hz] * 2
        return key.child("clocks").numpy().uniform(low, high, population)

    def work(
        self, key: Key, step: int, clients: Sequence[int], samples: np.ndarray, hertz: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the seconds [n] and joules [n] that ``clients`` take for their ``samples`` [n]."""
        cycles = samples * self.cycles_per_sample
        signed = Draws(key.child("jitter"), range(step, step + 1), clients).symmetric(1)
        delays = -np.log((signed.numpy().ravel() + 1) / 2)
        return cycles / hertz * (1 + self.jitter * delays), self.capacitance * cycles * hertz**2

    def charged(self, population: int) -> State:
        """Return the state of full `Batteries`, which is empty if there is no limit."""
        if not self.battery_joules:
            return {}
        left = torch.full([population], self.battery_joules, dtype=torch.float64)
        return {"left": left, "needed": torch.zeros_like(left)}

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if isinstance(self.clock_hz, tuple) and self.clock_hz[0] > self.clock_hz[1]:
            raise BadKey("clock_hz", "is [low, high]; give the lower frequency first")
        return self


class Batteries:
    """A copy of the clients' battery charge, which one round draws on.

    With an empty ``state`` the batteries are unlimited.
    """

    def __init__(self, state: State, population: int) -> None:
        self.is_limited = bool(state)
        self.left = state["left"].numpy().copy() if state else np.full(population, np.inf)
        """The joules [population] that are left. An upload that has begun is always finished, so an
        entry may fall below 0."""
        self._needed = state["needed"].numpy().copy() if state else np.zeros(population)

    @property
    def alive(self) -> np.ndarray:
        """Whether each client [population] has the energy to repeat its latest computation.

        The others have dropped out of the run.
        """
        return (self.left > 0) & (self.left >= self._needed * (1 - _ROUNDING))

    def pay(self, clients: list[int], joules: np.ndarray) -> np.ndarray:
        """Deduct the energy of computing from ``clients``, and return which had enough [n]."""
        self._needed[clients] = joules
        able = self.alive[clients]
        self.left[clients] -= joules * able
        return able

    @property
    def state(self) -> State:
        entries = {"left": self.left, "needed": self._needed} if self.is_limited else {}
        return {name: torch.from_numpy(values) for name, values in entries.items()}
