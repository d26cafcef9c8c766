"""The costs of a round: airtime, energy and privacy. The training loop only adds them up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from otaflsim.core.lazy import torch
from otaflsim.links.reception import Reception

SIDE_BITS = 32
"""The number of bits in a real number that is sent exactly, as side information."""
_QPSK = 2  # bits in a channel use

PRIVACY_COST = "privacy_cost"
CUMULATIVE = ("channel_uses", "airtime_seconds", "energy", PRIVACY_COST)
"""The measurements that add up over streams and rounds."""

Knowledge = Literal["each", "sum", "nothing"]


@dataclass(frozen=True)
class Charge:
    """The time and the energy that a transmission costs.

    Time is in complex channel uses. The unit of energy is one channel use at the power budget.
    """

    channel_uses: torch.Tensor | float = 0
    """The channel uses of the payload and the side information: [batch], or one number for all."""
    duration: torch.Tensor | float = 0
    """The total time, which also counts pilots, cyclic prefixes and padding."""
    energy: torch.Tensor | float = 0.0
    """The energy of each sender: [batch, N], [N], or one number for all."""
    others_energy: float = 0.0
    """The total energy of the clients that sent no upload."""

    def __add__(self, other: Charge) -> Charge:
        return Charge(
            self.channel_uses + other.channel_uses,
            self.duration + other.duration,
            self.energy + other.energy,
            self.others_energy + other.others_energy,
        )


@dataclass(frozen=True)
class Control:
    """The control channel, on which one client at a time sends exact values at its power budget."""

    snr_db: float | None = None
    """The population's mean SNR in dB. If it is set, a client's rate is at most log₂(1 + its
    long-term SNR)."""
    occupied: float = 1.0
    """The fraction of the band that the control channel uses."""

    def side_values(self, mean_power: torch.Tensor, each: int) -> Charge:
        """Return the cost of ``each`` real numbers from every client of these mean gains [N].

        The rate is at most that of QPSK.
        """
        rates = torch.full_like(mean_power, _QPSK)
        if self.snr_db is not None:
            snr = 10 ** (self.snr_db / 10) * mean_power
            rates = rates.minimum(snr.log1p() / math.log(2))
        uses = (each * SIDE_BITS / rates).ceil()
        return Charge(int(uses.sum()), float(uses.sum()) / self.occupied, uses / self.occupied)


def total(receptions: Iterable[Reception]) -> dict[str, float]:
    """Add up the `CUMULATIVE` measurements over a round's streams."""
    sums: dict[str, float] = {}
    for reception in receptions:
        measured = vars(reception) | reception.extras
        for name in filter(measured.__contains__, CUMULATIVE):
            sums[name] = sums.get(name, 0) + measured[name]
    return sums


def of_totals(totals: Mapping[str, float], epsilon: Callable[[float], float]) -> dict[str, float]:
    """Compute the privacy ε, if there is one, from the `CUMULATIVE` totals of all rounds so far."""
    return {"privacy_epsilon": epsilon(totals[PRIVACY_COST])} if PRIVACY_COST in totals else {}
