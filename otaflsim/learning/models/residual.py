"""The building blocks of ResNet18, apart from its settings because they need torch at import."""

import torch
from torch import nn


def normed_convolution(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    """Return a He-initialised convolution without bias, and its BatchNorm."""
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return [convolution, nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    """A basic block. One that widens also halves the resolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        widens = inputs != outputs
        self.branch = nn.Sequential(
            *normed_convolution(inputs, outputs, size=3, stride=2 if widens else 1),
            nn.ReLU(),
            *normed_convolution(outputs, outputs, size=3, stride=1),
        )
        projection = normed_convolution(inputs, outputs, size=1, stride=2) if widens else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))
