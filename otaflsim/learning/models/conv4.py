"""The usual network of few-shot learning."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from otaflsim.core.lazy import torch
from otaflsim.learning.models.base import Model, Shape, with_classifier


class Conv4(Model):
    """A CNN with four blocks of 3×3 convolution (64 channels), BatchNorm, pooling and ReLU."""

    pools: int = Field(4, ge=0, le=4)
    """The number of blocks that pool, counted from the first. MetaVers uses 2 on CIFAR-100."""
    init: Literal["torch", "xavier"] = "torch"
    """The initialisation. ``torch`` keeps torch's default. ``xavier`` uses Xavier's for the
    convolutions and draws the BatchNorm scales from U(0, 1), as MetaVers does on miniImageNet."""

    def build(self, shape: Shape, classes: int | None) -> torch.nn.Module:
        nn = torch.nn
        layers: list[torch.nn.Module] = []
        for block, inputs in enumerate([self._image_channels(shape), 64, 64, 64]):
            convolution, norm = nn.Conv2d(inputs, 64, 3, padding=1), nn.BatchNorm2d(64)
            if self.init == "xavier":
                nn.init.xavier_uniform_(convolution.weight)
                nn.init.uniform_(norm.weight)
            pool = [nn.MaxPool2d(2)] if block < self.pools else []
            layers += [convolution, norm, *pool, nn.ReLU()]
        layers.append(nn.Flatten())
        return with_classifier(layers, self._features(layers, shape), classes, relu=False)
