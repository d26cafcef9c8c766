"""Checks each configured impairment alone, by comparing its waveforms with clean ones."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from otaflsim.links import AirLink, make_link
from otaflsim.links.radio.impairments import Impairments
from otaflsim.validation.bench import Bench, changed, parts, planning
from otaflsim.validation.checks import Check, mean_of, same, skipped
from otaflsim.waveforms import Frame, to_samples
from otaflsim.waveforms.ofdm import Ofdm

CSI = "Channel estimate error"
PHASE = "Phase error"
CFO = "Carrier offset"
TIMING = "Timing offset"
CLIPPING = "Clipping"
INTERFERENCE = "Interference"
NAMES = (CSI, PHASE, CFO, TIMING, CLIPPING, INTERFERENCE)

_PROBES = 128
_PHASE_PROBES = 2048


def check_impairments(bench: Bench) -> Iterator[Check]:
    """Check each configured impairment, and list the others as not applying."""
    checks: dict[str, tuple[str, Callable[[Bench], Check]]] = {
        "csi_error": (CSI, _check_csi),
        "phase": (PHASE, _check_phase),
        "cfo": (CFO, _check_cfo),
        "timing": (TIMING, _check_timing),
        "clip_db": (CLIPPING, _check_clipping),
        "interference": (INTERFERENCE, _check_interference),
    }
    for key, (name, check) in checks.items():
        if getattr(bench.radio.impairments, key) == getattr(Impairments(), key):
            yield from skipped(f"impairments.{key} is not set", name)
        else:
            yield check(bench)


def _only(bench: Bench, link: AirLink, key: str) -> AirLink:
    value = getattr(bench.radio.impairments, key)
    return changed(link, impairments=changed(Impairments(), **{key: value}))


def _probe(bench: Bench, key: str) -> list[tuple[np.ndarray, Frame]]:
    """Return one block from each of many clients, first with the impairment and then without."""
    link = bench.probe_link
    updates = bench.rng(key).normal(size=(_PROBES, 2 * bench.frame.symbols))
    captures = (bench.capture(probe, updates) for probe in (_only(bench, link, key), link))
    return [(signals.tx, signals.frame) for signals in captures]


def _check_csi(bench: Bench) -> Check:
    link, share = bench.probe_link, bench.radio.impairments.csi_error
    estimate, truth = (
        planning(each, bench.seed, 8 * _PROBES)[0].response.numpy().ravel()
        for each in (_only(bench, link, "csi_error"), link)
    )
    errors = np.abs(estimate - math.sqrt(1 - share) * truth) ** 2
    return mean_of(CSI, errors, share, "its power over that of the channel")


def _check_phase(bench: Bench) -> Check:
    """Check the phase error.

    Squared angles are skewed, so this takes one short block from each of many clients.
    """
    link = make_link({"channel": "constant", "waveform": {"block": 4}})
    assert isinstance(link, AirLink)
    updates = np.ones((_PHASE_PROBES, 8))
    turned, clean = (
        bench.capture(each, updates).tx for each in (_only(bench, link, "phase"), link)
    )
    angles = np.angle(np.sum(turned * clean.conj(), axis=1))
    predicted = -math.expm1(-(bench.radio.impairments.phase**2) / 2)
    return mean_of(PHASE, 1 - np.cos(angles), predicted, "1 − E cos θ against 1 − exp(−σ²/2)")


def _check_cfo(bench: Bench) -> Check:
    (detuned, _), (clean, _) = _probe(bench, "cfo")
    offsets = _turns_per_step(detuned * clean.conj()) * clean.shape[-1]
    return _check_uniform(CFO, offsets, bench.radio.impairments.cfo, clean.shape[-1], "bins")


def _check_timing(bench: Bench) -> Check:
    late, clean = (
        frame.demodulate(torch.from_numpy(samples))[:, 0].numpy()
        for samples, frame in _probe(bench, "timing")
    )
    bins = bench.frame.size
    delays = -_turns_per_step(late * clean.conj()) * bins
    return _check_uniform(TIMING, delays, bench.radio.impairments.timing, bins, "samples")


def _turns_per_step(tones: np.ndarray) -> np.ndarray:
    """Return each row's frequency in cycles per step.

    A row is a complex tone under a real and positive envelope.
    """
    return np.angle(np.sum(tones[:, 1:] * tones[:, :-1].conj(), axis=1)) / (2 * np.pi)


def _check_uniform(name: str, offsets: np.ndarray, limit: float, period: int, unit: str) -> Check:
    if period < 2 or limit >= period / 2:
        return skipped("an offset of half a block or more cannot be told from a smaller", name)[0]
    return mean_of(name, np.abs(offsets), limit / 2, f"mean size in {unit}")


def _check_clipping(bench: Bench) -> Check:
    link = _only(bench, bench.plain, "clip_db")
    assert link.impairments.clip_db is not None
    clean, clipped = (np.abs(bench.capture(each).tx) for each in (bench.plain, link))
    uses = link.coder.uses(bench.updates.shape[1])
    filled = uses / (bench.frame.blocks(uses) * bench.frame.symbols)
    rms = np.sqrt(np.mean(clean**2, axis=1, keepdims=True) / filled)
    wanted = np.minimum(clean, rms * 10 ** (link.impairments.clip_db / 20))
    check = same(CLIPPING, clipped, wanted, "against an ideal limiter on each client's envelope")
    if check.passed and same(CLIPPING, clean, wanted, "").passed:
        return skipped("no sample reaches the clipping level", CLIPPING)[0]
    return check


def _check_interference(bench: Bench) -> Check:
    """Check the interference by its characteristic function, because its variance is infinite."""
    # Guards would leave only a part of each impulse.
    plain = changed(bench.plain, waveform=Ofdm()) if bench.frame.guard else bench.plain
    link = _only(bench, plain, "interference")
    interference = link.impairments.interference
    assert interference is not None
    updates = bench.long_updates
    clean, noisy = bench.capture(plain, updates), bench.capture(link, updates)
    impulses = to_samples(clean.frame.demodulate(torch.from_numpy(noisy.noise - clean.noise)))
    unit = (
        float(parts(clean.noise).std())
        if bench.frame.guard
        else bench.noise_deviation(link, updates)
    )
    unit = unit * 10 ** (interference.level_db / 20)
    # At its scale the function is 1/e whatever α is, and beyond that it is soon lost in sampling.
    samples = np.cos(math.sqrt(2) / 2 * parts(impulses.numpy()) / unit)
    note = "characteristic function at half its scale, against exp(−2^−α)"
    return mean_of(INTERFERENCE, samples, math.exp(-(2**-interference.alpha)), note)
