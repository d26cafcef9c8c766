"""Channel estimates from simulated pilots."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from pydantic import PositiveInt

from otaflsim.channels.multipath import SINC_TAIL
from otaflsim.channels.superposition import convolve_circularly
from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.settings import Settings
from otaflsim.links.batch import Rows, take
from otaflsim.links.radio.estimators import filters
from otaflsim.links.radio.estimators.base import Estimate, Estimator, Sounding
from otaflsim.links.radio.hardware import Devices, Emission, budget_amplitude
from otaflsim.waveforms import Frame
from otaflsim.waveforms.ofdm import Ofdm

MAX_PILOT_TAPS = 2048
MAX_PILOT_SAMPLES = 2**22
_BATCH = 2**19  # complex numbers at once
_KEPT = 2**21  # the most complex numbers that are kept from one sounding to the next

_Parts: TypeAlias = "Iterable[tuple[Rows, torch.Tensor]]"


class Pilots(Settings):
    """Channel estimation from pilots, whose estimates the scheme then plans from.

    Each client sends a chirp (a Zadoff–Chu sequence) at its power budget.
    """

    uses: PositiveInt = 16
    """The number of pilot symbols for each tap of the channel. The least-squares estimate then has
    an error variance of 1/(``uses``·snr) on a bin."""
    estimator: Literal["lmmse", "ls"] = "lmmse"
    """The channel estimator. ``ls`` is least squares. ``lmmse`` is the linear MMSE estimator, which
    knows the taps' covariance, the noise power and each client's mean power."""
    every: PositiveInt | None = None
    """The number of payload blocks between two channel soundings. By default it is as many as pass
    before a carrier offset, Doppler or phase noise reduces a client's gain by a tenth."""


@dataclass(frozen=True)
class PilotEstimator(Estimator):
    """Estimates from pilots that pass the same offsets, hardware, channel and noise as the payload.

    A pilot sees the taps at the end of its client's turn, and the offsets of the blocks that it
    serves. Each of a client's antennas sends its own pilot, with the whole power budget.
    """

    pilots: Pilots
    timing: float
    """The largest timing offset, in samples."""
    oversampling: int

    def blocks_between(self, blocks: int, lasting: int) -> int:
        return min(self.pilots.every or lasting, blocks)

    def estimate_paths(
        self, gains: torch.Tensor, power: torch.Tensor, noise: torch.Tensor, error: torch.Tensor
    ) -> torch.Tensor:
        variance = noise / self.pilots.uses
        shrinkage = power / (power + variance) if self.pilots.estimator == "lmmse" else 1
        return shrinkage * (gains + variance.sqrt() * error)

    def pilot_length(self, sounding: Sounding) -> int:
        return self._layout(sounding)[1].length * sounding.fading.grid.client_antennas

    def estimates(self, sounding: Sounding, instants: Sequence[int]) -> Iterator[Estimate]:
        fading, payload = sounding.fading, sounding.frame
        (window, pilot), power = self._layout(sounding), fading.taps.powers
        chosen = filters.design(window, pilot, is_lmmse=self.pilots.estimator == "lmmse")
        first_lag, symbols = fading.taps.first_lag - window.margin, _chirp(pilot.bins)
        # Its band is a little wider than the payload's, and the power budget is the same.
        symbols = symbols * math.sqrt(payload.bins / payload.size * pilot.size / pilot.bins)
        noise = sounding.noise.level.power / float(symbols[0].abs()) ** 2

        is_joint = sounding.needed == "sum"
        arriving = power.sum(0, keepdim=True) if is_joint else power
        share = power / arriving
        mean_power = chosen.powers(arriving, noise)[0] * share
        typical = torch.full([1], len(power) if is_joint else 1, dtype=torch.float64)
        error = float(chosen.powers(typical, noise)[1])
        is_shrunk = self.pilots.estimator == "lmmse"
        slope = mean_power / power.clamp_min(1e-300) if is_shrunk else torch.ones_like(power)
        amplitude = budget_amplitude(power.new_ones(1), pilot) * symbols[0].abs()
        samples = fading.taps.gains.shape[:-1].numel() * pilot.length * self.oversampling
        # Then each pilot arrives as the first did, but for the turn of the carrier offset.
        repeats = sounding.devices.hardware.is_memoryless and not fading.channel.varies
        repeats = repeats and len(instants) > 1 and samples <= _KEPT
        for index, taps in enumerate(sounding.met(instants, self.pilot_length(sounding))):
            draws = Draws(fading.key.child("pilots", index, *sounding.purpose), fading.rounds)
            # The first sounding of each client is the one that a scheduler has seen.
            if sounding.slot.group is not None and (index or is_joint):
                draws = draws.child("slot", sounding.slot.group)
            emission = Emission(pilot, draws, amplitude, instants[index] - pilot.length)
            if repeats and not index:
                first = list(_arriving(sounding, symbols, taps, emission))
            if repeats:
                signals = _rotate_by_carrier_offset(
                    first, sounding.devices, instants[index] - instants[0]
                )
            else:
                signals = _arriving(sounding, symbols, taps, emission)
            received = _received(sounding, signals, emission)
            matched = [
                filters.matched(y / symbols, pilot, first_lag, window.length) for y in received
            ]
            gains = chosen.taps(torch.cat(matched, 1), arriving, noise) * share[..., None]
            yield Estimate(gains, first_lag, mean_power, error, slope)

    def _layout(self, sounding: Sounding) -> tuple[filters.Window, Frame]:
        """Return the taps to be estimated, and the pilot's block, whose prefix covers them."""
        fading, payload = sounding.fading, sounding.frame
        margin = math.ceil(self.timing) + SINC_TAIL if self.timing else 0
        grid, reflection = (
            fading.grid.of_any_client,
            (fading.reflected_share, fading.taps.first_lag),
        )
        window = filters.Window(
            fading.channel, grid, fading.length, self.timing, margin, *reflection
        )
        if window.length > MAX_PILOT_TAPS:
            raise InputError(
                f"link.pilots: can estimate {MAX_PILOT_TAPS} taps, and the channel and the timing "
                f"offsets span {window.length}; shorten the delays or lower bandwidth_hz"
            )
        bins = self.pilots.uses * window.length
        size = bins * payload.size // payload.bins
        if size * self.oversampling > MAX_PILOT_SAMPLES:
            raise InputError(
                f"link.pilots.uses: a pilot may have {MAX_PILOT_SAMPLES:,} samples, and this one "
                f"has {size * self.oversampling:,}; lower it"
            )
        # Behind guards it reaches just past the payload's edges, which are then not extrapolated.
        bins = min(bins + 2, size)
        early = margin - fading.taps.first_lag
        bank = Ofdm(oversampling=self.oversampling)
        return window, Frame(bank, bins, window.length - 1, early, size - bins)


def _chirp(bins: int) -> torch.Tensor:
    """Return a Zadoff–Chu sequence on the bins, whose envelope is nearly flat in time too."""
    k = torch.arange(bins)
    return torch.exp(-1j * math.pi * (k * (k + bins % 2) % (2 * bins)).double() / bins)


def _received(sounding: Sounding, arriving: _Parts, emission: Emission) -> Iterator[torch.Tensor]:
    """Yield the bins [batch, n, antennas, K] of a few clients' pilots, or only of their sum."""
    if sounding.needed == "sum":
        total = sum((signals.sum(1, keepdim=True) for _, signals in arriving), torch.zeros(()))
        yield _demodulated(sounding, total, emission, emission.draws.child("sum").for_clients([0]))
        return
    for rows, signals in arriving:
        draws = emission.draws.child("each").for_clients(sounding.slot.ids(rows))
        yield _demodulated(sounding, signals, emission, draws)


def _arriving(
    sounding: Sounding, symbols: torch.Tensor, taps: torch.Tensor, emission: Emission
) -> _Parts:
    """Yield the rows of a few clients, and their pilots [batch, n, antennas, T or K]."""
    devices, frame, factor = sounding.devices, emission.frame, emission.frame.bank.oversampling
    (batch, count, antennas, _), first_lag = taps.shape, sounding.fading.taps.first_lag
    step = max(1, _BATCH // (batch * antennas * frame.length * factor))
    for start in range(0, count, step):
        rows = range(count)[start : start + step]
        bins = symbols.expand(1, len(rows), 1, -1)
        if devices.rotation is not None:
            bins = bins * take(devices.rotation, rows)[..., None, None]
        samples, _ = devices.radiate(bins, rows, emission)
        # The prefix covers the taps, so the receiver's window cannot tell this from the linear sum.
        signals = convolve_circularly(samples, take(taps, rows), first_lag, factor)
        yield rows, frame.demodulate(signals)[..., 0, :] if _stays_on_bins(sounding) else signals


def _rotate_by_carrier_offset(arriving: _Parts, devices: Devices, samples: int) -> _Parts:
    """Yield the ``arriving`` pilots, rotated by the carrier offsets over ``samples`` samples."""
    for rows, signals in arriving:
        yield rows, signals * devices.turn(rows, samples)[..., None, None]


def _demodulated(
    sounding: Sounding, signals: torch.Tensor, emission: Emission, draws: Draws
) -> torch.Tensor:
    """Add the noise to ``signals`` [batch, n, antennas, T or K], and receive them in turn."""
    frame, noise, grid = emission.frame, sounding.noise, sounding.fading.grid
    antennas = [pair // grid.client_antennas for pair in range(grid.pairs)]
    received = signals + math.sqrt(noise.level.power) * noise.draw(draws, frame, signals)
    if _stays_on_bins(sounding):
        return received
    turns = [replace(emission, draws=draws.child(client)) for client in draws.clients or ()]
    pairs = zip(received.unbind(1), turns, strict=True)
    outputs = [sounding.devices.convert(own, antennas, turn) for own, turn in pairs]
    return frame.demodulate(torch.stack(outputs, 1))[..., 0, :]


def _stays_on_bins(sounding: Sounding) -> bool:
    """Whether the noise may be added after the matched filters, where it is just as white."""
    return not (sounding.devices.hardware.receiver or sounding.noise.interference)
