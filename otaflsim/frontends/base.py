"""The seam for a stage of a transmitter or of the receiver."""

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
    """What a front end is told of its samples: a pilot, or the blocks between two soundings."""

    sample_rate: float
    """In Hz: the bandwidth times the oversampling."""
    amplitude: torch.Tensor
    """The rms of samples at the power budget; at the receiver, through a channel of mean gain."""
    side: Side
    """``transmitter``, where a row is a client, or ``receiver``, where it is an antenna."""
    key: Key
    """Shared by all rows, and new for each burst."""
    devices: Sequence[Key]
    """A key for each row that lasts the whole run, for what differs between devices."""


class FrontEnd(Component):
    """A stage of hardware, which keeps nothing. A link with any simulates each client's samples."""

    sides: ClassVar[tuple[Side, ...]] = ("transmitter", "receiver")
    """Where it may stand."""
    order: ClassVar[float] = 40
    """Its place, counted from the digital end towards the antenna: ``adc`` has 0, ``iq`` 10,
    ``phase-noise`` 20 and ``rapp`` 30."""
    linear: ClassVar[bool] = False
    """Whether it treats all amplitudes alike. A transmitter needs oversampling otherwise."""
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
        """The output [n, T] for complex ``samples`` [n, T]. ``keys`` are new for each row."""


def power(samples: torch.Tensor) -> torch.Tensor:
    """|x|², whose gradient is finite at zero."""
    return (samples * samples.conj()).real
