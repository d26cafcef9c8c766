"""A network for samples of any shape."""

from __future__ import annotations

import math
from itertools import pairwise

from pydantic import PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.models.base import Model, Shape, with_classifier


class Mlp(Model):
    """A multilayer perceptron: dense layers with ReLU, applied to flattened samples."""

    hidden: tuple[PositiveInt, ...] = (128,)
    """The widths of the hidden layers. ``[]`` gives a linear classifier."""

    def build(self, shape: Shape, classes: int | None) -> torch.nn.Module:
        widths = [math.prod(shape), *self.hidden]
        layers: list[torch.nn.Module] = [torch.nn.Flatten()]
        for inputs, outputs in pairwise(widths):
            if len(layers) > 1:
                layers.append(torch.nn.ReLU())
            layers.append(torch.nn.Linear(inputs, outputs))
        return with_classifier(layers, widths[-1], classes, relu=bool(self.hidden))
