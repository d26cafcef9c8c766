"""Server optimisers, as functions from state to state so that a checkpoint holds them whole."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from otaflsim.core.family import Component, Family
from otaflsim.core.lazy import torch
from otaflsim.core.settings import BadKey
from otaflsim.learning.cohort import State

Decay = Annotated[float, Field(ge=0, lt=1)]

_ONE_ROUND = "a single round has no earlier gradient to remember; raise rounds"


def clip(gradient: torch.Tensor, norm: float) -> torch.Tensor:
    """Clip each vector of ``gradient`` [..., d] to the length ``norm`` if it is longer."""
    return gradient * (norm / gradient.norm(dim=-1, keepdim=True).clamp(min=norm))


class Optimizer(Component):
    """Turns the received gradient into a change of the shared weights."""

    def step(self, server: State, gradient: torch.Tensor, rate: float, round: int) -> State:
        """Return ``server`` after the step of size ``rate`` in the zero-based ``round``."""
        direction, memory = self.direction(server, gradient, round)
        return {**server, **memory, "weights": server["weights"].sub(direction, alpha=rate)}

    @abstractmethod
    def direction(
        self, server: State, gradient: torch.Tensor, round: int
    ) -> tuple[torch.Tensor, State]:
        """Return the direction [d] to step against, and the optimiser's new state.

        The entries of that state are stored in ``server`` for the next round.
        """

    def ineffective_keys(self, rounds: int) -> dict[str, str]:
        """Return the keys that have no effect in so short a run, as the algorithm's method does.

        Each key begins with ``optimizer.``.
        """
        return {}


class Sgd(Optimizer):
    """The server takes a plain gradient step, with optional momentum."""

    momentum: Decay | None = None
    """The momentum, as in torch's SGD. By default there is none."""

    def direction(
        self, server: State, gradient: torch.Tensor, round: int
    ) -> tuple[torch.Tensor, State]:
        if not self.momentum:
            return gradient, {}
        velocity = gradient.add(server.get("first_moment", 0), alpha=self.momentum)
        return velocity, {"first_moment": velocity}

    def ineffective_keys(self, rounds: int) -> dict[str, str]:
        return {"optimizer.momentum": _ONE_ROUND} if self.momentum and rounds == 1 else {}


def _moving_average(server: State, name: str, value: torch.Tensor, decay: float) -> torch.Tensor:
    return (1 - decay) * value + (decay * server[name] if name in server else 0)


class Adam(Optimizer):
    """The server runs Adam with bias correction, and keeps its moments from round to round."""

    beta1: Decay = 0.9
    """The decay rate β₁ of the first moment."""
    beta2: Decay = 0.999
    """The decay rate β₂ of the second moment."""
    epsilon: PositiveFloat = 1e-8
    """The constant ε that is added to the square root of the second moment."""

    def direction(
        self, server: State, gradient: torch.Tensor, round: int
    ) -> tuple[torch.Tensor, State]:
        first = _moving_average(server, "first_moment", gradient, self.beta1)
        second = _moving_average(server, "second_moment", gradient.square(), self.beta2)
        scale = (second / (1 - self.beta2 ** (round + 1))).sqrt() + self.epsilon
        direction = first / (1 - self.beta1 ** (round + 1)) / scale
        return direction, {"first_moment": first, "second_moment": second}

    def ineffective_keys(self, rounds: int) -> dict[str, str]:
        decays = ("optimizer.beta1", "optimizer.beta2")  # which the bias correction cancels
        return dict.fromkeys(decays, _ONE_ROUND) if rounds == 1 else {}


class Adota(Optimizer):
    """The server takes an adaptive step that suits heavy-tailed interference, after ADOTA-FL.

    From the gradient g it updates the momentum D ← β₁D + (1−β₁)g. Under the ``adagrad`` rule v ← v
    + |D|^α, and under the ``adam`` rule v ← β₂v + (1−β₂)|D|^α. The direction of the step is D/(v +
    ε)^(1/α).
    """

    rule: Literal["adagrad", "adam"] = "adagrad"
    """The rule by which v accumulates: a sum (``adagrad``) or a moving average (``adam``)."""
    tail_index: float = Field(2.0, gt=0, le=2)
    """The exponent α. Set it to the tail index of the interference."""
    beta1: Decay = 0.9
    """The decay rate β₁ of the momentum D."""
    beta2: Decay | None = None
    """The decay rate β₂ of v under the ``adam`` rule. Default: 0.99."""
    epsilon: PositiveFloat = 1e-8
    """The constant ε that is added to v."""

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if self.rule == "adagrad" and self.beta2 is not None:
            raise BadKey("beta2", 'only rule = "adam" takes it; set that rule, or remove the key')
        return self

    def direction(
        self, server: State, gradient: torch.Tensor, round: int
    ) -> tuple[torch.Tensor, State]:
        momentum = _moving_average(server, "first_moment", gradient, self.beta1)
        power = momentum.abs() ** self.tail_index
        if self.rule == "adagrad":
            moment = power + server.get("tail_moment", 0)
        else:
            decay = 0.99 if self.beta2 is None else self.beta2
            moment = _moving_average(server, "tail_moment", power, decay)
        direction = momentum / (moment + self.epsilon) ** (1 / self.tail_index)
        return direction, {"first_moment": momentum, "tail_moment": moment}


OPTIMIZERS: Family[Optimizer] = Family(
    "server optimizer",
    Optimizer,
    {"sgd": f"{__name__}:Sgd", "adam": f"{__name__}:Adam", "adota": f"{__name__}:Adota"},
)
AnyOptimizer = Annotated[Optimizer, BeforeValidator(OPTIMIZERS.build)]


def builder_with_default(name: str, **defaults: float) -> Callable[[object], Optimizer]:
    """Return a builder like ``OPTIMIZERS.build`` with another default optimiser and settings."""

    def build(value: object) -> Optimizer:
        table = {"name": value} if isinstance(value, str) else value
        if isinstance(table, Mapping):
            given = {str(key).lower(): entry for key, entry in table.items()}
            if str(given.get("name", name)).lower() == name:
                missing = {k: v for k, v in {"name": name, **defaults}.items() if k not in given}
                value = {**missing, **table}
        return OPTIMIZERS.build(value)

    return build
