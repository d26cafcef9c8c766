"""Checks the pilots' channel estimate, and how repeated pilots correct a carrier offset."""

import math
from collections.abc import Iterator

import numpy as np

from otaflsim.core.keys import Key
from otaflsim.links.radio.estimators.pilots import Pilots
from otaflsim.links.radio.impairments import Impairments
from otaflsim.theory.estimation import pilot_error
from otaflsim.validation.bench import Bench, changed, response
from otaflsim.validation.checks import Check, mean_of, same, skipped
from otaflsim.validation.trials import Batch, trials

ERROR = "Estimator's error"
AGAIN = "Sounding again"
NAMES = (ERROR, AGAIN)

_HIGHEST_SNR_DB = 30.0  # above it, the error is that of taps which lie out of band
_FREQUENCIES_PER_TAP = 4
_MOST_PROBE_SYMBOLS = 2**20


def check_pilots(bench: Bench) -> Iterator[Check]:
    """Check the pilots, with the configured offsets, front ends, path loss and speed left out."""
    if not (pilots := bench.radio.pilots):
        yield from skipped("pilots is not set", *NAMES)
        return
    yield _check_error(bench, pilots)
    yield _check_again(bench, pilots)


def _check_error(bench: Bench, pilots: Pilots) -> Check:
    snr_db, grid = min(bench.radio.snr_db, _HIGHEST_SNR_DB), bench.grid
    channel = bench.channel_without_path_loss.standing()
    if channel.varies:
        return skipped("this channel moves on while the pilots take turns", ERROR)[0]
    link = changed(bench.level, snr_db=snr_db, pilots=pilots, channel=channel)
    link = changed(link, client_antennas=1)  # a scheme sees no single antenna's estimate
    together = bench.clients if link.knows == "sum" else 1

    def errors(batch: Batch) -> np.ndarray:
        key, rounds, ids = Key(batch.seed), batch.result.rounds, range(bench.clients)
        taps = batch.link.channel.draw_rounds(key, ids, link.grid(rounds[0], len(ids)), len(rounds))
        truth = response(taps, bench.frame.frequencies().numpy()[: batch.known.shape[-1]])
        error = batch.known - truth / math.sqrt(channel.moments(key, grid).power)
        return np.mean(abs(error.sum(axis=1) if together > 1 else error) ** 2, axis=-1)

    each_trial = bench.clients * grid.antennas // together
    count = max(math.ceil((2048 if channel.flat else 256) / each_trial), 2)
    [found] = trials(bench, link, bench.brief_updates, errors, count)

    covariance = together * channel.tap_covariance(grid)
    # Fewer bins with less noise on each tell as much, as long as they resolve the taps.
    uses = min(pilots.uses, _FREQUENCIES_PER_TAP)
    count = uses * len(covariance)
    frequencies = grid.occupied * ((np.arange(count) + 0.5) / count - 0.5)
    noise, is_lmmse = 10 ** (-snr_db / 10) * uses / pilots.uses, pilots.estimator == "lmmse"
    predicted = pilot_error(frequencies, covariance, noise, is_lmmse=is_lmmse)
    is_exact = grid.occupied == 1 and (channel.flat or not is_lmmse)
    note = f"E|Ĥ − H|² on a bin at {snr_db:.3g} dB, for {pilots.estimator}"
    return mean_of(ERROR, found.ravel(), predicted, note, 0 if is_exact else 0.15 * predicted)


def _check_again(bench: Bench, pilots: Pilots) -> Check:
    """Check that a client with a carrier offset is received alike after each of two soundings."""
    if not pilots.every or pilots.every * bench.frame.symbols > _MOST_PROBE_SYMBOLS:
        return skipped("pilots.every is not set, or is too large to try", AGAIN)[0]
    offset = Impairments(cfo=0.1 / pilots.every)
    link = changed(bench.probe_link, pilots=pilots, impairments=offset, sigma_g=None, snr_db=300.0)
    run = bench.rng("again").normal(size=2 * pilots.every * bench.frame.symbols)
    first, second = link.aggregate(np.tile(run, (1, 2)), seed=bench.seed).estimate.reshape(2, -1)
    return same(AGAIN, second, first, "between the blocks after two soundings")
