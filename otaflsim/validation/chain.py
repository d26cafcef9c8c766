"""Checks the chain from the clients' waveforms to the estimate, against explicit sums."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from otaflsim.core.keys import Key
from otaflsim.validation.bench import (
    Bench,
    changed,
    parts,
    recording_plans,
    response,
    thinned,
    without_noise,
)
from otaflsim.validation.checks import ROUNDING, UNHEARD, Check, near, same, skipped, undecided

SUPERPOSITION = "Superposition"
KNOWLEDGE = "Channel knowledge"
FILTER_OUTPUT = "Matched-filter output"
ESTIMATE = "Estimate"
SHORTCUT = "Fast path"
FIDELITY = "Symbol fidelity"
NAMES = (SUPERPOSITION, KNOWLEDGE, FILTER_OUTPUT, ESTIMATE, SHORTCUT, FIDELITY)

_INSTANTS = 64
_INTERPOLATION = 2e-3  # moving taps are interpolated in time
_SHOWN_SAMPLES = 40
_SHOWN_CLIENTS = 3


def check_chain(bench: Bench) -> Iterator[Check]:
    """Check equations 9, 12 and 13 on one captured round."""
    bench.tables["waveforms"] = _excerpt(bench)
    yield _check_superposition(bench)
    if bench.link.channel.varies:
        yield from skipped(
            "under Doppler the channel is no gain per bin", KNOWLEDGE, FILTER_OUTPUT, ESTIMATE
        )
    else:
        yield from _check_bins(bench)
    yield _check_shortcut(bench)
    yield from _check_fidelity(bench)


def _check_shortcut(bench: Bench) -> Check:
    covered = bench.capture(changed(bench.radio, waveform=bench.plain.waveform), np.ones((1, 1)))
    short = "a short prefix" if bench.frame.prefix < covered.frame.prefix else None
    if effect := "Doppler" if bench.link.channel.varies else bench.radio.sample_effect or short:
        return skipped(f"under {effect} every client's waveform is synthesised", SHORTCUT)[0]
    # Interference and the median clip act after the fast and the slow path have met, so they could
    # only hide a difference between the two.
    calm = changed(bench.radio.impairments, interference=None)
    link = changed(bench.radio, impairments=calm, median_clip=None)
    fast, slow = (bench.send(link, capture=flag).estimate for flag in (False, True))
    # The routes share their noise, so the error is taken against what the updates contribute.
    opposite = link.aggregate(-bench.updates, seed=bench.seed, capture=True).estimate
    size = np.linalg.norm(slow - opposite) / 2
    if not size:
        return undecided(SHORTCUT, "the estimate of this round does not depend on the updates")
    note = "relative error against synthesising every client's waveform"
    return near(SHORTCUT, float(np.linalg.norm(fast - slow) / size), 0.0, ROUNDING, note)


def _check_superposition(bench: Bench) -> Check:
    signals, channel = bench.signals, bench.link.channel
    if bench.radio.impairments.interference:  # an impulse can round the signal under it away
        calm = changed(bench.radio.impairments, interference=None)
        signals = bench.capture(changed(bench.radio, impairments=calm))
    length = signals.rx.shape[-1]
    times = np.sort(bench.rng("superposition").choice(length, min(_INSTANTS, length), False))
    grid = replace(bench.grid, instants=tuple((times / signals.sample_rate).tolist()))
    taps = channel.draw(Key(bench.seed), range(bench.clients), grid)
    gains = taps.gains.expand(len(times), -1, -1, -1) if taps.gains_at is None else taps.gains_at
    lags = (taps.first_lag + np.arange(gains.shape[-1])) * signals.frame.bank.oversampling
    sources = times[:, None] - lags
    sent = signals.tx.take(sources, axis=1, mode="clip") * ((sources >= 0) & (sources < length))
    # The clients' antennas go beside the clients, as in the rows of tx.
    gains = gains.unflatten(2, (grid.antennas, -1)).transpose(2, 3).flatten(1, 2)
    wanted = np.einsum("tnal,ntl->at", gains.numpy(), sent)
    tolerance = _INTERPOLATION if channel.varies else ROUNDING
    found = (signals.rx - signals.noise)[:, times]
    return same(SUPERPOSITION, found, wanted, "against a direct convolution", tolerance)


def _check_bins(bench: Bench) -> Iterator[Check]:
    """Check that, without impairments, each bin receives Σ H·precoder·symbols plus noise."""
    (link, seen), (clients, d) = recording_plans(bench.plain), bench.updates.shape
    updates = torch.from_numpy(bench.updates)
    uplink = link.open(
        Key(bench.seed), range(clients), d, round=0, population=clients, capture=True
    )
    uplink.add(range(clients), updates)
    reception = uplink.close()
    signals = reception.signals
    assert signals is not None
    frame, rms = signals.frame, math.sqrt(bench.power)
    [(csi, plan)], coder = seen, link.coder
    gains = response(bench.taps, frame.frequencies().numpy())
    if signals.beams is not None:
        each = gains.reshape(clients, -1, link.client_antennas, gains.shape[-1])
        gains = np.sum(each * signals.beams.numpy()[:, None], axis=2)
        rms *= math.sqrt(link.array_gain / link.server_antennas)
    yield same(KNOWLEDGE, csi.response[0].numpy() * rms, gains, "against the DFT of the taps")

    def filtered(bins: torch.Tensor) -> torch.Tensor:
        """Give the symbols [1, uses]; or those of each antenna, if it is decoded by itself."""
        bins = plan.combiner[0, :, None] * bins / rms
        is_apart = coder.scheme.decodes_each_antenna
        return frame.despread(bins if is_apart else bins.sum(0, keepdim=True), coder.uses(d))

    values, unit = bench.on_the_air(bench.updates)
    symbols = coder.encode(values, uplink.slot.draws("encode").for_clients(range(clients)))
    sent = frame.spread(symbols[0]) * plan.precoder[0, :, None]
    wanted = filtered(torch.einsum("nak,nbk->abk", torch.from_numpy(gains), sent))
    heard, noise = (filtered(frame.demodulate(part)) for part in (signals.rx, signals.noise))
    note = "against one gain per client and bin, without impairments"
    yield same(FILTER_OUTPUT, (heard - noise).numpy(), wanted.numpy(), note)
    combined = wanted + noise
    if coder.scheme.counts_senders:
        counts = (plan.precoder[0] != 0).sum(0) * frame.spread(torch.ones_like(combined[0]))
        senders = frame.despread(counts, coder.uses(d)).real.round()
        combined = coder.scheme.nearest_sum(combined[0], senders)[None]
    decoded = unit * coder.decode(combined, coder.level(values), d).mean(0)
    yield same(ESTIMATE, reception.estimate.numpy(), decoded.numpy(), "against decoding that model")
    points = pd.DataFrame({"predicted": parts(wanted.numpy()), "measured": parts(heard.numpy())})
    bench.tables["matched_filter"] = thinned(points)


def _check_fidelity(bench: Bench) -> Iterator[Check]:
    if (varies := bench.link.channel.varies) or not bench.plain.transceiver.codes_linearly:
        reason = "symbol fidelity has no Doppler" if varies else "the scheme is not linear"
        yield from skipped(reason, FIDELITY)
        return
    quiet = without_noise(bench.plain)
    if not bench.sends(quiet, bench.seed):
        yield undecided(FIDELITY, UNHEARD)
        return
    symbol, waveform = (bench.send(changed(quiet, fidelity=f)) for f in ("symbol", "waveform"))
    note = "against waveform fidelity, without noise"
    yield same(FIDELITY, symbol.estimate, waveform.estimate, note)


def _excerpt(bench: Bench) -> pd.DataFrame:
    """Return the in-phase samples after the prefix, of a few clients and of the first antenna."""
    signals, frame = bench.signals, bench.frame
    start = frame.prefix * frame.bank.oversampling
    shown = np.arange(signals.rx.shape[-1])[start:][: _SHOWN_SAMPLES * frame.bank.oversampling]
    audible = np.flatnonzero(signals.tx.any(axis=1))[:_SHOWN_CLIENTS]
    return pd.DataFrame(
        {
            "time_us": 1e6 * shown / signals.sample_rate,
            **{f"client_{client}": signals.tx[client, shown].real for client in audible},
            "superposed": (signals.rx - signals.noise)[0, shown].real,
            "received": signals.rx[0, shown].real,
        }
    )
