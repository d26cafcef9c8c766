"""Frame acquisition in a recording whose start, gain, carrier and sample clock are unknown.

A frame is a known preamble, a payload and a known postamble. The preamble and the postamble are
together called the ambles. The products x[t + k]·x*[t] do not depend on the carrier offset, so they
are used to find the start. `synchronise` then refines it.
"""

from __future__ import annotations

from collections.abc import Iterator

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import np
from otaflsim.waveforms.synchronisation import MAX_CLOCK_OFFSET, Template, synchronise
from otaflsim.waveforms.timing import Timing

_LAGS = (29, 47, 71, 101)  # the k above
_CANDIDATES = 8
_NEARBY = 2  # samples around a candidate that are tried too
DETECTION = 40
"""The detection threshold on the squared correlation times the number of preamble symbols. Other
signals reach about 15."""
_MARGIN = 64
_GAIN_STEP = 0.1  # the share by which the ambles' gains may differ, beyond noise
_CARRIERS = (
    "the clients' carriers differ; record it again, with one reference for all clients "
    "(`export --sounding` lets you measure each carrier)"
)
_MISPLACED = (
    "its postamble is not where it belongs, as when samples are dropped, the sample rate is over "
    f"{MAX_CLOCK_OFFSET * 1e6:g} ppm from the stated one, or {_CARRIERS}"
)


class NoFrame(InputError):
    """Nothing in the recording resembles the frame."""


def acquire(samples: np.ndarray, template: Template, step: float = 1) -> tuple[np.ndarray, Timing]:
    """Extract the payload [antennas, samples] of the clearest whole frame in ``samples``.

    It is returned at the template's sample rate, together with its timing. The offsets, any DC and
    each antenna's gain are removed.
    """
    timing = locate(samples, template, step)
    heard, known = template.heard(samples, timing), template.ambles
    _refuse_a_change_of_gain(heard, known, template.symbols)
    first, tone = template.amble_length, timing.dc(template.indices).ravel()
    payload = timing.resample(samples, first, template.payload)
    for antenna, own in enumerate(payload):
        # The recording's mean is no measure of DC, as it holds a part of the payload.
        basis = np.stack([known[:, antenna].ravel(), tone], axis=1)
        norms = np.maximum(np.linalg.norm(basis, axis=0), np.finfo(float).tiny)
        gain, dc = np.linalg.lstsq(basis / norms, heard[:, antenna].ravel())[0] / norms
        own -= dc * timing.dc(first + np.arange(len(own)))
        own /= gain if known[:, antenna].any() and gain else 1
    return payload, timing


def locate(samples: np.ndarray, template: Template, step: float) -> Timing:
    """Find the clearest whole frame in ``samples`` [antennas, T].

    ``step`` is the recording's stated sample rate over the template's.
    """
    length, least = template.amble_length, DETECTION / template.symbols
    head, tail = Timing(0, 1 / step).resample(template.ambles, 0, round(length * step))
    slack = _NEARBY + MAX_CLOCK_OFFSET * template.gap * step
    problem = ""
    for start in places(samples, head, least):
        timing, is_steady = Timing(start, step), False
        if start >= -slack and timing.at(template.gap + length) <= samples.shape[1] + slack:
            timing, is_steady = synchronise(samples, template, timing)
        if timing.start < -1:
            found = "the frame is cut: its beginning is missing; start recording earlier"
        elif (missing := round(timing.at(template.gap + length)) - samples.shape[1]) > 1:
            found = f"the frame is cut: it ends {missing:,} samples too soon; record longer"
        elif (
            is_steady
            and _squared_correlation(template.heard(samples, timing)[1], template.postamble) > least
        ):
            return timing
        else:
            found = _MISPLACED
        problem = problem or found
    if problem:
        raise InputError(problem)
    if any(True for _ in places(samples, tail, least)):
        raise InputError("the frame is cut: its beginning is missing; start recording earlier")
    raise NoFrame(
        "no frame found; record this export's frame with a stronger signal, and check the sample "
        "rate"
    )


def places(samples: np.ndarray, known: np.ndarray, least: float) -> Iterator[int]:
    """Yield where ``known`` [antennas or 1, L] begins in ``samples``, clearest place first."""
    from scipy.signal import oaconvolve

    length = known.shape[1]
    if samples.shape[1] < length:
        return
    # The padding lets a truncated amble be found at its true position. Otherwise the repetition in
    # its cyclic prefixes would be mistaken for a whole amble.
    padded = np.pad(samples, ((0, 0), (length // 2, 0)))
    scores = np.zeros(padded.shape[1] - length + 1, np.float32)
    for pair in zip(padded, np.broadcast_to(known, (len(padded), length)), strict=True):
        # Without their envelopes, a payload's peaks cannot outweigh the preamble.
        phases, wanted = (np.sign(x).astype(np.complex64) for x in pair)
        for lag in _LAGS:
            heard, own = (x[lag:] * x[:-lag].conj() for x in (phases, wanted))
            scores += abs(oaconvolve(heard, (own - own.mean())[::-1].conj(), "valid")) ** 2
    for _ in range(_CANDIDATES):
        if not scores[peak := int(scores.argmax())]:
            return
        nearby = range(max(peak - _NEARBY, 0), min(peak + _NEARBY + 1, len(scores)))
        likeness, start = max(
            (_squared_correlation(padded[:, t : t + length], known), t) for t in nearby
        )
        taken = length if likeness > least else _MARGIN
        scores[max(peak - taken, 0) : peak + taken] = 0
        if likeness > least:
            yield start - length // 2


def _squared_correlation(heard: np.ndarray, known: np.ndarray) -> float:
    """Compute the squared correlation of signals [antennas, L] at the best carrier offset."""
    norms = np.linalg.norm(heard.astype(complex), axis=1) * np.linalg.norm(known, axis=1)
    tones = abs(np.fft.fft(heard * known.conj(), 2 * known.shape[1])) ** 2
    return float(tones.sum(axis=0).max() / (norms @ norms)) if norms.any() else 0.0


def _refuse_a_change_of_gain(heard: np.ndarray, known: np.ndarray, symbols: int) -> None:
    """Raise `InputError` if the gain changes between the two ambles [2, antennas, L]."""
    matches, energies = (abs(np.sum(x * known.conj(), axis=-1)) for x in (heard, known))
    first, last = matches.sum(axis=1) / energies.sum(axis=1)
    total, explained = np.sum(abs(heard[0]) ** 2, axis=1) @ energies[0], matches[0] @ matches[0]
    error = 6 * np.sqrt(max(total / explained - 1, 0) / symbols)  # six standard errors
    if abs(last / first - 1) > _GAIN_STEP + error:
        raise InputError(
            f"its postamble has {last / first:.2f} times the gain of its preamble, as when the "
            f"receiver's gain is changed or {_CARRIERS}"
        )
