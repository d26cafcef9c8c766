"""The interface of channel estimators, which turn true channels into a scheme's estimates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from otaflsim.core.lazy import np, torch
from otaflsim.links.costs import Knowledge
from otaflsim.links.radio.fading import Fading
from otaflsim.links.radio.hardware import Devices
from otaflsim.links.radio.noise import Noise
from otaflsim.links.transport import Slot
from otaflsim.waveforms import Frame


@dataclass(frozen=True)
class Sounding:
    """The fading, hardware and noise that the pilots of a channel sounding pass through."""

    fading: Fading
    slot: Slot
    devices: Devices
    noise: Noise
    frame: Frame
    """The payload's frame, with blocks of full length."""
    needed: Knowledge
    age_seconds: float | None = None
    """The time in seconds from the last pilot to the blocks that it serves, or None if estimates do
    not age."""

    @property
    def is_after_choice(self) -> bool:
        """Whether the channel has moved since the scheduler chose, so that its pilots are stale."""
        return self.slot.chosen_at is not None and self.fading.channel.varies

    @property
    def purpose(self) -> tuple[str, ...]:
        """The suffix of the random key that makes new pilots' errors independent of stale ones."""
        return ("again",) if self.is_after_choice else ()

    @property
    def ages(self) -> bool:
        return self.age_seconds is not None and self.fading.channel.varies

    def turns(self, index: int = 0) -> int:
        """Count the pilots that go one after another in a sounding."""
        if self._is_seen_by_scheduler(index):
            return self.slot.eligible
        return {"each": len(self.slot.senders), "sum": 1, "nothing": 0}[self.needed]

    def met(self, instants: Sequence[int], length: int) -> torch.Tensor:
        """Draw the taps [instants, batch, N, antennas, L] that pilots of this ``length`` see.

        The clients send their pilots in turn, and the last turn ends `age_seconds` before each of
        ``instants``. The order rotates by one in each round, so that no client always has the
        oldest estimate.
        """
        fading, ids = self.fading, np.array(self.slot.senders, dtype=object)
        if not self.ages:
            return fading.taps_at(instants, range(len(ids)))
        age, times = (self.age_seconds or 0) * fading.grid.bandwidth_hz, []
        for index, instant in enumerate(instants):
            count = max(self.turns(index), 1)
            # Among all who could be chosen, a turn must not depend on who else was.
            rank = (
                ids * count // self.slot.population
                if self._is_seen_by_scheduler(index)
                else ids.argsort().argsort()
            )
            times.append(instant - age - length * ((rank + fading.grid.round) % count))
        return fading.taps_at_client_instants(np.array(times, dtype=float))

    def _is_seen_by_scheduler(self, index: int) -> bool:
        """Whether a sounding is the one that the scheduler saw."""
        return self.slot.sounds_everyone and not (index or self.is_after_choice)


@dataclass(frozen=True)
class Estimate:
    """The channel estimates from one sounding."""

    gains: torch.Tensor
    """The estimated taps, complex [batch, N, antennas, L]."""
    first_lag: int
    powers: torch.Tensor
    """The long-term mean |H|² of the estimates, [N, antennas or 1]."""
    error: float = 0.0
    """The fraction of that power that is estimation error, for a client of mean gain."""
    slope: torch.Tensor | None = None
    """The factor [N, antennas or 1] in Ĥ = slope·H + error, where H is the channel that the pilots
    saw. It is None if the estimates are exact."""

    @property
    def mean_power(self) -> torch.Tensor:
        """The mean [N] of `powers` over the antennas."""
        return self.powers.mean(1)

    def regression(self, true_power: torch.Tensor) -> torch.Tensor:
        """Return the factor on Ĥ that best predicts channels whose `Taps.powers` are given."""
        slope = 1 if self.slope is None else self.slope
        return slope * true_power / self.powers.clamp_min(1e-300)


@dataclass(frozen=True)
class Estimator:
    """The perfect channel estimator, which is also the base class of the others.

    It estimates once in a round, and is charged for a pilot that is as long as the channel.
    """

    def blocks_between(self, blocks: int, lasting: int) -> int:
        """Return how many of a payload's ``blocks`` one sounding serves.

        ``lasting`` is the number of blocks for which the clients' phases stay valid.
        """
        return blocks

    def estimate_paths(
        self, gains: torch.Tensor, power: torch.Tensor, noise: torch.Tensor, error: torch.Tensor
    ) -> torch.Tensor:
        """Estimate flat ``gains`` of mean ``power``, such as the paths through a surface.

        ``noise`` is the variance that one pilot symbol would leave, and ``error`` is CN(0, 1).
        """
        return gains

    def pilot_length(self, sounding: Sounding) -> int:
        """Return the samples in one client's pilot turn, in which its antennas send in sequence."""
        return sounding.fading.length * sounding.fading.grid.client_antennas

    def estimates(self, sounding: Sounding, instants: Sequence[int]) -> Iterator[Estimate]:
        """Yield an estimate for each of ``instants``, in samples from the payload's start."""
        taps = sounding.fading.taps
        gains = sounding.met([0], self.pilot_length(sounding))[0] if sounding.ages else taps.gains
        yield Estimate(gains, taps.first_lag, taps.powers)
