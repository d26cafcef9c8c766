"""Checks that the scheme estimates the clients' mean, which no identity of the chain shows."""

import math
from collections.abc import Iterator

import numpy as np

from otaflsim.channels.trace import Trace
from otaflsim.validation.bench import Bench, without_noise
from otaflsim.validation.checks import Check, mean_near, near, skipped, undecided
from otaflsim.validation.trials import Batch, trials

GAIN = "Gain of the estimate"
NAMES = (GAIN,)

# Wide enough for votes, whose gain is near 2/π, and for schemes that accept some bias.
_LOWEST, _HIGHEST = 0.25, 2.0
_ENTRIES = 512
_LEAST_TRIALS, _MOST_TRIALS = 4, 256


def check_gain(bench: Bench) -> Iterator[Check]:
    """Check that the estimate has about the right gain on the mean update.

    Noise, impairments, path loss and scheduling all change a correct scheme's gain, so they are
    switched off.
    """
    channel = bench.channel_without_path_loss
    if channel.varies or isinstance(channel, Trace):
        yield from skipped("it needs a drawn channel without Doppler", GAIN)
        return
    # Real updates may have a mean too small to measure a gain against.
    draws = bench.rng("gain").normal(size=(bench.clients + 1, _ENTRIES))
    probes = (draws[0] + draws[1:]) * math.sqrt(np.mean(bench.updates**2) / 2)
    link, mean = without_noise(bench.level), probes.mean(axis=0)
    configured = bench.send(bench.link).nmse

    def measure(batch: Batch) -> np.ndarray:
        """Find each round's gain, its NMSE, and the share of the clients' bins that were in use."""
        estimates = batch.result.estimates.numpy()
        products = estimates @ mean, np.sum((estimates - mean) ** 2, axis=1)
        return np.stack([*(products / (mean @ mean)), (batch.precoder != 0).mean(axis=(1, 2))], 1)

    count = max(math.ceil((256 if channel.flat else 32) / bench.clients), _LEAST_TRIALS)
    doublings = math.ceil(math.log2(_MOST_TRIALS / count))
    for found in trials(bench, link, probes, measure, count, doublings):
        gains, errors, shares = found.T
        if not shares.any():
            yield undecided(GAIN, f"no client sent in {len(found)} trials")
            return
        note = (
            f"{gains.mean():.3g} times the mean, with an NMSE of {errors.mean():.3g} without noise "
            f"or impairments, and of {configured:.3g} in one round as configured"
        )
        if check := _gain_verdict(gains, shares.mean(), channel.mu_h, note):
            yield check
            return
    yield undecided(GAIN, f"it varies too much between rounds; {note}")


def _gain_verdict(gains: np.ndarray, share: float, mu_h: float, note: str) -> Check | None:
    """Judge the mean gain.

    Return None if it is out of bounds by no more than its sampling error.
    """
    gain = gains.mean()
    # Clients that correct only their phase arrive at μ_h, so take that if it is nearer in ratio.
    target = mu_h if (gain > math.sqrt(mu_h)) == (mu_h > 1) else 1.0
    room = target * (_HIGHEST - 1 if gain > target else 1 - _LOWEST * share)
    if (check := near(GAIN, gain, target, room, note)).passed:
        return check
    remedy = "is 1/N missing from the combiner?" if gain > target else "check the phases and scale"
    check = mean_near(GAIN, gains, target, f"{note}; {remedy}", room)
    return None if check.passed else check
