"""The base class of quantisers, which turn a client's real values into bits."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

from otaflsim.core.declarations import still_holds
from otaflsim.core.draws import Draws
from otaflsim.core.family import Component
from otaflsim.core.lazy import np, torch


class Quantiser(Component):
    """The base class of quantisers for the digital uplink.

    A quantiser gives the values that the server decodes, and the number of bits that they take. It
    keeps no state, and forms no actual bits. A subclass that redefines `quantise` must declare
    `is_biased`, `sends_scale` and `moments` again.
    """

    widths: ClassVar[range] = range(1, 33)
    """The values of ``link.bits`` that this quantiser supports."""
    is_biased: ClassVar[bool] = True
    """Whether the decoded values differ from the true ones on average. Error feedback is then on
    by default."""
    sends_scale: ClassVar[bool] = False
    """Whether the message includes a real number that scales all its values. Error feedback adjusts
    that scale. If there is none, error feedback adds one, which costs 32 bits."""

    remembered: bool = True
    """Whether error feedback, if it is on, also keeps the quantisation error for the next round."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for declaration in ("is_biased", "sends_scale", "moments"):
            if not still_holds(cls, declaration, ["quantise"]):
                setattr(cls, declaration, getattr(Quantiser, declaration))

    @abstractmethod
    def message_bits(self, size: int, bits: int) -> int:
        """Return the length in bits of a message of ``size`` values at ``bits`` each.

        The length includes any scales and padding.
        """

    @abstractmethod
    def quantise(self, values: torch.Tensor, bits: int, draws: Draws) -> torch.Tensor:
        """Return ``values`` [rounds, clients, size] as the server decodes them, row by row.

        ``draws.uniform(count, values)`` gives [rounds, clients, count] random numbers from 0 to 1,
        which the client and the server both know. ``draws.child(name)`` gives further ones.
        """

    def moments(self, values: np.ndarray, bits: int) -> tuple[np.ndarray, float] | None:
        """Return one decoded row's mean [size] and variance per value, for `predicted_mse`.

        Return None if no closed form is known.
        """
        return None


def round_stochastically(positions: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Round to the integer above or below at random, with probabilities that leave no bias."""
    below = positions.floor()
    return draws.uniform(positions.shape[-1], positions).lt_(positions - below).add_(below)


def nonzero(divisor: torch.Tensor) -> torch.Tensor:
    """Replace a divisor of zero by 1, so that a row of zeros is still zero after division."""
    return torch.where(divisor > 0, divisor, 1)
