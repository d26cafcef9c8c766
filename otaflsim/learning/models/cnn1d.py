"""A network for signals, such as radio I/Q samples."""

from __future__ import annotations

from pydantic import Field, PositiveInt

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.learning.models.base import Model, Shape, with_classifier


class Cnn1d(Model):
    """A CNN for signals, with 1-D convolution blocks, a mean over time and two dense layers.

    Each block is a convolution, pooling, a norm and a ReLU.
    """

    channels: tuple[PositiveInt, ...] = Field((32, 32, 64, 64), min_length=1)
    """The number of output channels of each block. Each block halves the signal's length."""
    hidden: PositiveInt = 128
    """The width of the first dense layer."""

    def build(self, shape: Shape, classes: int | None) -> torch.nn.Module:
        shortest = 2 ** len(self.channels)
        if len(shape) != 2 or shape[1] < shortest:
            raise InputError(
                f"model.name: cnn1d takes signals [channels, {shortest} or more], but the samples "
                f'have shape {list(shape)}; set data.shape, or use model.name = "mlp"'
            )
        nn = torch.nn
        layers: list[torch.nn.Module] = []
        for inputs, outputs in zip((shape[0], *self.channels), self.channels, strict=False):
            layers += [nn.Conv1d(inputs, outputs, 5, padding=2), nn.MaxPool1d(2)]
            layers += [nn.GroupNorm(1, outputs, affine=False), nn.ReLU()]
        layers += [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(self.channels[-1], self.hidden)]
        return with_classifier(layers, self.hidden, classes)
