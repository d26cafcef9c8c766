"""The seam between a round's uploads and the physical layer that carries them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from otaflsim.core.lazy import torch
from otaflsim.links.costs import Charge
from otaflsim.links.reception import Signals
from otaflsim.links.state import LinkState
from otaflsim.links.transmission import Transmission


@dataclass(frozen=True)
class Arrival:
    """What the physical layer hands to the server. Values per client are on the CPU."""

    estimate: torch.Tensor
    """[size]: of the mean of what was sent."""
    snr_db: float
    charge: Charge
    gain: torch.Tensor
    """[N]: each client's |H|² over the population's mean."""
    sent: torch.Tensor
    """[N]: the share of each client's symbols that it sent, and for all it knows got through."""
    noise: float = 0.0
    """The variance that the receiver's noise adds to an entry of the estimate."""
    extras: dict[str, float] = field(default_factory=dict)
    signals: Signals | None = None


class Transport(ABC):
    """One transmission: an over-the-air chain, a digital uplink, or an ideal one."""

    def __init__(self, transmission: Transmission) -> None:
        self.transmission = transmission

    @abstractmethod
    def send(self, rows: list[int], values: torch.Tensor) -> torch.Tensor | None:
        """Transmit ``values`` [n, size]. Returns them as decoded, if they can be told apart."""

    @abstractmethod
    def receive(self, side_values: int) -> Arrival:
        """Finish, once all have sent. Each also sends so many exact real numbers."""

    def carried(self, rows: list[int], values: torch.Tensor) -> torch.Tensor:
        """``values`` [n, size], less what the clients know that they did not get through."""
        return values

    def weight(self, row: int) -> float:
        """What a client counts in a mean of side values."""
        return 1 / len(self.transmission.clients)

    @property
    def divisor(self) -> int:
        """What the sum of uploads that were decoded apart is divided by."""
        return len(self.transmission.clients)

    def remember(self, state: LinkState) -> LinkState:
        """The link's next state, after `receive`."""
        return state


class RunningSum:
    """A sum that takes over its first term and adds the others to it in place."""

    def __init__(self) -> None:
        self._value: torch.Tensor | None = None

    def add(self, term: torch.Tensor) -> None:
        if self._value is None:
            self._value = term
        elif self._value.requires_grad:
            self._value = self._value + term
        else:
            self._value += term

    def add_rows(self, rows: torch.Tensor) -> None:
        """Add the sum of ``rows`` [n, d], which need no gradient, without forming it."""
        if self._value is None:
            self._value = rows.sum(0)
        else:
            self._value.addmv_(rows.to(self._value).T, self._value.new_ones(len(rows)))

    @property
    def value(self) -> torch.Tensor:
        assert self._value is not None
        return self._value


def in_row_order(by_row: Mapping[int, torch.Tensor]) -> torch.Tensor:
    """The clients' tensors, stacked, in whichever order they sent."""
    return torch.stack([by_row[row] for row in sorted(by_row)])
