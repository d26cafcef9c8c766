"""Checks a whole transmitter's output: its error vector, and its power outside the channel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from otaflsim.frontends.iq import IqImbalance
from otaflsim.frontends.phase_noise import PhaseNoise
from otaflsim.frontends.rapp import Rapp
from otaflsim.links import AirLink
from otaflsim.links.radio.impairments import Impairments
from otaflsim.theory import hardware
from otaflsim.validation.bench import Bench, changed
from otaflsim.validation.checks import Check, mean_of, skipped
from otaflsim.waveforms.base import Numerology

EVM = "EVM, %"
ACLR = "ACLR, dB"
OUTSIDE = "Power outside the channel, dB"
NAMES = (EVM, ACLR, OUTSIDE)

_PROBES = 32
_FEWEST_SYMBOLS = 128  # in a block, for its own gain to be fitted
_SHOWN_POINTS = 400
_LIMITER = 1000.0  # the smoothness at which Rapp's curve is an ideal limiter


@dataclass(frozen=True)
class _Model:
    """A Gaussian signal at the power budget, after the transmitter."""

    correlation: np.ndarray
    """The autocorrelation within a block, at lags of 0, 1, ... samples."""
    coherent: float
    """The power that one gain for each block explains."""
    error: float
    """The relative error by which the predicted powers may be off."""


def check_emission(bench: Bench) -> Iterator[Check]:
    """Check the EVM, the ACLR and the power outside the channel.

    The predictions are for Gaussian updates at the power budget. The notes give the values for the
    bench's own updates.
    """
    model, band = _model(bench), _band(bench)
    probe = _sent(bench, bench.probe_link, bench.gaussian_probe("emission", _PROBES))
    given = _sent(bench, bench.plain, bench.updates)
    if not given[1].any():
        given = probe
    yield _check_evm(bench, model, probe, given)

    hertz = np.fft.fftfreq(probe[1].shape[1], 1 / bench.signals.sample_rate)
    measured = np.abs(np.fft.fft(probe[1])) ** 2
    predicted = np.full(len(hertz), np.nan)
    if model:
        length = bench.frame.length * bench.frame.bank.oversampling
        predicted = _spectrum(model.correlation, length, len(hertz))
    bench.tables["emission"] = _table(hertz, measured.mean(0), predicted, band)

    for name, ratio in ((ACLR, _adjacent), (OUTSIDE, _outside)):
        farthest_hz = band.channel_hz + band.measured_hz / 2 if name == ACLR else band.channel_hz
        if bench.signals.sample_rate / 2 < farthest_hz:
            yield from skipped("the oversampling is too low to show that band", name)
            continue
        own_hertz = np.fft.fftfreq(given[1].shape[1], 1 / bench.signals.sample_rate)
        worst = np.nanmax(ratio(np.abs(np.fft.fft(given[1])) ** 2, own_hertz, band))
        sign = -1 if name == ACLR else 1
        note = f"{sign * _db(worst):.1f} dB for the worst client with these updates"
        if name == ACLR and bench.radio.waveform.standard_numerology:
            note += "; NR asks for 30, and blocks are not windowed here"
        if not model:
            yield from skipped(f"no prediction for this bank or transmitter; {note}", name)
            continue
        wanted = float(ratio(predicted[None], hertz, band)[0])
        check = mean_of(name, ratio(measured, hertz, band), wanted, note, model.error * wanted)
        yield replace(
            check,
            measured=sign * _db(check.measured),
            predicted=sign * _db(wanted),
            tolerance=_db(1 + check.tolerance / wanted),
        )


def _sent(bench: Bench, link: AirLink, updates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ideal and the radiated samples [n, T] of ``link`` with the configured frame."""
    radio, bank = bench.radio, bench.radio.waveform
    if not bank.standard_numerology:
        bank = changed(bank, prefix=bench.frame.prefix, block=bench.frame.symbols)
    ideal = changed(link, waveform=bank, interleave=radio.interleave)
    clipping = Impairments(clip_db=radio.impairments.clip_db)
    real = changed(ideal, impairments=clipping, transmitter=radio.transmitter)
    return bench.capture(ideal, updates).tx, bench.capture(real, updates).tx


def _model(bench: Bench) -> _Model | None:
    frame, stages = bench.frame, list(bench.radio.hardware.transmitter.values())
    if (clip_db := bench.radio.impairments.clip_db) is not None:
        stages.append(Rapp(backoff_db=clip_db, smoothness=_LIMITER))
    mixers = [stage for stage in stages if isinstance(stage, IqImbalance)]
    oscillators = [stage for stage in stages if isinstance(stage, PhaseNoise)]
    amplifiers = [stage for stage in stages if isinstance(stage, Rapp)]
    is_known = len(stages) == len(oscillators) + bool(mixers) + bool(amplifiers)
    if not is_known or frame.bins != frame.symbols or (mixers and clip_db is not None):
        return None

    window, lags = (
        frame.size * frame.bank.oversampling,
        np.arange(frame.length * frame.bank.oversampling),
    )
    in_use = np.isin(np.arange(window), _bins_in_use(bench))
    correlation = (np.fft.ifft(in_use) * window / frame.bins)[lags % window]
    direct, image = 1.0, 0.0
    for mixer in mixers:
        direct, image = (abs(g) ** 2 for g in hardware.iq_gains(mixer.gain_db, mixer.phase_deg))
    power, orders = direct + image, np.ones(1)
    for amplifier in amplifiers:
        orders = hardware.rapp_orders(amplifier.backoff_db - _db(power), amplifier.smoothness)
    correlation = hardware.amplified(
        (direct * correlation + image * correlation.conj()) / power, orders
    )
    linewidth_hz = sum(oscillator.linewidth_hz for oscillator in oscillators)
    coherence = hardware.coherence(linewidth_hz, lags / bench.signals.sample_rate)
    coherent = orders[0] * direct / power * _spectrum(coherence, window, window)[0] / window
    # An image makes the amplifier's input improper, which its expansion does not allow for.
    return _Model(correlation * coherence, coherent, 0.02 + 16 * bool(amplifiers) * image / direct)


def _check_evm(
    bench: Bench,
    model: _Model | None,
    probe: tuple[np.ndarray, np.ndarray],
    given: tuple[np.ndarray, np.ndarray],
) -> Check:
    frame = bench.frame
    if np.allclose(*probe, rtol=1e-9, atol=0):
        return skipped("the transmitter is ideal", EVM)[0]
    note = f"{100 * math.sqrt(np.nanmax(_errors(bench, *given))):.2g}% for the worst client"
    note += " with these updates; a gain is fitted to each block"
    if not model or frame.symbols < _FEWEST_SYMBOLS:
        return skipped(f"no prediction for this bank or transmitter; {note}", EVM)[0]
    window = frame.size * frame.bank.oversampling
    in_band = _spectrum(model.correlation, window, window)[_bins_in_use(bench)].sum() / window
    wanted = in_band / model.coherent - 1
    allowance = (model.error + 16 / frame.symbols) * wanted
    check = mean_of(EVM, _errors(bench, *probe), wanted, note, allowance)
    measured, predicted, highest = (
        100 * math.sqrt(power) for power in (check.measured, wanted, wanted + check.tolerance)
    )
    return replace(check, measured=measured, predicted=predicted, tolerance=highest - predicted)


def _errors(bench: Bench, ideal: np.ndarray, radiated: np.ndarray) -> np.ndarray:
    """Return EVM² [n], as an analyser finds it after correcting each block's gain and phase."""
    sent, heard = (bench.frame.demodulate(torch.from_numpy(x)).numpy() for x in (ideal, radiated))
    energy = np.sum(abs(sent) ** 2, axis=2, keepdims=True)
    fitted = sent * np.sum(heard * sent.conj(), axis=2, keepdims=True) / np.where(energy, energy, 1)
    return _share(np.sum(abs(heard - fitted) ** 2, (1, 2)), np.sum(abs(fitted) ** 2, (1, 2)))


def _spectrum(correlation: np.ndarray, length: int, points: int) -> np.ndarray:
    """Return the mean periodogram of independent blocks of ``length``, at ``points`` bins."""
    tapered = correlation[:length] * (1 - np.arange(length) / length)
    folded = np.pad(tapered, (0, -length % points)).reshape(-1, points).sum(0)
    return np.asarray(2 * np.fft.fft(folded).real - tapered[0].real)


def _bins_in_use(bench: Bench) -> np.ndarray:
    """Return the indices of the occupied bins in the DFT of an oversampled block."""
    frame = bench.frame
    return (np.arange(frame.bins) - frame.bins // 2) % (frame.size * frame.bank.oversampling)


def _band(bench: Bench) -> Numerology:
    hertz, frame = bench.link.bandwidth_hz, bench.frame
    own = Numerology(hertz, hertz, hertz * frame.bins / frame.size)
    return bench.radio.waveform.standard_numerology or own


def _adjacent(power: np.ndarray, hertz: np.ndarray, band: Numerology) -> np.ndarray:
    """Return the mean power of the two adjacent channels over that of the own channel, [n]."""
    own = np.abs(hertz) <= band.measured_hz / 2
    neighbours = np.abs(np.abs(hertz) - band.channel_hz) <= band.measured_hz / 2
    return _share(power[:, neighbours].sum(1) / 2, power[:, own].sum(1))


def _outside(power: np.ndarray, hertz: np.ndarray, band: Numerology) -> np.ndarray:
    return _share(power[:, np.abs(hertz) > band.channel_hz / 2].sum(1), power.sum(1))


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Return ``part / whole``, or NaN for a client that sends nothing."""
    return np.asarray(part / np.where(whole > 0, whole, np.nan))


def _table(
    hertz: np.ndarray, measured: np.ndarray, predicted: np.ndarray, band: Numerology
) -> pd.DataFrame:
    """Return densities in dB over their in-channel mean, averaged to a few hundred points."""
    own = np.abs(hertz) <= band.measured_hz / 2
    densities = {"measured_db": measured, "predicted_db": predicted}
    table = pd.DataFrame({name: d / d[own].mean() for name, d in densities.items()})
    table.insert(0, "frequency_mhz", hertz / 1e6)
    table = table.groupby(pd.cut(hertz, _SHOWN_POINTS), observed=True).mean()
    for name in densities:
        table[name] = 10 * np.log10(table[name].clip(lower=1e-30))
    return table.assign(edge_mhz=band.channel_hz / 2e6).reset_index(drop=True)


def _db(ratio: float) -> float:
    return 10 * math.log10(max(ratio, 1e-30))
