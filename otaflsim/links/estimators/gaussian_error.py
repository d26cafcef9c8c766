"""An estimate with a fixed share of error."""

from __future__ import annotations

import math
from dataclasses import dataclass

from otaflsim.channels.base import Taps
from otaflsim.core.lazy import np, torch
from otaflsim.links.transmission import Transmission


@dataclass(frozen=True)
class GaussianError:
    """Ĥ = √(1 − ε)·H + √ε·E, where E has H's mean power, spread evenly over the taps."""

    share: float
    """ε."""

    def __call__(self, taps: Taps, transmission: Transmission) -> torch.Tensor:
        key = transmission.key.child("impairments", transmission.round, "csi")
        shape = (*taps.gains.shape[1:], 2)
        draws = [
            key.child(client).numpy().standard_normal(shape) for client in transmission.clients
        ]
        spread = (self.share * taps.mean_power / (2 * taps.gains.shape[-1])).sqrt()
        error = torch.view_as_complex(torch.from_numpy(np.stack(draws))) * spread[:, None, None]
        return math.sqrt(1 - self.share) * taps.gains + error
