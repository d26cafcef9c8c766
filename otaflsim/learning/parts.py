"""The parts of a model that algorithms treat differently: its head, body and norm layers."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch

if TYPE_CHECKING:
    from otaflsim.learning.engine import Engine


def layers(engine: Engine) -> list[str]:
    """The names of the modules that hold trainable weights, in the model's order."""
    return list(dict.fromkeys(_layer(name) for name in engine.layout))


def top(engine: Engine, count: int, key: str) -> torch.Tensor:
    """A mask [d] of the last ``count`` layers. ``key`` is the setting that asked for them."""
    names = layers(engine)
    if count >= len(names):
        raise InputError(f"{key}: the model has only {len(names)} layers, so none would be left")
    return _mask(engine, names[-count:])


def batch_norms(engine: Engine) -> torch.Tensor:
    """A mask [d] of the layers that keep running statistics."""
    return _mask(engine, {_layer(name) for name in engine.buffer_layout})


class Features:
    """A classifier cut before its last dense layer, whose inputs are the features."""

    def __init__(self, engine: Engine, sample: torch.Tensor) -> None:
        """``sample`` is a batch on which the cut is checked."""
        whole, body = (engine.module_with(engine.weights(), engine.buffers()).eval() for _ in "ab")
        name = layers(engine)[-1]
        head = whole.get_submodule(name)
        fits = bool(name) and isinstance(head, torch.nn.Linear) and len(layers(engine)) > 1
        if fits:
            body.set_submodule(name, torch.nn.Identity())
            features, logits = body(sample), whole(sample)
            fits = features.shape[1:] == (head.in_features,) and head(features).allclose(logits)
        if not fits or not all(parameter.requires_grad for parameter in head.parameters()):
            raise InputError("model: this algorithm needs one that ends in a trainable nn.Linear")
        self.body = engine.part(body)
        self.size: int = features.shape[1]
        self._outputs: int = logits.shape[1]

    def logits(self, weights: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        """The head of one client's ``weights`` [d], applied to features ``z`` [m, size]."""
        head = weights[self.body.size :]
        matrix, bias = head.tensor_split([self._outputs * self.size])
        return torch.nn.functional.linear(
            z, matrix.view(-1, self.size), bias if len(bias) else None
        )


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _mask(engine: Engine, chosen: Collection[str]) -> torch.Tensor:
    mask = torch.zeros(engine.size, dtype=torch.bool, device=engine.device)
    for name, place in engine.layout.items():
        mask[place] = _layer(name) in chosen
    return mask
