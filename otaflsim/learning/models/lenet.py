"""The network of the standard personalised-learning benchmarks."""

from __future__ import annotations

from pydantic import PositiveInt

from otaflsim.core.lazy import torch
from otaflsim.learning.models.base import Model, Shape, with_classifier


class LeNet(Model):
    """LeNet has two 5×5 convolutions with pooling, then dense layers of widths 120 and 84."""

    projection: PositiveInt | None = None
    """The width of a further dense layer, which follows a ReLU. pFedGP's embedding uses 84. By
    default there is none."""

    def build(self, shape: Shape, classes: int | None) -> torch.nn.Module:
        nn = torch.nn
        # Pooling commutes with ReLU, and pooling first leaves ReLU a quarter of the work.
        layers = [nn.Conv2d(self._image_channels(shape), 16, 5), nn.MaxPool2d(2), nn.ReLU()]
        layers += [nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()]
        layers += [nn.Linear(self._features(layers, shape), 120), nn.ReLU(), nn.Linear(120, 84)]
        if self.projection:
            layers += [nn.ReLU(), nn.Linear(84, self.projection)]
        return with_classifier(layers, self.projection or 84, classes)
