"""The interface inside a link: slots, transports, transmissions and their receptions.

A transport opens a `Slot` and returns a `Transmission`. Three transports carry values:
`over_the_air`, `digital` and `ideal`. A stage is a transport that wraps another. Every tensor has a
leading batch axis, over the slot's rounds or over several runs in one round.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from otaflsim.channels.base import Taps
from otaflsim.core.draws import Draws
from otaflsim.core.factored import Factored
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch
from otaflsim.links.batch import Rows
from otaflsim.links.costs import Charge
from otaflsim.links.reception import Signals
from otaflsim.links.state import Memory
from otaflsim.waveforms import Frame

MAIN_STREAM = "update"
Extras: TypeAlias = "dict[str, float | torch.Tensor]"
"""Named diagnostics. Each is one number for the whole batch, or [batch] with NaN for a round that
has no value."""


@dataclass(frozen=True)
class Slot:
    """The description of one uplink transmission: who sends, how many values, and when.

    It covers a batch of consecutive rounds that have the same senders.
    """

    key: Key
    """The run's random key, ``Key(seed)``."""
    rounds: range
    senders: tuple[int, ...]
    """The senders' ids. A sender's position here is its row in every tensor."""
    population: int
    size: int
    """The number of real values that each sender sends."""
    stream: str = MAIN_STREAM
    weights: torch.Tensor | None = None
    """The coefficients [N] of the wanted sum. None means 1/N for each sender."""
    capture: bool = False
    """Whether the baseband samples are kept. The batch must then hold one round."""
    separate: bool = False
    """Whether each sender's decoded values are wanted."""
    error_feedback: bool = False
    """Whether senders make up in later rounds for what is lost now, so that nothing is rescaled."""
    sounds_everyone: bool = False
    """Whether every client that could be chosen has sent pilots for the scheduler."""
    chosen_by_channel: bool = False
    """Whether the scheduler read those pilots. It holds for the round's other streams too."""
    reachable: int | None = None
    """The number of clients that could be chosen, or None for the whole population."""
    receiver: int = 0
    """The index of the edge server that receives, if there are several. Each has its own noise."""
    time: float | None = None
    """The time in seconds on the simulated clock at which the slot begins, or None without a
    clock."""
    chosen_at: float | None = None
    """The time at which the scheduler chose, if the senders have computed since."""

    # A stage sets these for the transport within it.
    group: int | None = None
    """The index of this time slot, if the stream is sent in several groups."""
    in_other_groups: int = 0
    """The number of clients that send in the other groups."""
    entries: int | None = None
    """The number of entries before compression, if the values are compressed."""
    index_bits: int = 0
    """The number of bits in which each sender gives the indices of its values."""
    fixed_rms: float | None = None
    """The rms that uses the whole power budget, if it is fixed and not set by the senders'
    levels."""
    least_rms: float | None = None
    """A lower limit on the rms that uses the whole power budget. It is set if the senders' levels
    determine that rms, and are needed for later rounds."""
    eavesdroppers: int = 0
    """Clients with ids below this number are attackers whose uploads depend on the others'
    values."""

    @property
    def all_senders(self) -> int:
        return len(self.senders) + self.in_other_groups

    @property
    def eligible(self) -> int:
        """The number of clients from whom the senders were chosen."""
        return self.reachable or self.population

    @property
    def factors(self) -> torch.Tensor | None:
        """The factors [N] on the uploads that make their plain mean equal the wanted sum."""
        return None if self.weights is None else self.weights * len(self.senders)

    def ids(self, rows: Rows) -> list[int]:
        return [self.senders[row] for row in rows]

    def draws(self, *purpose: str | int) -> Draws:
        """Return random values that no other stream, group or receiver of these rounds shares."""
        return Draws(self.key.child("link", self.stream, *self._place, *purpose), self.rounds)

    def shared_keys(self, purpose: str) -> list[Key]:
        """Return a key for each round, from which the senders and the server draw the same."""
        return [self.key.child("link", t, self.stream, *self._place, purpose) for t in self.rounds]

    @property
    def _place(self) -> tuple[str | int, ...]:
        group = () if self.group is None else ("slot", self.group)
        return (*group, "receiver", self.receiver) if self.receiver else group


@dataclass(frozen=True)
class AirReport:
    """The details of an over-the-air sum, for the stages that depend on how it was formed."""

    frame: Frame
    taps: Taps
    precoder: torch.Tensor
    """The precoder [batch, N, soundings, K or 1]."""
    levels: torch.Tensor
    """The rms [batch, N] of the values that each client had to send."""
    noise_rms: torch.Tensor
    """The noise's σ [batch] on one bin, in the units of the symbols."""


@dataclass(frozen=True)
class BatchReception:
    """What the server receives in each round of a batch.

    Every tensor except the received values is on the CPU.
    """

    estimate: torch.Tensor
    """The estimate [batch, size] of the mean of what was sent."""
    snr_db: torch.Tensor
    """The mean SNR [batch] in dB."""
    charge: Charge
    gain: torch.Tensor
    """Each client's |H|² [batch, N], relative to the population's mean."""
    sent: torch.Tensor
    """The fraction [batch, N] of its symbols that a client sent, and does not know to be lost."""
    noise: torch.Tensor | None = None
    """The variance [batch] that the receiver's noise adds to an entry of the estimate."""
    extras: Extras = field(default_factory=dict)
    individual: torch.Tensor | None = None
    """Each sender's decoded values [batch, N, size], if the slot is `separate`."""
    signals: Signals | None = None
    air: AirReport | None = None


class Transmission(ABC):
    """A slot in progress. Call `add` until every sender has sent, in any chunks, then `close`."""

    slot: Slot
    delivered: torch.Tensor | None = None
    """A mask [batch, N] of the packets that arrive, if whole packets can be lost."""
    room_for: torch.Tensor | None = None
    """The number of entries [batch, N] that each sender has room for, if it must fit its k to a
    fixed slot. It then passes its values first, followed by zeros."""
    takes_factored = False
    """Whether it needs only weighted sums of the uploads and their norms, so that `add_factored`
    can be used."""

    @abstractmethod
    def add(self, rows: Rows, values: torch.Tensor) -> torch.Tensor | None:
        """Send ``values`` [batch, n, size]. A separable transport returns them as decoded."""

    def add_factored(self, rows: Rows, uploads: Factored) -> torch.Tensor:
        """Send factored uploads as `add` would, and return their plain sum [batch, size]."""
        raise NotImplementedError

    @abstractmethod
    def close(self, side_values: int) -> BatchReception:
        """Finish the transmission, and return what the server receives.

        Each sender also sends ``side_values`` exact real numbers, and is charged for them.
        """

    def carried(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        """Return ``values`` [batch, n, size], less what the senders know did not get through."""
        return values

    @property
    def divisor(self) -> torch.Tensor:
        """The number [batch] by which a sum of uploads is divided to give their mean."""
        if self.delivered is None or self.slot.error_feedback:
            return torch.full([1], len(self.slot.senders), device="cpu")
        return self.delivered.sum(1).clamp_min(1)


Transport: TypeAlias = Callable[[Slot, Memory], Transmission]
"""A function that opens a slot. It writes to the `Memory` what it must keep for later rounds."""


class Stage(Transmission):
    """A transmission that passes every call on to an inner one.

    A subclass overrides the calls that it changes.
    ``partial(SomeStage, its_settings, inner_transport)`` is again a `Transport`.
    """

    def __init__(self, slot: Slot, inner: Transmission) -> None:
        self.slot, self.inner, self.delivered = slot, inner, inner.delivered
        self.room_for = inner.room_for

    def add(self, rows: Rows, values: torch.Tensor) -> torch.Tensor | None:
        return self.inner.add(rows, values)

    def close(self, side_values: int) -> BatchReception:
        return self.inner.close(side_values)

    def carried(self, rows: Rows, values: torch.Tensor) -> torch.Tensor:
        return self.inner.carried(rows, values)
