"""Writes one round to a folder of SigMF recordings."""

import json
from pathlib import Path

import numpy as np
import torch

from otaflsim.channels.superposition import superpose
from otaflsim.core.errors import InputError
from otaflsim.core.files import sha256, write_array, write_text
from otaflsim.core.formats import EXPORT_FORMAT
from otaflsim.core.keys import Key
from otaflsim.core.version import __version__
from otaflsim.experiments import tables
from otaflsim.experiments.config import Config
from otaflsim.experiments.first_round import first_round, gaussian_round
from otaflsim.experiments.recordings.framed import FramedRound
from otaflsim.experiments.recordings.record import (
    RECEIVER,
    ROUND,
    SOUNDING,
    TAPS,
    UPDATES,
    plug_in_checksums,
)
from otaflsim.waveforms import sigmf_files
from otaflsim.waveforms.sigmf_files import MAX_RECORDING_SAMPLES, Recording
from otaflsim.waveforms.sounding import Sounding

_PEAK = 0.5  # of full scale, which leaves room for a converter's interpolation
_SILENCE = 64  # samples at the bandwidth on both sides of a frame, beyond the channel's length


def export(config: Config, out: Path, *, gradients: bool, sounding: bool = False) -> FramedRound:
    """Write round 0 of the config's link to the empty folder ``out``.

    The updates are those of real training if ``gradients`` is set, and otherwise Gaussian. With
    ``sounding``, the clients send pilots in turn after the round's frame.
    """
    sigmf_files.require_sigmf()
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder; choose another, so that nothing is lost")
    uploads = first_round(config) if gradients else gaussian_round(config)
    framed = FramedRound(config.effective_link, config.seed, *uploads)
    signals, received = framed.signals, framed.received()

    silence = (signals.gains.shape[-1] + _SILENCE) * signals.frame.bank.oversampling
    lengths = {"preamble": framed.template.preamble.shape[1], "payload": framed.template.payload}
    lengths["postamble"] = lengths["preamble"]
    peaks = [float(part.abs().max()) for part in (signals.tx, *framed.ambles)]
    if turns := _sounding(framed, received.size) if sounding else None:
        lengths["sounding"] = turns.length
        peaks += [signals.scale * abs(turns.sent(client)).max() for client in framed.clients]
        received = np.concatenate([received, _received_sounding(turns, framed)], axis=1)
        write_array(out / SOUNDING, turns.pilots)
    edges = np.cumsum([silence, *lengths.values()]).tolist()
    parts = dict(zip(lengths, map(range, edges, edges[1:]), strict=True))

    def write(stem: str, samples: np.ndarray, description: str) -> None:
        recording = Recording(np.pad(samples, ((0, 0), (silence, silence))), signals.sample_rate)
        sigmf_files.write(out / stem, recording, description, parts)

    # All clients share one factor, which keeps their relative powers.
    sent_gain, received_gain = _PEAK / float(max(peaks)), _PEAK / float(np.abs(received).max())
    for row, client in enumerate(framed.clients):
        sent = framed.sent(row)
        if turns:
            sent = np.concatenate([sent, signals.scale * turns.sent(client)[None]], axis=1)
        write(f"client-{client:03}", sent_gain * sent, f"What client {client} radiates")
    write("received", received_gain * received, "What the server receives, a channel to an antenna")
    write_array(out / UPDATES, framed.updates.numpy())
    write_array(out / TAPS, signals.gains.numpy() * received_gain / sent_gain)
    framed.receiver.save(out / RECEIVER)
    link = tables.as_text(tables.read(config.effective_link))
    checked = [UPDATES, SOUNDING] if turns else [UPDATES]
    record = {
        "format": EXPORT_FORMAT,
        "version": __version__,
        "seed": config.seed,
        "clients": framed.clients,
        "population": framed.population,
        "first_lag": signals.first_lag,
        "oversampling": signals.frame.bank.oversampling,
        "nmse": framed.simulated.nmse,
        "link": link,
        "sha256": {name: sha256(out / name) for name in checked} | plug_in_checksums(link),
    }
    write_text(out / ROUND, json.dumps(record, indent=2) + "\n")
    return framed


def _sounding(framed: FramedRound, recorded: int) -> Sounding:
    """Draw the sounding that follows a frame of ``recorded`` samples, over all antennas."""
    signals, clients = framed.signals, len(framed.clients)
    if clients < framed.population:
        raise InputError(
            f"--sounding: a trace needs all {framed.population} clients, and {clients} send; "
            "export the sounding without clients_per_round, link.scheduling and [protocol]"
        )
    if len(signals.tx) > clients:
        raise InputError(
            "--sounding: a trace holds only one antenna for each client; remove "
            "link.client_antennas"
        )
    turns = Sounding.draw(Key(framed.seed).child("sounding").numpy(), clients, signals.frame)
    if (total := recorded + turns.length * len(signals.rx)) > MAX_RECORDING_SAMPLES:
        raise InputError(
            f"--sounding: the recording would have {total:,} samples, over the limit of "
            f"{MAX_RECORDING_SAMPLES:,}; lower data.clients or link.waveform.oversampling"
        )
    return turns


def _received_sounding(turns: Sounding, framed: FramedRound) -> np.ndarray:
    """Pass the sounding through the simulated taps and noise, and return it as [antennas, T]."""
    signals, total = framed.signals, np.zeros((1, turns.length), complex)
    for client, taps in zip(framed.clients, signals.gains, strict=True):
        sent = torch.from_numpy(signals.scale * turns.sent(client)).to(taps)
        lags = signals.first_lag, turns.oversampling
        total = total + superpose(sent[None], taps[None], *lags).numpy()
    return framed.noisy(total, "sounding")
