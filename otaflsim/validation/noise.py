"""Checks the noise on the samples (eq. 12), in the estimate (eq. 13) and on the downlink."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy import stats

from otaflsim.channels.noise import complex_normal
from otaflsim.core.keys import Key
from otaflsim.links import AirLink
from otaflsim.links.quantisers.uniform import Uniform
from otaflsim.validation.bench import Bench, changed, parts, recording_plans
from otaflsim.validation.checks import (
    FALSE_ALARM,
    UNHEARD,
    Check,
    deviation_of,
    law_of,
    mean_of,
    near,
    skipped,
    undecided,
)

SAMPLE_NOISE = "Noise on the samples"
GAUSSIAN = "Gaussian noise"
WHITE = "White noise"
ESTIMATE_NOISE = "Noise in the estimate"
NAMES = (SAMPLE_NOISE, GAUSSIAN, WHITE, ESTIMATE_NOISE)
DOWNLINK = "Downlink noise"

_LAGS = 32
_SYMBOLS = 8192
_BROADCASTS, _LISTENERS, _ENTRIES = 32, 256, 64


def check_noise(bench: Bench) -> Iterator[Check]:
    """Check the uplink's noise, on enough whole blocks to measure a power within a few percent."""
    link, updates = bench.plain, bench.long_updates
    deviation = bench.noise_deviation(link, updates)
    if deviation == 0:
        yield from skipped("the link has no noise", *NAMES)
        return
    signals = bench.capture(link, updates)
    values = parts(signals.noise)
    note = "standard deviation of each real part"
    yield deviation_of(SAMPLE_NOISE, values, deviation, len(values), note)

    noise = signals.noise[0] / (values.std() or 1.0)
    standard = parts(noise)
    yield law_of(GAUSSIAN, stats.norm.cdf(standard), "from the normal law")
    expected = np.linspace(-3.5, 3.5, 57)
    measured = np.quantile(standard, stats.norm.cdf(expected))
    bench.tables["noise_qq"] = pd.DataFrame({"normal": expected, "measured": measured})
    yield _check_white(bench, noise / math.sqrt(2))

    if link.transceiver.codes_linearly:
        yield _check_estimate(bench, updates, deviation)
    else:
        yield from skipped("the scheme is not linear", ESTIMATE_NOISE)


def _check_white(bench: Bench, noise: np.ndarray) -> Check:
    if not noise.any():
        return undecided(WHITE, "the samples hold no noise")
    lags = np.arange(_LAGS + 1)
    sizes = np.abs([np.vdot(noise[: len(noise) - lag], noise[lag:]) for lag in lags]) / len(noise)
    # At each lag, the squared magnitude is exponential with a mean of 1/samples.
    limit = math.sqrt(math.log(_LAGS / FALSE_ALARM) / len(noise))
    table = {"lag": lags, "magnitude": sizes, "tolerance": limit}
    bench.tables["noise_autocorrelation"] = pd.DataFrame(table)
    note = f"largest autocorrelation at lags 1 to {_LAGS}"
    return near(WHITE, sizes[1:].max(), 0.0, limit, note)


def _check_estimate(bench: Bench, updates: np.ndarray, deviation: float) -> Check:
    """Check the estimate's noise on two streams, which share their fading but not their noise."""
    assert isinstance(bench.link, AirLink)
    (link, seen), frame = (
        recording_plans(changed(bench.plain, fidelity=bench.link.fidelity)),
        bench.frame,
    )
    clients, d = updates.shape
    estimates = []
    for stream in ("first", "second"):
        ids = range(clients)
        uplink = link.open(Key(bench.seed), ids, d, round=0, population=clients, stream=stream)
        uplink.add(ids, torch.from_numpy(updates))
        estimates.append(uplink.close().estimate.numpy())

    # The matched filters weigh a bin by the share of their energy that lies on it.
    shares = np.ones(frame.bins)
    if frame.bins > frame.symbols:
        symbols = torch.from_numpy(complex_normal(bench.rng("shares"), (256, frame.symbols)))
        shares = frame.bank.spread(symbols).abs().square().mean(0).numpy()
    combiner = seen[0][1].combiner[0]
    weights = combiner.abs().square().sum(0).numpy() * shares / shares.sum() / bench.power
    weights *= link.server_antennas / link.array_gain  # the scheme plans behind the beams
    if not weights.any():
        return undecided(ESTIMATE_NOISE, UNHEARD)
    # Half the nominal degrees of freedom, since unequal weights fatten the tails.
    freedom = d / (2 * frame.symbols) * weights.sum() ** 2 / np.sum(weights**2)
    difference = (estimates[0] - estimates[1]) / math.sqrt(2)
    predicted = deviation * math.sqrt(weights.sum())
    return deviation_of(ESTIMATE_NOISE, difference, predicted, freedom, "standard deviation of ξ")


def check_downlink(bench: Bench) -> Iterator[Check]:
    """Check the noise of the broadcast, which every kind of link has."""
    if bench.link.downlink.scheme:
        yield from _check_real_downlink(bench)
        return
    snr_db = bench.link.downlink.snr_db
    if snr_db is None:
        yield from skipped("the downlink has no noise", DOWNLINK)
        return
    # Zeros show the noise at any SNR, where larger values would round it away.
    values = torch.zeros(_SYMBOLS, dtype=torch.float64)
    values[0] = math.sqrt(_SYMBOLS)
    noise = bench.link.broadcast(Key(bench.seed), range(2), values, round=0)[:, 1:].numpy()
    note = "standard deviation, for values of unit rms"
    yield deviation_of(DOWNLINK, noise, 10 ** (-snr_db / 20), noise.size, note)


def _check_real_downlink(bench: Bench) -> Iterator[Check]:
    """Check the MSE at the clients that receive the broadcast, against its closed form."""
    link = bench.budgeted or bench.link
    keys, channel, law = link.downlink, link.channel, link.channel.distribution()
    link = changed(link, downlink=changed(keys, send=None))
    values = bench.rng("downlink").standard_normal(_ENTRIES)
    is_plain = channel.flat and not (channel.path_loss or link.link_budget.is_set)
    if keys.scheme == "digital":
        count, predicted = bench.clients, Uniform().moments(values, keys.entry_bits)[1]
    elif law and is_plain and link.grid().pairs == 1 and keys.least_gain:
        count, power = _LISTENERS, law.moment(2)
        least = math.sqrt(keys.least_gain * power)
        inverse = law.expect(lambda h: power / h**2, lb=least, conditional=True)
        predicted = np.mean(values**2) * inverse / 10 ** (keys.nominal_snr_db / 10)
    else:
        reason = "its closed form needs flat fading, one antenna, no path loss and a threshold"
        yield from skipped(reason, DOWNLINK)
        return
    errors = []
    for trial in range(_BROADCASTS):
        # Only a new seed renews frozen fading. Digital needs none, and spares a 3GPP model's drops.
        key = Key(bench.trial_seed("downlink", trial if keys.scheme == "analog" else 0))
        arrived = link.broadcast(key, range(count), torch.from_numpy(values), round=trial).numpy()
        squares = (arrived[~np.isnan(arrived[:, 0])] - values) ** 2
        # A multicast's clients share their rounding, and an analog client's entries its fading.
        errors += list(squares[:1].ravel() if keys.scheme == "digital" else squares.mean(1))
    if len(errors) < 2:
        yield undecided(DOWNLINK, "no client heard it; lower link.downlink.threshold or rate")
    else:
        yield mean_of(DOWNLINK, np.array(errors), predicted, "MSE at the clients who hear it")
