"""Airtime, energy and privacy: what a round is charged. The round loop only adds them up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from otaflsim.core.lazy import torch
from otaflsim.links.reception import Reception
from otaflsim.links.transmission import MAIN_STREAM, Transmission

SIDE_BITS = 32
"""The size of a real number that is sent exactly."""
USES_PER_SIDE_VALUE = SIDE_BITS // 2
"""Such values go over a control channel, one client at a time, in QPSK."""

PRIVACY_COST = "privacy_cost"
CUMULATIVE = ("channel_uses", "airtime_seconds", "energy", PRIVACY_COST)
"""The measurements that add up over streams and rounds."""

Knowledge = Literal["each", "sum", "nothing"]


@dataclass(frozen=True)
class Charge:
    """Time in complex channel uses, and energy in channel uses at the power budget."""

    channel_uses: int = 0
    """Payload and side information."""
    duration: float = 0
    """Those, and pilots, prefixes and padding."""
    energy: torch.Tensor | float = 0.0
    """Of each sender: [N], or one number for all."""
    others_energy: float = 0.0
    """Of all the clients who sent no upload, together."""

    def __add__(self, other: Charge) -> Charge:
        return Charge(
            self.channel_uses + other.channel_uses,
            self.duration + other.duration,
            self.energy + other.energy,
            self.others_energy + other.others_energy,
        )


def side_values(transmission: Transmission, each: int) -> Charge:
    """For ``each`` exact real numbers from every sender."""
    uses = len(transmission.clients) * each * USES_PER_SIDE_VALUE
    return Charge(uses, uses, each * USES_PER_SIDE_VALUE)


def pilots(transmission: Transmission, taps: int, needed: Knowledge) -> Charge:
    """A pilot lasts as long as the channel. To learn only their sum, all clients send at once."""
    senders = len(transmission.clients)
    if transmission.stream != MAIN_STREAM:
        return Charge()
    if transmission.sounds_everyone:
        return Charge(
            0, taps * transmission.population, taps, taps * (transmission.population - senders)
        )
    turns = {"each": senders, "sum": 1, "nothing": 0}[needed]
    return Charge(0, taps * turns, taps if turns else 0)


def total(receptions: Iterable[Reception]) -> dict[str, float]:
    """The `CUMULATIVE` measurements of a round's streams."""
    sums: dict[str, float] = {}
    for reception in receptions:
        measured = vars(reception) | reception.extras
        for name in filter(measured.__contains__, CUMULATIVE):
            sums[name] = sums.get(name, 0) + measured[name]
    return sums


def of_totals(totals: Mapping[str, float], epsilon: Callable[[float], float]) -> dict[str, float]:
    """What follows from the `CUMULATIVE` measurements of all rounds so far."""
    return {"privacy_epsilon": epsilon(totals[PRIVACY_COST])} if PRIVACY_COST in totals else {}
