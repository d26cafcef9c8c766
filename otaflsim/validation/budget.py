"""Checks the link budget against a sum in decibels, and the energy against the transmit power."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from otaflsim.core.keys import Key
from otaflsim.links import AirLink
from otaflsim.links.digital import Digital
from otaflsim.links.radio.budget import Power
from otaflsim.validation.bench import Bench, changed, sigma_g_of
from otaflsim.validation.checks import ROUNDING, Check, near, sigmas, skipped

SNR = "Link budget, dB"
ENERGY = "Radiated power, dBm"
NAMES = (SNR, ENERGY)


def check_budget(bench: Bench) -> Iterator[Check]:
    link = bench.budgeted
    if not isinstance(link, AirLink | Digital):
        yield from skipped("there is no power or cell, or no noise", *NAMES)
        return
    if sigma_g_of(link) is not None:
        yield from skipped("sigma_g sets the noise, whatever the gains", SNR)
    else:
        yield _check_snr(bench, link)
    if isinstance(link, AirLink) and (power := link.link_budget.power):
        yield _check_power(bench, power)
    else:
        yield from skipped("it needs power and a waveform", ENERGY)


def _check_snr(bench: Bench, link: AirLink | Digital) -> Check:
    """Check each client's SNR, averaged over the fading."""
    budget, key, taps = link.link_budget, Key(bench.seed), bench.taps
    channel, gains = budget.propagation, taps.mean_power.numpy()
    if isinstance(link, AirLink):
        own = {"channel": link.channel, "power": link.power, "cell": link.cell}
        plain = changed(bench.plain, snr_db=link.snr_db, **own)
        signals = bench.capture(plain, bench.long_updates)
        measured = _db(gains * signals.scale**2 / np.mean(abs(signals.noise) ** 2))
        tolerance = float(_db(1 + sigmas() / math.sqrt(signals.noise.size)))
    else:
        measured, tolerance = bench.send(link).snr_db + _db(gains / bench.power), ROUNDING

    gains_db = _db(gains / bench.power * channel.unscaled_power(key, bench.grid))
    metres = channel.client_distances(key, bench.grid) if channel.has_distances else None
    cell, own_db = budget.cell, _db(link.channel.unscaled_power(key, bench.grid))
    if cell and metres is not None and not (cell.shadowing_db or link.channel.has_distances):
        paths = cell.path_lengths(key.child("geometry"), bench.clients)
        gains_db = own_db - cell.loss_1m_db + _db(np.mean(paths**-cell.exponent, axis=1))
    if power := budget.power:
        floor_dbm = power.noise_dbm_hz + _db(link.bandwidth_hz * bench.grid.occupied)
        predicted = power.tx_dbm + gains_db - floor_dbm - power.noise_figure_db
    else:
        assert cell is not None
        edge_m = max(cell.distances_m or [cell.radius_m or 0])
        predicted = link.snr_db + gains_db - own_db + cell.loss_1m_db + cell.exponent * _db(edge_m)

    place = {"client": np.arange(bench.clients)} if metres is None else {"distance_m": metres}
    bench.tables["budget"] = pd.DataFrame(place | {"measured": measured, "predicted": predicted})
    worst = np.abs(measured - predicted).argmax()
    low, median, high = np.quantile(predicted, [0, 0.5, 1])
    note = f"the clients' SNRs run from {low:.1f} to {high:.1f} dB, with a median of {median:.1f}"
    return near(SNR, measured[worst], predicted[worst], tolerance, note)


def _check_power(bench: Bench, power: Power) -> Check:
    """Check the transmit power, from the energy and the time that a second payload adds."""
    link, probe = (
        changed(bench.probe_link, power=power, sigma_g=None),
        bench.gaussian_probe("power", 1),
    )
    once, twice = (link.aggregate(np.tile(probe, count), seed=bench.seed) for count in (1, 2))
    watts = (twice.energy - once.energy) / (twice.airtime_seconds - once.airtime_seconds)
    predicted = power.tx_dbm + _db(bench.frame.symbols / bench.frame.bins)
    note = "of a client at its budget, from the joules and the airtime"
    return near(ENERGY, float(_db(watts)) + 30, float(predicted), ROUNDING, note)


def _db(ratio: np.ndarray | float) -> np.ndarray:
    return np.asarray(10 * np.log10(ratio))
