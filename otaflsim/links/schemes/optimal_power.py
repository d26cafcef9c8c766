"""Power control that minimises the error of the sum."""

from __future__ import annotations

from typing import ClassVar

from otaflsim.core.lazy import np, torch
from otaflsim.links.plan import Csi, Plan, align, share_of
from otaflsim.links.scheme import Scheme


class OptimalPower(Scheme):
    """Weak clients send at full power, and strong ones invert to the common gain of least MSE.

    That gain is chosen on each bin, for independent symbols at the power budget. The estimate is
    biased.
    """

    takes_batches: ClassVar[bool] = True

    def plan(self, csi: Csi) -> Plan:
        response = csi.response[..., 0, :]
        gain = response.abs()
        ordered = _sorted(gain)
        # Each k gives the best amplitude if the k weakest send at full power. The least is optimal.
        amplitude = ((csi.noise + ordered.square().cumsum(-2)) / ordered.cumsum(-2)).amin(-2, True)
        precoder = align(response) * torch.where(gain > amplitude, amplitude / gain, 1)
        full_power = share_of(gain <= amplitude)
        return Plan(precoder, 1 / (gain.shape[-2] * amplitude), {"full_power": full_power})


def _sorted(gain: torch.Tensor) -> torch.Tensor:
    """Sort [..., N, K] over the clients. numpy is several times quicker, but has no gradient."""
    if gain.requires_grad or not gain.is_cpu:
        return gain.sort(dim=-2).values
    return torch.from_numpy(np.sort(gain.numpy(), axis=-2))
