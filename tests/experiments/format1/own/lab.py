"""A user's code, as it was when the folders beside it were written. They hold its checksum."""

import lab_gain
import torch

from otaflsim.learning.models import Model
from otaflsim.links import Plan, Scheme


class Aligned(Scheme):
    def plan(self, csi):
        response = csi.response[:, 0]
        return Plan(response.sgn().conj(), lab_gain.GAIN / len(response))


class Activated(Model):
    activation: type = torch.nn.ReLU

    def build(self, shape, classes):
        return torch.nn.Sequential(self.activation(), torch.nn.Linear(shape[0], classes))


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.weight = torch.nn.Parameter(torch.eye(4, 3))

    def forward(self, x):
        return self.factor * x @ self.weight
