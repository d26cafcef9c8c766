"""Checks the aggregation error of the link as configured, from weak noise to strong."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from otaflsim.channels.trace import Trace
from otaflsim.core.keys import Key
from otaflsim.links import AirLink, Link
from otaflsim.links.digital import Digital
from otaflsim.validation.bench import Bench, changed, sigma_g_of, thinned
from otaflsim.validation.checks import (
    FALSE_ALARM,
    ROUNDING,
    Check,
    mean_near,
    sigmas,
    skipped,
    undecided,
    undecided_if_too_wide,
)
from otaflsim.validation.trials import Batch, measured, trials

MSE = "MSE"

_TOO_ERRATIC = "at this level, which is not the link's, the error is too erratic to sample"
_ENTRIES = 1024
_SNRS_DB = (-20.0, -10.0, 0.0, 10.0, 20.0, 30.0)
_PLOTTED_TRIALS = 4
_MULTIPATH_TRIALS = 24
_CURVE_POINTS = 40
_LEAST_TRIALS, _MOST_TRIALS, _CLIENT_TRIALS = 200, 500, 4000
# How often the number of rounds may be doubled to reach a verdict: at the configured noise level,
# and at the other levels.
_DOUBLINGS, _OTHER_DOUBLINGS = 4, 1


def check_error(bench: Bench) -> Iterator[Check]:
    """Check the MSE against its closed form at several noise levels.

    Where no closed form exists, a few rounds are still measured for the figure.
    """
    exact = bench.updates.mean(axis=0)
    points = pd.DataFrame({"exact_mean": exact, "estimate": bench.send(bench.link).estimate})
    bench.tables["estimate"] = thinned(points)

    updates = bench.updates[:, :: math.ceil(len(exact) / _ENTRIES)]
    updates = updates if updates.any() else bench.updates
    link = bench.link
    key, values = _noise_levels(link, updates)
    if key is None:
        yield _measure(bench, link, updates, MSE, _DOUBLINGS)[0]
        return
    rows, checks = [], []
    for value in values:
        name = f"{MSE} at {key} = {value:.3g}"
        configured = value == getattr(link, key)
        doublings = _DOUBLINGS if configured else _OTHER_DOUBLINGS
        check, row = _measure(bench, changed(link, **{key: value}), updates, name, doublings)
        rows.append({key: value, **row, "configured": configured})
        # We chose the other levels, so one that cannot be sampled says nothing of the link.
        is_left_out = check.is_undecided and not configured
        checks += skipped(_TOO_ERRATIC, name) if is_left_out else [check]
    if all(math.isnan(row["predicted"]) for row in rows):
        checks = skipped(_no_formula(link), MSE)
    else:
        rows += _curve(link, updates, key, values)
    bench.tables["mse"] = pd.DataFrame(rows).sort_values(key, kind="stable")
    yield from checks


def _curve(link: Link, updates: np.ndarray, key: str, values: list[float]) -> list[dict[str, Any]]:
    """Return the closed form at noise levels between the simulated points."""
    if key == "sigma_g":
        levels = np.geomspace(min(filter(None, values)), values[-1], _CURVE_POINTS)
    else:
        levels = np.linspace(values[0], values[-1], _CURVE_POINTS)
    return [
        {key: x, "predicted": changed(link, **{key: x}).predicted_mse(updates), "configured": False}
        for x in levels[1:-1].tolist()
    ]


def _noise_levels(link: Link, updates: np.ndarray) -> tuple[str | None, list[float]]:
    """Return the key that sets the noise, and its values around where noise overtakes fading."""
    if (sigma_g := sigma_g_of(link)) is not None:
        middle = round(math.log10(math.sqrt(np.mean(updates**2) / len(updates))))
        levels = {float(f"{digit}e{middle + power}") for power in (-2, -1, 0) for digit in (1, 3)}
        return "sigma_g", sorted(levels | {10.0 ** (middle + 1), sigma_g})
    if isinstance(link, AirLink | Digital):
        return "snr_db", sorted({*_SNRS_DB, link.snr_db})
    return None, []


def _no_formula(link: Link) -> str:
    return f"no closed form is known for {link.scheme} with this channel and these impairments"


def _measure(
    bench: Bench, link: Link, updates: np.ndarray, name: str, doublings: int
) -> tuple[Check, dict[str, float]]:
    """Measure the MSE at one noise level. Return the check, and its point in the figure."""
    predicted = None if isinstance(link.channel, Trace) else link.predicted_mse(updates)
    exact, lost = updates.mean(axis=0), "outage" if _has_outage(link) else "truncated"

    def measure(batch: Batch) -> np.ndarray:
        """Find each round's error, and the share of clients lost: NaN if the link drops none."""
        # The batch's own ``mse`` is not used. The link under test computes it, and for the ideal
        # link it is a sum minus itself.
        errors = np.mean((batch.result.estimates.numpy() - exact) ** 2, axis=1)
        return np.stack(np.broadcast_arrays(errors, batch.result.columns.get(lost, math.nan)), 1)

    if predicted is not None and link.channel.flat:
        count = min(max(_CLIENT_TRIALS // len(updates), _LEAST_TRIALS), _MOST_TRIALS)
        samples = trials(bench, link, updates, measure, count, doublings)
    else:  # a formula that holds under multipath depends on neither geometry nor correlation
        count = _PLOTTED_TRIALS if predicted is None else _MULTIPATH_TRIALS
        counts = (count * 2**doubling for doubling in range(doublings + 1))
        samples = (measured(link, updates, measure, bench.seed, rounds) for rounds in counts)
    for found in samples:
        errors, heard = found[:, 0], len(updates) * (1 - found[:, 1].mean())
        if predicted is None:
            check = skipped(_no_formula(link), name)[0]
            break
        if heard < min(1, len(updates) / 2):
            check = undecided(name, "clients are heard too rarely to sample the error")
            break
        allowance = _calibration_allowance(bench, link, updates, predicted)
        if not math.isnan(heard):
            allowance += _dropout_allowance(link, updates, predicted, heard, len(errors))
        check = mean_near(
            name, errors, predicted, f"per entry, over {len(errors)} rounds", allowance
        )
        # An exact link is held to an identity, and has no error to resolve.
        check = undecided_if_too_wide(check, max(predicted, ROUNDING**2 * np.mean(updates**2)))
        if not check.is_undecided:
            break
    row = {"mean": errors.mean(), "standard_error": errors.std(ddof=1) / math.sqrt(len(errors))}
    if isinstance(link, AirLink) and link.impairments.interference:
        row = {"median": float(np.median(errors))}
    return check, {**row, "predicted": math.nan if predicted is None else predicted}


def _dropout_allowance(
    link: Link, updates: np.ndarray, mse: float, heard: float, trials: int
) -> float:
    """Return the tolerance for lost clients.

    A loss can be too rare to occur in the trials, and still contribute to the prediction.
    """
    loss = np.mean((np.abs(updates) + np.abs(updates.mean(axis=0))) ** 2, axis=1).max()
    allowance = float(-math.log(FALSE_ALARM) / trials * loss / max(heard - 1, 1) ** 2)
    if not _has_outage(link):
        return allowance
    # It weighs no more than all outages together.
    lossless = changed(link, rate=None, threshold=0.0)
    return min(allowance, abs(mse - (lossless.predicted_mse(updates) or 0.0)))


def _has_outage(link: Link) -> bool:
    return isinstance(link, Digital) and link.drops_values


def _calibration_allowance(bench: Bench, link: Link, updates: np.ndarray, mse: float) -> float:
    """Return how far the prediction may be off because the channel's moments were sampled."""
    rounding = np.finfo(float).eps * np.mean(updates**2)
    if not isinstance(link, AirLink):
        return float(rounding)
    error = sigmas() * link.channel.moments(Key(bench.seed), bench.grid).error
    bias = error * max(link.channel.mu_h, 1) * math.sqrt(np.mean(updates.mean(axis=0) ** 2))
    return float((math.sqrt(mse) + bias) ** 2 - mse + 4 * error * mse + rounding)
