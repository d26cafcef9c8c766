"""Finding a frame in a recording, despite an unknown start, gain, phase and carrier offset.

A frame is a known preamble, a payload and a known postamble. Products x[t + k]·x*[t] do not depend
on the carrier offset, so they find the start. The turn of phase within the preamble gives the
offset roughly, and that from preamble to postamble gives it finely enough for the whole payload.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np

_LAGS = (29, 47, 71, 101)  # the k above
_CANDIDATES = 8
_NEARBY = 2  # samples around a candidate that are tried too
_DETECTION = 40
"""The least squared correlation, times the preamble's symbols. Other signals reach about 15."""
_MARGIN = 64
_SLIP, _GAIN_STEP = 0.25, 0.1  # samples, and a share: allowed between the ambles, beyond noise
_BROKEN = (
    "the frame is cut: its postamble is not where or as it belongs, as when samples are dropped, "
    "the gain is changed or the sample clocks differ; record it again"
)


class NoFrame(InputError):
    """Nothing in the recording resembles the frame."""


@dataclass(frozen=True)
class Template:
    """A frame as it reaches the antennas without noise. Signals are [antennas, samples]."""

    preamble: np.ndarray
    payload: int
    """Its samples."""
    postamble: np.ndarray
    symbols: int
    """The independent values in the preamble, and in the postamble."""

    @property
    def known(self) -> np.ndarray:
        """The whole frame, with zeros for the payload."""
        gap = np.zeros((len(self.preamble), self.payload))
        return np.concatenate([self.preamble, gap, self.postamble], axis=1)


@dataclass(frozen=True)
class Acquired:
    payload: np.ndarray
    """[antennas, samples], with the delay, the offset and each antenna's gain undone."""
    start: float
    """Of the preamble, in samples."""
    cycles_per_sample: float
    """The carrier offset."""


def acquire(samples: np.ndarray, template: Template) -> Acquired:
    """The clearest whole frame in ``samples`` [antennas, T]."""
    antenna = int(np.linalg.norm(template.preamble, axis=1).argmax())
    signal, head, tail = samples[antenna], template.preamble[antenna], template.postamble[antenna]
    gap, least = len(head) + template.payload, _DETECTION / template.symbols
    starts = list(_places(signal, head, least))
    for start in starts:
        end = signal[start + gap :][: len(tail)]
        if len(end) == len(tail) and _likeness(end, tail) > least:
            _refuse_a_break((signal[start:][: len(head)], head), (end, tail), template.symbols)
            tones = signal[start:][: len(head)] * head.conj(), end * tail.conj()
            return _corrected(samples, template, start, _carrier_offset(*tones, gap))
    if starts and starts[0] + gap + len(tail) > len(signal):
        missing = starts[0] + gap + len(tail) - len(signal)
        raise InputError(f"the frame is cut: it ends {missing:,} samples too soon; record longer")
    if starts:
        raise InputError(_BROKEN)
    if any(True for _ in _places(signal, tail, least)):
        raise InputError("the frame is cut: its beginning is missing; start recording earlier")
    raise NoFrame("no frame found; record one of this export, with a stronger signal")


def _places(signal: np.ndarray, known: np.ndarray, least: float) -> Iterator[int]:
    """Where ``known`` begins in ``signal``, from the clearest place on."""
    from scipy.signal import oaconvolve

    if len(signal) < len(known):
        return
    # Without their envelopes, a payload's peaks cannot outweigh the preamble.
    phases, wanted = (np.sign(x).astype(np.complex64) for x in (signal, known))
    scores = np.zeros(len(signal) - len(known) + 1, np.float32)
    for lag in _LAGS:
        heard, own = (x[lag:] * x[:-lag].conj() for x in (phases, wanted))
        scores += abs(oaconvolve(heard, (own - own.mean())[::-1].conj(), "valid")) ** 2
    for _ in range(_CANDIDATES):
        if not scores[peak := int(scores.argmax())]:
            return
        scores[max(peak - _MARGIN, 0) : peak + _MARGIN] = 0
        nearby = range(max(peak - _NEARBY, 0), min(peak + _NEARBY + 1, len(scores)))
        likeness, start = max((_likeness(signal[t : t + len(known)], known), t) for t in nearby)
        if likeness > least:
            yield start


def _likeness(heard: np.ndarray, known: np.ndarray) -> float:
    """Their squared correlation, from 0 to 1, at the best carrier offset."""
    energies = float(np.linalg.norm(heard.astype(complex)) * np.linalg.norm(known))
    peak = float(np.abs(np.fft.fft(heard * known.conj(), 2 * len(known))).max())
    return (peak / energies) ** 2 if energies else 0.0


def _refuse_a_break(
    first: tuple[np.ndarray, np.ndarray], last: tuple[np.ndarray, np.ndarray], symbols: int
) -> None:
    """The two ambles, each as heard and as known, must agree in their timing and their gain."""
    (early, one, noise), (late, other, _) = (_fitted(*amble) for amble in (first, last))
    power, frequencies = abs(np.fft.fft(first[1])) ** 2, np.fft.fftfreq(len(first[1]))
    spread = 2 * np.pi * np.sqrt(np.average(frequencies**2, weights=power))
    error = 6 * np.sqrt(noise / symbols)  # six standard errors of a relative difference
    if abs(late - early) > _SLIP + error / spread or abs(other / one - 1) > _GAIN_STEP + error:
        raise InputError(_BROKEN)


def _fitted(heard: np.ndarray, known: np.ndarray) -> tuple[float, float, float]:
    """An amble's delay in samples, the size of its gain, and the power of the rest over its own."""
    tone, points = np.fft.fft(heard * known.conj(), 16 * len(known)), 16 * len(known)
    carrier = np.exp(-2j * np.pi * abs(tone).argmax() / points * np.arange(len(known)))
    cross = np.fft.fft(heard * carrier) * np.fft.fft(known).conj()
    nearest = np.fft.fftfreq(len(known), 1 / len(known))[abs(np.fft.ifft(cross)).argmax()]
    delay = _delay(cross[None], nearest)
    match = abs(cross @ _advance(len(known), delay)) / len(known)
    energies = [np.linalg.norm(x.astype(complex)) ** 2 for x in (heard, known)]
    return delay, match / energies[1], max(energies[0] * energies[1] / match**2 - 1, 0)


def _delay(cross: np.ndarray, nearest: float) -> float:
    """Where the correlation peaks, within a sample of ``nearest``, from cross spectra [n, T]."""
    from scipy.optimize import minimize_scalar

    def mismatch(delay: float) -> float:
        return -float(np.linalg.norm(cross @ _advance(cross.shape[1], delay)))

    return float(minimize_scalar(mismatch, bounds=(nearest - 1, nearest + 1)).x)


def _advance(points: int, samples: float) -> np.ndarray:
    return np.exp(2j * np.pi * np.fft.fftfreq(points) * samples)


def _carrier_offset(first: np.ndarray, second: np.ndarray, gap: int) -> float:
    """The frequency of one tone, from two stretches of it that start ``gap`` samples apart."""
    from scipy.optimize import minimize_scalar

    points, time = 4 * len(first), np.arange(len(first))

    def sums(frequency: float) -> np.ndarray:
        return np.asarray(np.stack([first, second]) @ np.exp(-2j * np.pi * frequency * time))

    power = sum(abs(np.fft.fft(tone, points)) ** 2 for tone in (first, second))
    nearest = np.fft.fftfreq(points)[np.argmax(power)]
    best = minimize_scalar(
        lambda step: -np.linalg.norm(sums(nearest + step / points)), bounds=(-1, 1)
    )
    rough = nearest + best.x / points
    early, late = sums(rough)
    turn = np.angle(late * early.conjugate() * np.exp(-2j * np.pi * rough * gap))
    return float(rough + turn / (2 * np.pi * gap))


def _corrected(samples: np.ndarray, template: Template, start: int, offset: float) -> Acquired:
    """Undo the carrier offset, then the fraction of a sample in the start, then the gains."""
    known = np.pad(template.known, ((0, 0), (_MARGIN, _MARGIN)))
    time = start - _MARGIN + np.arange(known.shape[1])
    inside = (time >= 0) & (time < samples.shape[1])
    heard = samples.take(time, axis=1, mode="clip") * inside * np.exp(-2j * np.pi * offset * time)
    spectrum = np.fft.fft(heard)
    fraction = _delay(spectrum * np.fft.fft(known).conj(), 0)
    aligned = np.fft.ifft(spectrum * _advance(len(time), fraction))
    energy = np.sum(abs(known) ** 2, axis=1)
    gains = np.sum(aligned * known.conj(), axis=1) / np.where(energy, energy, 1)
    first = _MARGIN + template.preamble.shape[1]
    payload = aligned[:, first : first + template.payload] / np.where(gains, gains, 1)[:, None]
    return Acquired(payload, start + fraction, offset)
