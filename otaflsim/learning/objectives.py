"""Objectives: the loss that the clients minimise, and the score by which they are tested."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import ClassVar, TypeAlias

from otaflsim.core.errors import InputError
from otaflsim.core.family import Component, Family
from otaflsim.core.lazy import torch

Ratio: TypeAlias = "tuple[torch.Tensor | float, torch.Tensor | float]"
"""A sum over one client's samples, and the count or other sum that it is divided by."""


class Objective(Component):
    """A training loss and a test score. Its fields are the keys of ``[objective]``.

    By default the targets are continuous values [m, ...].
    """

    has_classes: ClassVar[bool] = False
    headline: ClassVar[str] = "test_loss"
    """The name of the column that holds `score`. Validation selects the best round by it."""

    @abstractmethod
    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the real-valued loss [m] of each sample."""

    def metrics(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, Ratio]:
        """Return further result columns, each as (sum, count) over one client's test set."""
        return {}

    def output_size(self, targets: torch.Tensor) -> int:
        """Return the number of outputs that ``[model]`` is built with.

        By default there is one for each real number in a target.
        """
        return math.prod(targets.shape[1:]) * (2 if targets.is_complex() else 1)

    def predictions(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Convert a model's ``outputs`` to the form that `loss` takes.

        Only the shape and type of ``targets`` may be read.
        """
        return outputs

    def score(self, outputs: torch.Tensor, targets: torch.Tensor) -> Ratio:
        """Return one client's `headline` score, as a sum and its divisor."""
        return self.loss(outputs, targets).double().sum(), len(targets)


class Classification(Objective):
    """Classification trains on the cross-entropy of the logits, and is scored by accuracy."""

    has_classes: ClassVar[bool] = True
    headline: ClassVar[str] = "accuracy"

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(outputs, targets, reduction="none")

    def score(self, outputs: torch.Tensor, targets: torch.Tensor) -> Ratio:
        return self.terms(outputs, targets)[0].sum(), len(targets)

    def terms(self, outputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return each sample's part of the sum in `score`."""
        return (outputs.max(1).indices == targets,)


class Regression(Objective):
    """Regression trains on the mean of |ŷ − y|², and is scored by NMSE = Σ|ŷ − y|²/Σ|y|².

    The targets may be real or complex.
    """

    headline: ClassVar[str] = "test_nmse"

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return _power(outputs - targets).flatten(1).mean(1)

    def predictions(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Reshape ``outputs`` to the shape of the targets.

        For complex targets, real outputs are read as all real parts followed by all imaginary
        parts.
        """
        shape, given = targets.shape[1:], outputs.shape[1:]
        if targets.is_complex() and not outputs.is_complex():
            if given == (2 * shape.numel(),):
                return torch.complex(*outputs.chunk(2, 1)).reshape(-1, *shape)
        elif _squeezed(given) in (_squeezed(shape), [shape.numel()]):
            return outputs.reshape(-1, *shape)
        wanted = f"{list(shape)}"
        if targets.is_complex():
            wanted = f"complex {wanted}, or [{2 * shape.numel()}] with the real parts first"
        raise InputError(
            f"model: gives {outputs.dtype} of shape {list(given)} for each sample; "
            f"for these targets it must give {wanted}"
        )

    def score(self, outputs: torch.Tensor, targets: torch.Tensor) -> Ratio:
        errors, powers = self.terms(outputs, targets)
        return errors.sum(), powers.sum()

    def terms(self, outputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return each sample's part of the two sums of `score`."""
        exact = targets.to(torch.promote_types(targets.dtype, torch.float64))
        return tuple(_power(v)[..., None].flatten(1).sum(1) for v in (outputs - exact, exact))


class Mse(Regression):
    """Regression that is scored by the mean squared error itself, and not by the NMSE."""

    headline: ClassVar[str] = "test_loss"

    def score(self, outputs: torch.Tensor, targets: torch.Tensor) -> Ratio:
        return Objective.score(self, outputs, targets)

    def terms(self, outputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.loss(outputs, targets),)


OBJECTIVES: Family[Objective] = Family(
    "learning objective",
    Objective,
    {
        "classification": "otaflsim.learning.objectives:Classification",
        "regression": "otaflsim.learning.objectives:Regression",
        "mse": "otaflsim.learning.objectives:Mse",
    },
)


def merit(headline: str, value: float) -> float:
    """Return the score ``value``, with its sign chosen so that a larger result is better."""
    return value if headline == Classification.headline else -value


def _power(values: torch.Tensor) -> torch.Tensor:
    # abs() has no second derivative at zero.
    return (values * values.conj()).real if values.is_complex() else values.square()


def _squeezed(shape: torch.Size) -> list[int]:
    return [length for length in shape if length != 1]
