"""The estimation of a frame's start, carrier offset and clock offset from its two ambles.

The ambles are the preamble and the postamble. They are compared through their frequency responses,
so an unknown channel cancels. The delay from the first response to the second gives the clock
offset, and the phase rotation gives the carrier offset. The two halves of each amble resolve the
number of whole cycles. They also distinguish a clock offset, which stretches the ambles too, from
dropped samples, which do not.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from otaflsim.core.lazy import np
from otaflsim.waveforms.timing import Timing

MAX_CLOCK_OFFSET = 100e-6
# The passes stop when one changes the timing (in samples) and the phase (in cycles) by less.
_SETTLED = 0.02
_PASSES = 4  # a clock offset blurs long ambles until the pass before has removed most of it
ECHOES = 16  # symbols on both sides of the strongest path that are compared
_SLIP = 0.25  # samples between the ambles that a clock may leave unexplained, beyond noise
_STANDARD_ERRORS = 6


@dataclass(frozen=True)
class Template:
    """A frame as it reaches the antennas without noise. Signals are [antennas, samples].

    A single row stands for every antenna.
    """

    preamble: np.ndarray
    payload: int
    """The length of the payload in samples."""
    postamble: np.ndarray
    symbols: int
    """The number of independent symbols in the preamble, and likewise in the postamble."""

    @property
    def ambles(self) -> np.ndarray:
        """The preamble and the postamble, stacked as [2, antennas, samples]."""
        return np.stack([self.preamble, self.postamble])

    @property
    def amble_length(self) -> int:
        return int(self.preamble.shape[1])

    @property
    def gap(self) -> int:
        """The samples from the start of the preamble to that of the postamble."""
        return self.amble_length + self.payload

    @property
    def indices(self) -> np.ndarray:
        """The positions [2, 1, samples] of the ambles' samples in the frame."""
        return np.add.outer([0, self.gap], np.arange(self.amble_length))[:, None]

    def heard(self, samples: np.ndarray, timing: Timing) -> np.ndarray:
        """Take the two ambles [2, antennas, samples] out of a recording [antennas, T]."""
        return np.stack([timing.resample(samples, at, self.amble_length) for at in (0, self.gap)])


def synchronise(samples: np.ndarray, template: Template, nominal: Timing) -> tuple[Timing, bool]:
    """Refine a timing that has the stated sample rate, and a start within a few samples.

    Also returns whether a steady clock explains where the postamble lies.
    """
    timing, gap = nominal, template.gap
    for _ in range(_PASSES):
        before, (timing, jump, error) = timing, _refined(samples, template, timing)
        moved = max(abs(timing.at(end) - before.at(end)) for end in (0, gap)) / timing.step
        turned = abs(timing.cycles_per_sample - before.cycles_per_sample) * timing.step * gap
        if max(moved, turned) < _SETTLED:
            break
    slip = abs(timing.step / nominal.step - 1) * gap
    is_steady = abs(jump) <= _SLIP + _STANDARD_ERRORS * error
    return timing, is_steady and slip <= _SLIP + MAX_CLOCK_OFFSET * gap


def _refined(
    samples: np.ndarray, template: Template, timing: Timing
) -> tuple[Timing, float, float]:
    """Improve ``timing`` by one pass.

    Also return the number of samples by which the postamble misses the position that the stretch
    within the ambles predicts, and the standard error of that number.
    """
    heard, known = template.heard(samples, timing), template.ambles
    length, gap = template.amble_length, template.gap
    tones = abs(np.fft.fft(heard * known.conj(), 4 * length)) ** 2
    rough = np.fft.fftfreq(4 * length)[tones.sum(axis=(0, 1)).argmax()]
    heard *= np.exp(-2j * np.pi * rough * template.indices)

    half, reach = length // 2, ECHOES * length / template.symbols + MAX_CLOCK_OFFSET * gap
    early, late = (
        _response(heard[..., part], known[..., part], reach)
        for part in (slice(half), slice(half, 2 * half))
    )
    within = (late * early.conj()).sum(axis=(0, 1))
    stretch, bend = peak_delay_and_phase(within[None])
    first, last = early + late
    slip, turn = peak_delay_and_phase((last * first.conj()).sum(axis=0, keepdims=True))
    delay, _ = peak_delay_and_phase(first + last * _advance(half, slip) * np.exp(-1j * turn))

    fine = bend / (2 * np.pi * half)
    cycles = rough + fine + math.remainder(turn / (2 * np.pi) - fine * gap, 1) / gap
    better = Timing(
        timing.at(delay - slip / gap * half),
        timing.step * (1 + slip / gap),
        timing.cycles_per_sample + float(cycles) / timing.step,
    )
    error = _delay_error(within * _advance(half, stretch) * np.exp(-1j * bend), reach)
    return better, slip - stretch * gap / half, error * gap / half


def _response(heard: np.ndarray, known: np.ndarray, reach: float) -> np.ndarray:
    """Compute the cross spectrum, keeping only the delays within ``reach`` samples."""
    points = heard.shape[-1]
    correlation = np.fft.ifft(np.fft.fft(heard) * np.fft.fft(known).conj())
    return np.fft.fft(correlation * (abs(np.fft.fftfreq(points, 1 / points)) <= reach))


def peak_delay_and_phase(cross: np.ndarray) -> tuple[float, float]:
    """Find the delay in samples at which cross spectra [n, F] peak, and the first one's phase."""
    from scipy.optimize import minimize_scalar

    points = cross.shape[1]
    power = (abs(np.fft.ifft(cross)) ** 2).sum(axis=0)
    nearest = float(np.fft.fftfreq(points, 1 / points)[power.argmax()])

    def mismatch(fraction: float) -> float:
        return -float(np.linalg.norm(cross @ _advance(points, nearest + fraction)))

    delay = nearest + float(minimize_scalar(mismatch, bounds=(-1, 1)).x)
    return delay, float(np.angle(cross[0] @ _advance(points, delay)))


def _delay_error(aligned: np.ndarray, reach: float) -> float:
    """Estimate a delay's standard error from the cross spectrum [F] with that delay removed."""
    slopes = 2 * np.pi * np.fft.fftfreq(len(aligned))
    alike = len(aligned) / (2 * reach + 1)  # neighbouring frequencies that share their noise
    curvature = float(slopes**2 @ aligned.real)
    scatter = math.sqrt(alike * float(slopes**2 @ aligned.imag**2))
    return scatter / curvature if curvature > 0 else math.inf


def _advance(points: int, samples: float) -> np.ndarray:
    return np.exp(2j * np.pi * np.fft.fftfreq(points) * samples)
