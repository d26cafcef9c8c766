"""Checks each front end alone, by comparing its output with its input."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from otaflsim.core.settings import Parts
from otaflsim.frontends import FrontEnd
from otaflsim.frontends.adc import Adc
from otaflsim.frontends.iq import IqImbalance
from otaflsim.frontends.phase_noise import PhaseNoise
from otaflsim.frontends.rapp import Rapp
from otaflsim.theory import hardware
from otaflsim.validation.bench import Bench, changed
from otaflsim.validation.checks import Check, mean_of, same, skipped

NAMES = ("Front ends",)

_PROBES = 32
_SHOWN_POINTS = 40


def check_front_ends(bench: Bench) -> Iterator[Check]:
    """Check each front end on Gaussian updates.

    A row is named after the law that is checked, and after the stage's key.
    """
    radio = bench.radio.hardware
    if not (radio.transmitter or radio.receiver):
        yield from skipped("there is no transmitter or receiver table", *NAMES)
    for side, table in (("transmitter", radio.transmitter), ("receiver", radio.receiver)):
        for label, stage in table.items():
            yield _check(bench, side, label, stage)


def _check(bench: Bench, side: str, label: str, stage: FrontEnd) -> Check:
    key, updates = f"{side}.{label}", bench.gaussian_probe("front ends", _PROBES)
    link = changed(bench.probe_link, **{side: Parts({label: stage})})
    if side == "transmitter":
        updates[1::2] /= 2  # quiet clients, whose own rms must not matter
        before, after = (bench.capture(each, updates).tx for each in (bench.probe_link, link))
    else:
        rounds = [bench.capture(link, row[None]) for row in updates]
        before, after = np.array([(each.rx[0], each.output[0]) for each in rounds]).swapaxes(0, 1)
    if isinstance(stage, Rapp):
        return _check_amplifier(bench, f"Amplifier's curve, {key}", stage, before, after)
    if isinstance(stage, PhaseNoise):
        rate = bench.signals.sample_rate
        return _check_phase_noise(f"Phase noise, {key}", stage, rate, before, after)
    if isinstance(stage, IqImbalance):
        direct, image = hardware.iq_gains(stage.gain_db, stage.phase_deg)
        wanted = direct * before + image * before.conj()
        return same(f"IQ imbalance, {key}", after, wanted, "against μx + νx*")
    if isinstance(stage, Adc):
        return _check_converter(f"Quantisation, {key}", stage, before, after)
    return skipped("a plug-in states no law", key)[0]


def _check_amplifier(
    bench: Bench, name: str, stage: Rapp, before: np.ndarray, after: np.ndarray
) -> Check:
    # A roll-off widens the band, and the budget is for all of it.
    budget = math.sqrt(np.mean(abs(before[0]) ** 2) * bench.frame.bins / bench.frame.symbols)
    drive = np.abs(before).ravel() / budget
    wanted = hardware.rapp(drive, stage.backoff_db, stage.smoothness)
    order, levels = drive.argsort(), np.linspace(0, drive.max(), _SHOWN_POINTS)
    shown = np.unique(drive[order].searchsorted(levels).clip(max=len(drive) - 1))
    curves = {"input": drive, "measured": abs(after).ravel() / budget, "predicted": wanted}
    bench.tables["amplifier"] = pd.DataFrame({k: v[order[shown]] for k, v in curves.items()})
    note = "against Rapp's curve, with the back-off counted from the power budget"
    return same(name, after.ravel() / budget, wanted * np.exp(1j * np.angle(before.ravel())), note)


def _check_phase_noise(
    name: str, stage: PhaseNoise, rate: float, before: np.ndarray, after: np.ndarray
) -> Check:
    if not stage.linewidth_hz:
        return skipped("its linewidth is zero", name)[0]
    # The server has one oscillator, so its rows share their draws. Steps are independent.
    carrier = np.exp(1j * np.angle(after[0] * before[0].conj()))
    steps = np.abs(np.diff(carrier)) ** 2 / 2
    predicted = 1 - float(hardware.coherence(stage.linewidth_hz, np.array(1 / rate)))
    return mean_of(name, steps, predicted, "1 − E cos Δθ between samples, against 1 − exp(−πβ/f_s)")


def _check_converter(name: str, stage: Adc, before: np.ndarray, after: np.ndarray) -> Check:
    from scipy.optimize import minimize_scalar

    def error(steps: float) -> float:
        return hardware.quantiser_error(stage.bits, steps / 2**stage.bits)

    least = minimize_scalar(error, bounds=(2, 16), method="bounded").fun
    errors = np.mean(abs(after - before) ** 2, axis=1) / np.mean(abs(before) ** 2, axis=1)
    note = "error over input power, against the best uniform quantiser of a Gaussian"
    # In a fine converter, much of the error comes from overloads too rare to be sampled.
    return mean_of(name, errors, least, note, least * (0.02 if stage.bits <= 8 else 0.2))
