"""Checks that a user's objective follows the interface of `Objective`."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from otaflsim.core.errors import InputError
from otaflsim.experiments import participation
from otaflsim.experiments.store.history import STANDARD
from otaflsim.learning.evaluation import NEW, PERSONALISED, TEST_LOSS
from otaflsim.learning.objectives import Classification, Objective, Regression
from otaflsim.links import costs
from otaflsim.protocols import ledger

_TAKEN = {
    *("round", "runaway", "point", "source", "label", "seed", "status", TEST_LOSS),
    *STANDARD,
    *costs.CUMULATIVE,
    *participation.COLUMNS,
    *ledger.COLUMNS,
}
# `plot` and the results give these endings a meaning.
_ENDINGS = NEW, "_sem", "_predicted"


def check_objective(objective: Objective, outputs: Tensor, targets: Tensor) -> None:
    """Check ``objective`` on a model's ``outputs`` and the ``targets`` of a few samples."""
    outputs = _called(objective.predictions, outputs.clone().requires_grad_(), targets)
    with torch.enable_grad():
        loss = _called(objective.loss, outputs, targets)
    if not isinstance(loss, Tensor) or loss.shape != (len(targets),) or loss.is_complex():
        given = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, Tensor) else loss
        raise InputError(
            f"objective: loss gives {given} for {len(targets)} samples; give one real value for "
            'each, as with reduction="none" and a mean over the other axes'
        )
    if not loss.requires_grad:
        raise InputError(
            "objective: loss has no gradient; compute it from the outputs with torch operations"
        )
    outputs = outputs.detach()
    alone = _called(objective.loss, outputs[:1], targets[:1])
    if not torch.allclose(alone, loss[:1], rtol=1e-3, atol=1e-6, equal_nan=True):
        raise InputError(
            "objective: a sample's loss depends on the other samples in the batch, which may "
            "belong to other clients; compute the loss of each row from that row alone"
        )
    _check_ratio("score", _called(objective.score, outputs, targets))
    if objective.headline not in (Classification.headline, Regression.headline, TEST_LOSS):
        _check_name(objective.headline, "")
    metrics = _called(objective.metrics, outputs, targets)
    if not isinstance(metrics, dict):
        raise InputError("objective: metrics must give a dict, as in {'mae': (sum, count)}")
    for name, ratio in metrics.items():
        _check_name(name, objective.headline)
        _check_ratio(f"the metric {name}", ratio)


def _called(method: Callable[[Tensor, Tensor], Any], outputs: Tensor, targets: Tensor) -> Any:
    try:
        return method(outputs, targets)
    except InputError:
        raise
    except Exception as error:  # a user's code can raise anything
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"objective: {method.__name__} fails on outputs {list(outputs.shape)} and targets "
            f"{list(targets.shape)} ({type(error).__name__}: {cause}); make it accept tensors of "
            "these shapes"
        ) from error


def _check_name(name: object, headline: str) -> None:
    beginnings = PERSONALISED, f"{headline}_"
    is_word = isinstance(name, str) and name.isidentifier() and name not in {*_TAKEN, headline}
    if not is_word or str(name).startswith(beginnings) or str(name).endswith(_ENDINGS):
        raise InputError(
            f"objective: {name!r} cannot name a column of the metrics, because it is not an "
            "identifier or already has a meaning; choose another name, such as test_mae"
        )


def _check_ratio(what: str, ratio: object) -> None:
    def is_number(value: object) -> bool:
        if isinstance(value, Tensor):
            return value.numel() == 1 and not value.is_complex()
        return isinstance(value, Real)

    if not (isinstance(ratio, tuple | list) and len(ratio) == 2 and all(map(is_number, ratio))):
        raise InputError(f"objective: {what} must be two real numbers, (sum, count)")
