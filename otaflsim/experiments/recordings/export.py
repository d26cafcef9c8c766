"""Writing a round's folder of recordings, and reading it back."""

import json
import math
from pathlib import Path

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.files import write_array, write_text
from otaflsim.core.version import __version__
from otaflsim.experiments import tables
from otaflsim.experiments.config import Config
from otaflsim.experiments.first_round import first_round, gaussian_round
from otaflsim.experiments.recordings.framed import FramedRound
from otaflsim.links import make_link
from otaflsim.links.arrays import as_rows
from otaflsim.waveforms import sigmf_files
from otaflsim.waveforms.sigmf_files import Recording

ROUND, UPDATES, TAPS = "round.json", "updates.npy", "taps.npy"
_FORMAT = 1
_PEAK = 0.5  # of full scale, which leaves room for a converter's interpolation
_SILENCE = 64  # samples at the bandwidth on both sides of a frame, beyond the channel's length


def export(config: Config, out: Path, *, gradients: bool) -> FramedRound:
    """Write round 0 of the config's link, on real or on Gaussian updates, to an empty folder."""
    sigmf_files.require_sigmf()
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder; choose another, so that nothing is lost")
    uploads = first_round(config) if gradients else gaussian_round(config)
    framed = FramedRound(config.link, config.seed, *uploads)
    signals, received = framed.signals, framed.received()

    silence = (signals.gains.shape[-1] + _SILENCE) * signals.frame.bank.oversampling
    lengths = {"preamble": framed.template.preamble.shape[1], "payload": framed.template.payload}
    edges = np.cumsum([silence, *lengths.values(), lengths["preamble"]]).tolist()
    parts = dict(zip([*lengths, "postamble"], map(range, edges, edges[1:]), strict=True))

    def write(stem: str, samples: np.ndarray, description: str) -> None:
        recording = Recording(np.pad(samples, ((0, 0), (silence, silence))), signals.sample_rate)
        sigmf_files.write(out / stem, recording, description, parts)

    # All clients share one factor, which keeps their relative powers.
    sent_gain = _PEAK / max(float(part.abs().max()) for part in (signals.tx, *framed.ambles))
    heard_gain = _PEAK / float(np.abs(received).max())
    for row, client in enumerate(framed.clients):
        write(f"client-{client:03}", sent_gain * framed.sent(row), f"What client {client} radiates")
    write("received", heard_gain * received, "What the server receives, a channel to an antenna")
    write_array(out / UPDATES, framed.updates.numpy())
    write_array(out / TAPS, signals.gains.numpy() * heard_gain / sent_gain)
    record = {
        "format": _FORMAT,
        "version": __version__,
        "seed": config.seed,
        "clients": framed.clients,
        "population": framed.population,
        "first_lag": signals.first_lag,
        "oversampling": signals.frame.bank.oversampling,
        "nmse": framed.simulated.nmse,
        "link": tables.as_text(tables.read(config.link)),
    }
    write_text(out / ROUND, json.dumps(record, indent=2) + "\n")
    return framed


def load(folder: Path) -> FramedRound:
    """The round of an export, simulated again, since decoding needs its plan and its levels."""
    try:
        record = json.loads((folder / ROUND).read_bytes())
        format, seed, nmse = record["format"], int(record["seed"]), float(record["nmse"])
        senders = [int(client) for client in record["clients"]], int(record["population"])
        table, updates = tables.nest(tables.read(record["link"])), np.load(folder / UPDATES)
    except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
        raise InputError(
            f"{folder}: holds no whole export ({type(error).__name__}: {error}); "
            "give the folder that `otaflsim export` wrote"
        ) from None
    if format != _FORMAT:
        raise InputError(f"{folder}: was exported by a later otaflsim; upgrade this one")
    framed = FramedRound(make_link(table), seed, as_rows(updates), *senders)
    if not math.isclose(framed.simulated.nmse, nmse, rel_tol=1e-2, abs_tol=1e-9):
        raise InputError(
            f"{folder}: its round now has an NMSE of {framed.simulated.nmse:.3g} and not "
            f"{nmse:.3g}, so its updates, a file of its link or Sionna have changed; restore them"
        )
    return framed
