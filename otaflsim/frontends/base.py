"""The base class of front ends, which are the hardware stages of a transmitter or the receiver."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from otaflsim.core.declarations import still_holds
from otaflsim.core.family import Component
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch

Side = Literal["transmitter", "receiver"]


@dataclass(frozen=True)
class Burst:
    """The description of the samples that a front end is given.

    A burst is one pilot, or the payload blocks between two channel soundings.
    """

    sample_rate: float
    """The sample rate in Hz, which is the bandwidth times the oversampling."""
    amplitude: torch.Tensor
    """The rms of samples that are sent at the power budget. At the receiver, it is their rms after
    a channel of mean gain."""
    side: Side
    """Where the front end stands: ``transmitter``, where each row is a client, or ``receiver``,
    where each row is an antenna."""
    key: Key
    """A random key that all rows share, and that is new for each burst."""
    devices: Sequence[Key]
    """A random key for each row that stays the same for the whole run. Use it for properties that
    differ between devices."""


class FrontEnd(Component):
    """The base class of hardware stages, which transform baseband samples and keep no state.

    A link that has any front end simulates each client's samples.
    """

    sides: ClassVar[tuple[Side, ...]] = ("transmitter", "receiver")
    """The sides of the link on which this front end may be used."""
    order: ClassVar[float] = 40
    """Its position in the chain, counted from the digital end towards the antenna. ``adc`` has 0,
    ``iq`` 10, ``phase-noise`` 20 and ``rapp`` 30."""
    linear: ClassVar[bool] = False
    """Whether it treats all amplitudes alike. A nonlinear front end in a transmitter needs
    oversampling."""
    reads_amplitude: ClassVar[bool] = True
    """Whether it reads ``burst.amplitude``. Uploads are then held until the largest is known."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not still_holds(cls, "linear", ["__call__"]):
            cls.linear = False
        if not still_holds(cls, "reads_amplitude", ["__call__"]):
            cls.reads_amplitude = True

    @abstractmethod
    def __call__(self, samples: torch.Tensor, burst: Burst, keys: Sequence[Key]) -> torch.Tensor:
        """Return the output [n, T] for the complex ``samples`` [n, T].

        ``keys`` holds a new random key for each row.
        """


def power(samples: torch.Tensor) -> torch.Tensor:
    """Compute |x|² in a way whose gradient is finite at zero."""
    return (samples * samples.conj()).real
