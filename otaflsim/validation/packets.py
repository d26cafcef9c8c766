"""Checks the digital link's airtime, quantiser and retransmissions on a constant channel."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from otaflsim.channels.base import CHANNELS
from otaflsim.core.keys import Key
from otaflsim.links.codes.nr import BLOCK_BITS, mcs_table
from otaflsim.links.digital import Digital
from otaflsim.links.quantisers.uniform import Uniform
from otaflsim.theory import digital as theory
from otaflsim.validation.bench import Bench, changed
from otaflsim.validation.checks import Check, mean_near, mean_of, near, skipped
from otaflsim.waveforms.ofdm import Ofdm

AIRTIME = "Digital airtime"
TRIES = "Retransmissions"
BIAS = "Quantiser's bias"
NAMES = (AIRTIME, BIAS, TRIES)

_CLIENTS, _PACKETS = 4, 2048
_PAYLOAD_BITS, _ROUNDS = 2**18, 8  # one round in six has a retransmission, and hardly ever all
_PAIRS, _ENTRIES, _CORRELATION = 256, 256, 0.01
_CLEAR_DB = 5.8  # at which MCS 12 loses 3 blocks in 10,000, and every faster one over half
_CLEAR_BITS = 4 * 434 / 1024
_POOR_DB = -2.4  # at which the slowest scheme loses about half


def check_packets(bench: Bench) -> Iterator[Check]:
    if not isinstance(bench.link, Digital):
        yield from skipped("the link sends no packets", *NAMES)
        return
    ideal = {"channel": CHANNELS.build("constant"), "waveform": Ofdm(), "pilots": None}
    link = changed(bench.link, threshold=0.0, client_antennas=1, **ideal)
    is_coded = link.coding == "nr"
    yield _check_airtime(bench, link, is_coded)
    yield _check_bias(bench, link)
    if not is_coded:
        yield from skipped('coding is not "nr"', TRIES)
        return
    poor = _at(changed(link, access="tdma", quantiser=Uniform(), bits=1), _POOR_DB, 1)
    energy = poor.aggregate(np.ones((_PACKETS, 2)), seed=bench.seed).per_client["energy"]
    table = mcs_table()
    tries = (energy * link.bandwidth_hz - 1) / math.ceil(BLOCK_BITS / table.efficiency[0])
    error = float(np.interp(_POOR_DB, table.snr_db, table.errors[0]))
    predicted = theory.retransmissions(error, link.max_tries)[1]
    yield mean_of(TRIES, tries, predicted, f"mean tries of a block that fails {error:.0%} of them")


def _check_airtime(bench: Bench, link: Digital, is_coded: bool) -> Check:
    updates = bench.rng("airtime").normal(size=(_CLIENTS, _PAYLOAD_BITS // link.bits))
    # A retransmission only adds airtime, as long as no client gives its packet up.
    clear, snr = changed(_at(link, _CLEAR_DB, _CLIENTS), max_tries=64), 10 ** (_CLEAR_DB / 10)
    rounds = _ROUNDS if is_coded else 1
    found = clear.simulate(updates, rounds=rounds, seed=bench.seed)["channel_uses"].min()
    rate = link.rate or math.log2(1 + snr / (theory.snr_gap(link.ber) if link.ber else 1))
    # A block also carries its checksum, and the last one is padded.
    rate, slack = (_CLEAR_BITS * 1976 / BLOCK_BITS, BLOCK_BITS) if is_coded else (rate, 1)
    bits = link.quantiser.message_bits(updates.shape[1], link.bits)
    note = f"channel uses of {_CLIENTS} clients who each arrive at {_CLEAR_DB} dB, without pilots"
    return near(AIRTIME, found, _CLIENTS * bits / rate, _CLIENTS * (1 + slack / rate), note)


def _check_bias(bench: Bench, link: Digital) -> Check:
    """Check the quantiser for bias.

    Two clients' errors on the same upload are uncorrelated if they are unbiased and independent.
    """
    if link.quantiser.is_biased:
        return skipped(f"{link.quantiser.name} is declared to be biased", BIAS)[0]
    clear = changed(_at(link, _CLEAR_DB, 1), coding="capacity", rate=None)
    upload, ids = torch.from_numpy(bench.rng("bias").normal(size=_ENTRIES)), range(2 * _PAIRS)
    uplink = clear.open(Key(bench.seed), ids, _ENTRIES, round=0, population=len(ids), separate=True)
    uplink.add(ids, upload.expand(len(ids), -1))
    decoded = uplink.close().individual
    assert decoded is not None
    errors = (decoded - upload).numpy()
    products = np.mean(errors[::2] * errors[1::2], axis=1) / (np.mean(errors**2) or 1)
    note = "correlation of two clients' errors on the same upload"
    return mean_near(BIAS, products, 0.0, note, _CORRELATION)


def _at(link: Digital, snr_db: float, clients: int) -> Digital:
    """Return the link in which each client has ``snr_db``, after antenna and bandwidth gains."""
    gain = link.grid().antennas * (clients if link.access == "fdma" else 1)
    return changed(link, snr_db=snr_db - 10 * math.log10(gain))
