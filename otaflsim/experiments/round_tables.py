"""Builds the tables that describe one replayed round."""

import math
from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd
import torch

from otaflsim.experiments.replay import Replayed
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.engine.modules import layer_of
from otaflsim.links import Signals, metering
from otaflsim.links.probes import Readings
from otaflsim.links.radio_link import RadioLink
from otaflsim.links.resending import Resent
from otaflsim.links.transport import Slot
from otaflsim.protocols.hierarchical import Hierarchical
from otaflsim.protocols.parties import Parties

WHOLE_UPLOAD = "upload"
"""The name of the only row, when an upload does not follow the model's layers."""
_SEGMENT, _MOST_POINTS = 256, 3000


def layer_sizes(parties: Parties, round: int, d: int) -> list[tuple[str, int]]:
    """Return the layer and the size of each piece of an upload in the zero-based ``round``."""
    algorithm, engine = parties.algorithm, parties.task.engine
    mask = algorithm.shared(parties.task, round) if isinstance(algorithm, FedAvg) else None
    pieces = [
        (
            layer_of(name) or name,
            place.stop - place.start if mask is None else int(mask[place].sum()),
        )
        for name, place in engine.layout.items()
    ]
    if sum(size for _, size in pieces) != d:
        return [(WHOLE_UPLOAD, d)]
    return [(name, size) for name, size in pieces if size]


def errors(
    real: Resent, parts: Mapping[str, torch.Tensor], pieces: list[tuple[str, int]]
) -> pd.DataFrame:
    """Tabulate `Inspection.errors`, from the error's ``parts`` [d] and its `layer_sizes`."""
    mean, sizes = real.exact_mean.to("cpu", torch.float64), [size for _, size in pieces]
    error = real.reception.estimate.to(mean) - mean

    def share(one: torch.Tensor, other: torch.Tensor) -> np.ndarray:
        pairs = zip(one.split(sizes), other.split(sizes), strict=True)
        return np.array([float(a.dot(b)) for a, b in pairs]) / len(mean)

    columns = {"entries": np.array(sizes), "signal": share(mean, mean)}
    columns |= {name: share(part, part) for name, part in parts.items()}
    with np.errstate(all="ignore"):
        if len(parts) > 1:
            columns["cross"] = 2 * np.sum(
                [share(*two) for two in combinations(parts.values(), 2)], 0
            )
        columns["mse"] = share(error, error)
    table = pd.DataFrame(columns, pd.Index([name for name, _ in pieces], name="layer"))
    # A sum that skipped NaN would hide an estimate that is not finite.
    return table.groupby("layer", sort=False).agg(lambda column: column.sum(skipna=False))


def clients(replayed: Replayed, resent: Resent | None, readings: Readings) -> pd.DataFrame:
    """Tabulate `Inspection.clients`. ``resent`` is None if nobody was chosen."""
    parties, sent, own = replayed.trainer.parties, replayed.sent, replayed.reception.per_client
    link, ids = parties.link, pd.RangeIndex(parties.population, name="client")
    chosen, share = own["chosen"].numpy(), own["sent"].numpy()
    lost = "outage" if "outage" in replayed.reception.extras else "silent"
    table = pd.DataFrame(
        {
            "status": np.where(chosen, np.where(share > 0, "sent", lost), "not chosen"),
            "attacker": ids < (link.attack.clients if link.attack else 0),
            "sent": share,
        },
        ids,
    )
    # A client whose last activity is the downlink either did not receive the model, or had too
    # little energy for the work.
    last = {client: activity for client, activity, *_ in replayed.spans if activity != "round"}
    statuses = {"downlink": "late", "late": "late", "computing": "computing"}
    others = [statuses.get(last.get(client, ""), "not chosen") for client in ids]
    table["status"] = np.where(chosen, table["status"], others)
    if isinstance(protocol := replayed.trainer.protocol, Hierarchical):
        table.loc[ids % protocol.cells != replayed.cell, "status"] = "other cell"
    if isinstance(link, RadioLink):
        rounds = range(replayed.round - 1, replayed.round)
        slot = sent.slot if sent else Slot(parties.key, rounds, (), parties.population, 1)
        idle = metering.idle_gains(link, slot, ids[~chosen].tolist(), parties.places)
        table["gain_db"] = _decibels(pd.Series(idle | readings.gain, dtype=float))
        table["energy"] = own["energy"].numpy()
    if readings.power:
        table["power_db"] = _decibels(pd.Series(readings.power))
    if sent and resent:
        weights = {"wanted_weight": metering.wanted_weights(sent)}
        if not metering.why_no_true_weights(link):
            weights["true_weight"] = metering.true_weights(sent, resent, readings)
        for name, values in weights.items():
            table[name] = pd.Series(values, sent.slot.senders).reindex(ids, fill_value=0.0)
    return table


def timeline(replayed: Replayed) -> pd.DataFrame | None:
    """Tabulate `Inspection.timeline`, or return None if the run has no clock."""
    if not replayed.trainer.parties.has_clock:
        return None
    spans = pd.DataFrame(replayed.spans, columns=["client", "activity", "start", "end"])
    is_round = spans["activity"] == "round"
    table = spans[~is_round].sort_values(["client", "start"], kind="stable", ignore_index=True)
    whole = spans[is_round] if is_round.any() else table  # a round that diverged has no end
    table.attrs = {"start": float(whole["start"].min()), "end": float(whole["end"].max())}
    return table


def spectrum(signals: Signals) -> pd.DataFrame:
    """Compute Welch densities at an antenna, in dB over the signal's mean density in the band."""
    from scipy.signal import welch

    noise = signals.noise.cpu().numpy()
    densities = {"signal": 0.0, "noise": 0.0}
    with np.errstate(all="ignore"):
        for received, added in zip(signals.rx.cpu().numpy(), noise, strict=True):
            for name, samples in (("signal", received - added), ("noise", added)):
                hertz, density = welch(
                    samples.astype(complex),
                    signals.sample_rate,
                    nperseg=min(_SEGMENT, len(samples)),
                    detrend=False,
                    return_onesided=False,
                )
                densities[name] += density
    table, frame = (
        pd.DataFrame(densities, pd.Index(hertz / 1e6, name="frequency_mhz")),
        signals.frame,
    )
    edge = signals.sample_rate / frame.bank.oversampling * frame.bins / frame.size / 2
    in_band = table[abs(hertz) <= edge].mean()
    table = table / (in_band["signal"] or in_band["noise"] or 1)
    return table.apply(_decibels).add_suffix("_db").sort_index()


def entries(real: Resent) -> pd.DataFrame:
    """Pick evenly spread entries of the exact mean and of the estimate, for a scatter plot."""
    mean, estimate = real.exact_mean.cpu(), real.reception.estimate.cpu()
    # An irrational step does not keep landing on one column of a weight matrix.
    spread = np.arange(_MOST_POINTS) * (math.sqrt(5) - 1) / 2 % 1 * len(mean)
    picked = np.arange(len(mean)) if len(mean) <= _MOST_POINTS else np.unique(spread.astype(int))
    return pd.DataFrame({"exact": mean[picked].double(), "estimate": estimate[picked].double()})


def _decibels(power: pd.Series) -> pd.Series:
    with np.errstate(all="ignore"):
        return 10 * np.log10(power)
