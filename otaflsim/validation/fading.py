"""Checks the channel's statistics, and the scheme's transmit power against its budget."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from otaflsim.channels.base import Moments
from otaflsim.channels.calibration import magnitudes
from otaflsim.channels.trace import Trace
from otaflsim.core.draws import Draws
from otaflsim.core.keys import Key
from otaflsim.links import AirLink
from otaflsim.validation.bench import Bench
from otaflsim.validation.checks import (
    ROUNDING,
    UNHEARD,
    Check,
    law_of,
    mean_near,
    mean_of,
    sigmas,
    skipped,
    undecided,
    undecided_if_too_wide,
)
from otaflsim.validation.trials import Batch, trials

MEAN = "Mean gain"
POWER = "Mean power gain"
LAW = "Fading law"
INDEPENDENCE = "Independent clients"
BUDGET = "Power budget"
NAMES = (MEAN, POWER, LAW, INDEPENDENCE, BUDGET)

# Truncated inversion sets its power from a finite sample of the channel.
_BUDGET_SLACK = 0.05
# A pass shows that the mean power is below this many budgets.
_RULED_OUT = 2.0
_DOUBLINGS = 4
_POWER_CAPS = (128, 32, 8, 2)


def check_fading(bench: Bench) -> Iterator[Check]:
    """Check the fading's moments, distribution and independence, and the power budget.

    Every client of every trial is one independent sample, taken before path loss.
    """
    channel = bench.channel_without_path_loss
    moments = channel.moments(Key(bench.seed), bench.grid)
    samples, most_trials = (1024, max(64, 256 // bench.clients)) if moments.error else (2**14, 512)
    count = max(min(math.ceil(samples / bench.clients), most_trials), 2)
    # Correlation must leave the law as it is, so it stays on, and each trial then needs a seed.
    rounds = count if channel.has_common_distribution and not channel.correlation else 1
    ids, grid, draws = range(bench.clients), bench.grid, []
    for first in range(0, count, rounds):
        key = Key(bench.trial_seed("fading", first))
        taps = channel.draw_rounds(key, ids, replace(grid, round=first), rounds)
        draws.append(taps.gains[:, :, 0].numpy())
    # [trials, clients, frequencies], at the first antenna.
    gains = magnitudes(np.concatenate(draws), grid.occupied)
    law = channel.distribution()
    bench.tables["fading"] = _histogram(gains, law, moments)
    if isinstance(channel, Trace):
        yield from skipped("a trace is replayed, not drawn from a law", *NAMES)
        return

    means = gains.mean(axis=-1)
    calibration = sigmas() * moments.error
    yield mean_of(
        MEAN, means.ravel(), moments.mean, "E|H| against mu_h", calibration * moments.mean
    )
    powers = np.square(gains).mean(axis=-1).ravel()
    note = f"E|H|², which gives σ_h = {moments.std:.3g}"
    yield mean_of(POWER, powers, moments.power, note, 2 * calibration * moments.power)
    if law is None:
        yield from skipped("this channel states no continuous law", LAW)
    else:
        yield law_of(LAW, law.cdf(gains[..., 0].ravel()), f"from the {law.dist.name} law")
    yield _check_independence(means)
    yield from _check_budget(bench)


def _check_independence(gains: np.ndarray) -> Check:
    """Check that the ``gains`` [trials, clients] of neighbouring clients are uncorrelated.

    Clients that share their fading have a correlation of 1.
    """
    if gains.shape[1] == 1:
        return skipped("there is one client", INDEPENDENCE)[0]
    if gains.std() <= ROUNDING * gains.mean():
        return skipped("the gain does not vary", INDEPENDENCE)[0]
    standard = (gains - gains.mean()) / gains.std()
    products = (standard[:, :-1:2] * standard[:, 1::2]).ravel()
    note = "correlation of |H| between neighbours"
    return undecided_if_too_wide(mean_near(INDEPENDENCE, products, 0.0, note), 1.0)


def _check_budget(bench: Bench) -> Iterator[Check]:
    if not isinstance(bench.link, AirLink):
        yield from skipped("this link has no precoder", BUDGET)
        return
    link, updates, symbols = bench.level, bench.brief_updates, _symbol_powers(bench)
    # Only a scheme that reads the levels can count on a client's being quiet.
    symbols = symbols if link.transceiver.reads_levels else symbols.max(keepdims=True)
    count = math.ceil((1024 if link.channel.flat else 64) / max(bench.clients, 4))

    def measure(batch: Batch) -> np.ndarray:
        return np.asarray(np.mean(abs(batch.precoder) ** 2, axis=-1) * symbols)

    for powers in trials(bench, link, updates, measure, count, _DOUBLINGS):
        if not (check := _budget_verdict(powers.ravel())).is_undecided:
            break
    if len(symbols) > 1:  # the quiet clients must not hide an excess of the loudest
        own = _budget_verdict(powers[:, symbols.argmax()])
        if not (own.passed or own.is_undecided):
            check = replace(own, note=f"for the client of the largest level, {own.note}")
    yield check


def _budget_verdict(powers: np.ndarray) -> Check:
    """Check that the mean of ``powers``, in units of the power budget, is at most 1.

    A heavy tail widens the confidence interval as fast as it raises the mean, so means of capped
    powers are tried too. Capping only lowers a mean: if a capped mean is above the budget, so is
    the true one.
    """
    if not powers.any():
        return undecided(BUDGET, UNHEARD)
    note = "mean |precoder|² times the power of the symbols; a lower mean meets the budget"
    whole = mean_near(BUDGET, powers, 1.0, note, _BUDGET_SLACK)
    for cap in (math.inf, *_POWER_CAPS):
        capped = f" even with each client's capped at {cap}" if cap < powers.max() else ""
        note = f"the mean power is {whole.measured:.3g} budgets, and is too high{capped}"
        check = mean_near(BUDGET, powers.clip(max=cap), 1.0, note, _BUDGET_SLACK)
        if not check.measured <= 1 + check.tolerance:
            return check
    # The budget is a ceiling, so any lower mean meets it.
    below = replace(whole, passed=whole.measured <= 1 + whole.tolerance)
    return undecided_if_too_wide(below, _RULED_OUT - whole.measured)


def _symbol_powers(bench: Bench) -> np.ndarray:
    """Compute the mean square [N] of each client's symbols, over the one that sizes the noise."""
    coder, updates = bench.plain.coder, bench.on_the_air(bench.updates)[0]
    draws = Draws(Key(bench.seed).child("validation", "encode"), range(1), range(bench.clients))
    [powers] = coder.encode(updates, draws).abs().square().mean(-1)
    return np.asarray(powers / coder.scale(coder.level(updates)) ** 2)


def _histogram(gains: np.ndarray, law: Any, moments: Moments) -> pd.DataFrame:
    top = max(float(np.quantile(gains, 0.9995)), 1.5 * moments.mean)
    edges = np.linspace(0, top, 41)
    width = edges[1]
    table = pd.DataFrame({"gain": edges[:-1] + width / 2, "width": width})
    table["measured"] = np.histogram(gains, edges)[0] / gains.size / width
    table["predicted"] = np.nan if law is None else np.diff(law.cdf(edges)) / width
    return table
