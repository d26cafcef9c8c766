"""Checks the waveforms: orthonormality (eqs. 10 and 11), spectrum and peak power."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy import signal

from otaflsim.channels.noise import complex_normal
from otaflsim.theory.signals import papr_ccdf
from otaflsim.validation.bench import Bench, changed, parts
from otaflsim.validation.checks import ROUNDING, Check, law_of, near, same, sigmas, skipped
from otaflsim.waveforms import to_samples
from otaflsim.waveforms.nr import NewRadio

GRAM = "Gram matrix"
INNER_PRODUCTS = "Inner products"
MATCHED_FILTER = "Matched filter"
PAPR = "PAPR law"
GUARDS = "Guard bands"
NUMEROLOGY = "Numerology"
INTERLEAVER = "Interleaver"
NAMES = (GRAM, INNER_PRODUCTS, MATCHED_FILTER, PAPR, GUARDS, NUMEROLOGY, INTERLEAVER)

_SHOWN = 32
_PAPR_SYMBOLS = 2**20


def check_bank(bench: Bench) -> Iterator[Check]:
    """Check the waveforms' orthonormality, peak power, guard bands, numerology and interleaver.

    Inner products are taken between the sampled waveforms, over one block without its prefix.
    """
    frame = bench.frame
    bare = replace(frame, prefix=0, advance=0, extra=0)
    count = min(_SHOWN, frame.symbols)
    basis = bare.synthesise(torch.eye(count, frame.symbols, dtype=torch.complex128)).numpy()
    gram = basis @ basis.conj().T
    row, column = np.indices(gram.shape).reshape(2, -1)
    bench.tables["gram"] = pd.DataFrame(
        {"row": row, "column": column, "magnitude": abs(gram).ravel()}
    )
    error = np.abs(gram - np.eye(count)).max()
    yield near(GRAM, error, 0.0, ROUNDING, f"largest |G − I| among the first {count} waveforms")

    symbols = complex_normal(bench.rng("bank"), (8, frame.symbols))
    waves = bare.synthesise(torch.from_numpy(symbols)).numpy()
    note = f"between random sums of all {frame.symbols} waveforms"
    yield same(INNER_PRODUCTS, waves @ waves.conj().T, symbols @ symbols.conj().T, note)
    heard = frame.matched_filter(frame.synthesise(torch.from_numpy(symbols)), frame.symbols)
    yield same(MATCHED_FILTER, heard.numpy(), symbols, "of symbols synthesised and filtered")

    bench.tables["spectrum"] = _spectrum(bench)
    yield from _check_papr(bench)
    yield _check_guards(bench, waves)
    yield _check_numerology(bench)
    yield _check_interleaver(bench)


def _check_guards(bench: Bench, waves: np.ndarray) -> Check:
    """Check that the guard bands are empty in ``waves`` [n, samples], blocks without a prefix."""
    bank, rate = bench.radio.waveform, bench.signals.sample_rate
    if standard := bank.standard_numerology:
        edge_hz = standard.measured_hz / 2
    elif guard := bank.guard:
        edge_hz = bench.link.bandwidth_hz * ((1 - guard) / 2 + 0.5 / bench.frame.size)
    else:
        return skipped("the bins fill the band", GUARDS)[0]
    power = np.abs(np.fft.fft(waves)) ** 2
    outside = power[:, np.abs(np.fft.fftfreq(waves.shape[1], 1 / rate)) > edge_hz].sum()
    return near(GUARDS, outside / power.sum(), 0.0, ROUNDING**2, "a block's share of power in them")


def _check_numerology(bench: Bench) -> Check:
    bank = bench.radio.waveform
    if not isinstance(bank, NewRadio):
        return skipped("the waveform follows no standard", NUMEROLOGY)[0]
    blocks = (12 if bank.extended_prefix else 14) * bank.spacing_khz // 15
    updates = np.ones((1, 2 * blocks * bench.frame.symbols))
    signals = bench.capture(changed(bench.probe_link, waveform=bank), updates)
    milliseconds = 1e3 * signals.tx.shape[1] / signals.sample_rate
    return near(NUMEROLOGY, milliseconds, 1.0, ROUNDING, f"milliseconds in {blocks} blocks")


def _check_interleaver(bench: Bench) -> Check:
    """Check that ascending entries come back unchanged, and show no order or sign on the air."""
    if not bench.radio.interleave:
        return skipped("this link does not interleave", INTERLEAVER)[0]
    ramp = np.linspace(1, 2, bench.long_updates.shape[1])[None]
    link = changed(bench.probe_link, interleave=True, sigma_g=0.0)
    reception = link.aggregate(ramp, seed=bench.seed, capture=True)
    restored = same(INTERLEAVER, reception.estimate, ramp[0], "of the entries that come back")
    if not restored.passed:
        return restored
    signals = reception.signals
    assert signals is not None
    tx = torch.from_numpy(signals.tx[0] / signals.precoder[0, 0])
    sent = parts(signals.frame.matched_filter(tx, ramp.size // 2).numpy())
    found = max(abs(np.corrcoef(abs(sent), ramp[0])[0, 1]), abs(np.sign(sent).mean()))
    note = "the larger of the mean sign on the air, and the correlation with the entries' order"
    return near(INTERLEAVER, found, 0.0, sigmas() / math.sqrt(ramp.size), note)


def _check_papr(bench: Bench) -> Iterator[Check]:
    frame = bench.frame
    curves = [_ccdf("transmitted", _transmitted_papr(bench))]
    if frame.bins == frame.symbols:
        blocks = min(max(_PAPR_SYMBOLS // frame.symbols, 32), 4096)
        symbols = torch.from_numpy(complex_normal(bench.rng("papr"), (blocks, frame.symbols)))
        peaks = to_samples(frame.bank.spread(symbols)).abs().square().amax(-1).numpy()
        curves.append(_ccdf("gaussian", peaks))
        levels = np.geomspace(peaks.min(), peaks.max(), 100)
        law = {"papr_db": 10 * np.log10(levels), "ccdf": papr_ccdf(levels, frame.bins)}
        curves.append(pd.DataFrame({"series": "closed_form", **law}))
        note = "from (1 − exp(−r))^M, for Gaussian symbols at the Nyquist rate"
        yield law_of(PAPR, 1 - papr_ccdf(peaks, frame.bins), note)
    else:
        yield from skipped("this bank has more bins than symbols, so its samples correlate", PAPR)
    bench.tables["papr"] = pd.concat(curves, ignore_index=True)


def _transmitted_papr(bench: Bench) -> np.ndarray:
    """Return each block's peak power over its client's mean power.

    A padded last block is left out.
    """
    frame = bench.frame
    whole = max(bench.radio.coder.uses(bench.updates.shape[1]) // frame.symbols, 1)
    power = np.abs(bench.signals.tx) ** 2
    ends = np.array([frame.duration(block + 1) for block in range(whole)]) * frame.bank.oversampling
    power = power[:, ends[:, None] + np.arange(-frame.length * frame.bank.oversampling, 0)]
    power = power[power.any(axis=(1, 2))]
    ratios = power.max(axis=2) / power.mean(axis=(1, 2))[:, None]
    return ratios[ratios > 0]


def _ccdf(series: str, ratios: np.ndarray) -> pd.DataFrame:
    exceeded = np.arange(len(ratios), 0, -1) / len(ratios)
    return pd.DataFrame(
        {"series": series, "papr_db": 10 * np.log10(np.sort(ratios)), "ccdf": exceeded}
    )


def _spectrum(bench: Bench) -> pd.DataFrame:
    """Return Welch's spectral densities, in dB over the mean in-band density of one client."""
    signals = bench.signals
    segment = min(256, signals.tx.shape[-1])
    densities = {}
    for name, samples in (
        ("transmitted", signals.tx),
        ("received", signals.rx),
        ("noise", signals.noise),
    ):
        hertz, density = signal.welch(
            samples, signals.sample_rate, nperseg=segment, detrend=False, return_onesided=False
        )
        densities[name] = density.mean(axis=0)
    reference = densities["transmitted"].mean() * signals.frame.bank.oversampling or 1.0
    table = pd.DataFrame(densities) / reference
    table = np.log10(table.where(table > 0)).mul(10).add_suffix("_db")
    table.insert(0, "frequency_mhz", hertz / 1e6)
    return table.sort_values("frequency_mhz")
