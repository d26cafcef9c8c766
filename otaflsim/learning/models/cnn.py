"""The default network of the OTA-FOMAML experiments."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.models.base import Model, Shape, with_classifier


class Cnn(Model):
    """A CNN with two blocks of 5×5 convolution, pooling, norm and ReLU, then two dense layers."""

    norm: Literal["group", "batch", "none"] = "group"
    """The normalisation layer. ``group`` is GroupNorm with one group and no affine terms, and
    ``batch`` is BatchNorm. With ``none``, FOMAML's shared model often falls back to chance accuracy
    (a runaway)."""
    channels: tuple[PositiveInt, PositiveInt] = (16, 32)
    """The numbers of output channels of the two convolutions."""
    hidden: PositiveInt = 128
    """The width of the first dense layer."""
    padding: int = Field(0, ge=0, le=4)
    """The number of zeros added on each side of a convolution's input. With 2, the output has the
    size of the input."""

    def build(self, shape: Shape, classes: int | None) -> torch.nn.Module:
        nn = torch.nn
        layers: list[torch.nn.Module] = []
        inputs = self._image_channels(shape)
        for outputs in self.channels:
            layers += [nn.Conv2d(inputs, outputs, 5, padding=self.padding), nn.MaxPool2d(2)]
            if self.norm == "group":
                layers.append(nn.GroupNorm(1, outputs, affine=False))
            elif self.norm == "batch":
                layers.append(nn.BatchNorm2d(outputs))
            layers.append(nn.ReLU())
            inputs = outputs
        layers += [nn.Flatten(), nn.Linear(self._features(layers, shape), self.hidden)]
        return with_classifier(layers, self.hidden, classes)
