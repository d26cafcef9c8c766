"""Checks on a few samples that a model suits the data and the objective."""

from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import UninitializedBuffer, is_lazy

from otaflsim.core.errors import InputError, warn
from otaflsim.core.family import is_built_in
from otaflsim.core.keys import Key
from otaflsim.core.transfer import in_precision
from otaflsim.data import Federation
from otaflsim.data.encoding import kind_of
from otaflsim.experiments.config import Config
from otaflsim.experiments.model_writes import check_weights
from otaflsim.experiments.objective_checks import check_objective
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import Task
from otaflsim.learning.engine.copies import copied
from otaflsim.learning.engine.looped import seeded_globally
from otaflsim.learning.engine.modules import outputs_of, placed, sharing_frozen
from otaflsim.learning.models.base import seeded
from otaflsim.learning.objectives import Objective

_SAMPLES = 2


class _Fails(InputError):
    """The forward pass raised an error."""


def materialised(module: nn.Module, x: Tensor, key: Key) -> nn.Module:
    """Return ``module``, or a copy whose lazy layers have been initialised on the batch ``x``."""
    if not isinstance(module, nn.Module):
        raise InputError(f"model: expected an nn.Module, got {type(module).__name__}")
    if not _lazy(module):
        return module
    make: Any = UninitializedBuffer  # its stubs lack dtype
    blank = {id(b): make(dtype=b.dtype) for b in module.buffers() if is_lazy(b)}
    module = copied(module, blank).cpu()  # torch cannot copy a lazy buffer
    modes = [layer.training for layer in module.modules()]
    x = in_precision(x.cpu(), next(module.parameters(), x).dtype.to_real())
    with seeded(key):
        _outputs(module.eval(), x, _fails_on(x), own_draws=False)
    for layer, mode in zip(module.modules(), modes, strict=False):
        layer.training = mode
    for name in _lazy(module):
        raise InputError(f"model: forward never calls the lazy layer of {name}; remove the layer")
    return module


def check_model(config: Config, federation: Federation, module: nn.Module) -> None:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(
            "model: the model has no trainable parameters; set requires_grad=True on at least one"
        )
    scripted = (layer for layer in module.modules() if isinstance(layer, torch.jit.ScriptModule))
    if any(p.requires_grad for layer in scripted for p in layer.parameters()):
        raise InputError(
            "model: a TorchScript module holds trainable weights, which is not supported; give "
            "the plain nn.Module"
        )
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    if not all(norm.track_running_stats for norm in norms):
        if federation.validation or federation.novel_validation:
            raise InputError(
                "model: BatchNorm without running statistics would let the test inputs sway the "
                "validation score; set track_running_stats=True, or use no validation data"
            )
        warn(
            "model: BatchNorm without running statistics normalises the test inputs by the "
            "statistics of the test batch, so the accuracy is transductive; set "
            "track_running_stats=True"
        )

    dtype, objective = getattr(torch, config.dtype), config.objective
    probe, largest = placed(module, "cpu", dtype).eval(), max(federation.train, key=len)
    if probe is None:
        raise InputError("model: its train() returns nothing; end it with `return self`")
    x, y = (in_precision(values[:_SAMPLES].cpu(), dtype) for values in (largest.x, largest.y))
    if config.has_own_model:
        check_weights(module, x, dtype)
    outputs = _outputs(probe, x, _fails_on(x))
    if kind_of(x) == "integer":
        _check_tokens(probe, federation)
    if objective.has_classes:
        _check_scores(outputs, len(x), 1 if config.algorithm.embeds else federation.classes)
    elif outputs.shape[:1] != x.shape[:1]:
        raise InputError(f"{_gives(outputs, len(x))}; it must give a row for each")
    if is_built_in(objective):
        objective.predictions(outputs, y)
    else:
        check_objective(objective, outputs, y)
    if objective.has_classes and config.has_own_model and not config.algorithm.embeds:
        _refuse_softmax(objective, probe, x, y)
        with suppress(_Fails):  # the later audit of the model explains such a failure
            _refuse_softmax(objective, probe.train(), x, y)


def check_batch_norm(algorithm: Algorithm, task: Task, module: nn.Module) -> None:
    """Refuse a batch of one sample, if it leaves a BatchNorm layer with a single value."""
    if not any(isinstance(layer, _BatchNorm) for layer in module.modules()):
        return
    causes = {
        "algorithm.batch_size or a client's data": min(
            algorithm.samples_per_pass(task), *map(len, task.train)
        ),
        "algorithm.adapt_samples": getattr(algorithm, "adapt_samples", None),
    }
    for cause in (cause for cause, samples in causes.items() if samples == 1):
        problem = f"{cause} is one sample, too few for BatchNorm"
        _outputs(copied(module).train(), task.train[0].x[:1], problem)


def _check_scores(outputs: Tensor, samples: int, needed: int) -> None:
    if outputs.ndim != 2 or len(outputs) != samples or outputs.shape[1] < needed:
        raise InputError(f"{_gives(outputs, samples)}; it must give [samples, {needed} or more]")
    if not outputs.is_floating_point():
        raise InputError(
            f"model: gives {outputs.dtype} outputs, but the loss needs real logits; for complex "
            "outputs, return their .abs()"
        )


def _refuse_softmax(objective: Objective, module: nn.Module, x: Tensor, y: Tensor) -> None:
    """Refuse a model that outputs probabilities to a loss that applies its own softmax.

    Such a loss is recognised because adding a constant to all outputs does not change it.
    """
    outputs = _outputs(module, x, _fails_on(x))
    if outputs.ndim != 2 or outputs.shape[1] == 1 or not outputs.is_floating_point():
        return
    if outputs.max() > 0 and _are_probabilities(outputs) and _stays_bounded(module, x):
        given, shifted = (objective.predictions(outputs + c, y) for c in (0, 1))
        if torch.allclose(objective.loss(given, y), objective.loss(shifted, y), rtol=1e-4):
            raise InputError(
                "model: gives probabilities, to which the loss would apply a second softmax; "
                "remove the final softmax or sigmoid, in training and in evaluation"
            )


def _are_probabilities(outputs: Tensor) -> bool:
    """Return whether the outputs lie in [0, 1], allowing for a small added constant."""
    return not ((outputs < 0) | (outputs > 1.01)).any()


def _stays_bounded(module: nn.Module, x: Tensor) -> bool:
    """Return whether the outputs stay in [0, 1] when the weights are perturbed.

    Logits may start in that range, but they leave it once the weights move.
    """
    for step in (1, -1, 30, -30, 1000, -1000):
        moved, draws = sharing_frozen(module), Key(0).torch(x.device)
        for weight in (p.detach() for p in moved.parameters() if p.requires_grad):
            noise = torch.randn(weight.shape, generator=draws)
            weight += step * max(0.1, float(weight.abs().mean())) * noise
        with suppress(_Fails):
            if not _are_probabilities(_outputs(moved, x, "")):
                return False
    return True


def _check_tokens(module: nn.Module, federation: Federation) -> None:
    """Check that the model accepts the samples with the lowest and the highest token id."""
    parts = federation.train, federation.test, federation.new_train, federation.new_test
    inputs = [s.x for part in (*parts, federation.validation or []) for s in part if len(s)]
    for extreme in (max, min):
        x = extreme(inputs, key=lambda x: extreme(int(x.min()), int(x.max())))
        token = extreme(int(x.min()), int(x.max()))
        row = int((x == token).nonzero()[0, 0])
        _outputs(module, x[[row, row]].cpu(), f"model: fails on an input that holds {token}")


def _outputs(module: nn.Module, x: Tensor, problem: str, *, own_draws: bool = True) -> Tensor:
    try:
        with torch.no_grad(), seeded_globally(Key(0), x.device) if own_draws else nullcontext():
            return outputs_of(module(x.clone()))
    except InputError:
        raise
    except (RuntimeError, ValueError, AttributeError, IndexError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise _Fails(f"{problem}: {cause}{_token_remedy(module, x, error)}") from error


def _token_remedy(module: nn.Module, x: Tensor, error: Exception) -> str:
    if not any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules()):
        return ""
    if x.is_floating_point():
        return '; for token ids, set data.scaling = "tokens", or give clients= as .long() tensors'
    is_outside = isinstance(error, IndexError)
    return "; number the tokens from 0, and give the embedding a row for each" * is_outside


def _gives(outputs: Tensor, samples: int) -> str:
    return f"model: gives shape {list(outputs.shape)} for {samples} samples"


def _fails_on(x: Tensor) -> str:
    return f"model: fails on a batch of shape {list(x.shape)}"


def _lazy(module: nn.Module) -> list[str]:
    tensors = *module.named_parameters(), *module.named_buffers()
    return [name for name, tensor in tensors if is_lazy(tensor)]
