"""Full power from every client, the baseline of power control."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import torch
from otaflsim.links.plan import Csi, Plan, align
from otaflsim.links.scheme import Scheme


class FullPower(Scheme):
    """Clients send at full power and correct their phase, and the server scales for the least MSE.

    The scale is chosen on each bin, for independent symbols at the power budget. The estimate is
    biased.
    """

    takes_batches: ClassVar[bool] = True

    def plan(self, csi: Csi) -> Plan:
        response = csi.response[..., 0, :]
        gain = response.abs()
        received = csi.noise + gain.square().sum(-2, keepdim=True)
        scale = torch.where(received > 0, gain.sum(-2, keepdim=True) / received, 0)
        return Plan(align(response), scale / gain.shape[-2])
