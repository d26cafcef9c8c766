"""The digital link with NR's codes, at full power on a share of the band, and with antennas."""

import math

import numpy as np
import pytest
import torch

from otaflsim import InputError, make_link
from otaflsim.channels import backend
from otaflsim.core.keys import Key
from otaflsim.links import Scheduler
from otaflsim.links.codes.nr import mcs_table
from otaflsim.theory import digital as theory


def digital(**keys):
    return make_link({"scheme": "digital", "channel": "constant", **keys})


def errors(mcs, snr_db):
    return mcs_table().block_errors(np.full((1, 1), 10 ** (snr_db / 10)))[0, mcs - 3]


@pytest.mark.parametrize(
    ("mcs", "order", "rate", "hopeful_db"),
    [(3, 2, 251, -2.8), (10, 4, 340, 2.9), (14, 4, 553, 6.4), (20, 6, 567, 12.3), (27, 6, 910, 19)],
)
def test_a_scheme_works_from_within_a_decibel_of_its_threshold(mcs, order, rate, hopeful_db):
    assert mcs_table().efficiency[mcs - 3] == pytest.approx(order * rate / 1024)
    assert errors(mcs, hopeful_db) > 0.1 > errors(mcs, hopeful_db + 1.2)


@pytest.mark.parametrize(("mcs", "point"), [(8, 3), (8, 5), (14, 6), (14, 7)])
def test_the_tables_agree_with_sionna_s_ldpc_decoder(mcs, point):
    phy, snr_db, blocks = backend.phy(), mcs_table().snr_db[point], 8
    order, rate = (float(part) for part in phy.nr.utils.decode_mcs_index(mcs))
    order, options = int(order), backend.options()
    length = order * math.ceil(2000 / rate / order)
    encoder = phy.fec.ldpc.LDPC5GEncoder(2000, length, num_bits_per_symbol=order, **options)
    bits = backend.tensor(np.random.default_rng(0).integers(0, 2, (blocks, 2000)).astype(float))
    symbols = phy.mapping.Mapper("qam", order, **options)(encoder(bits))
    with backend.seeded(Key(0)):
        received = phy.channel.AWGN(**options)(symbols, noise := 10 ** (-snr_db / 10))
    odds = phy.mapping.Demapper("app", "qam", order, **options)(received, backend.tensor(noise))
    decoded = backend.array(phy.fec.ldpc.LDPC5GDecoder(encoder, **options)(odds))
    failed = np.any(decoded != backend.array(bits), axis=1).mean()
    assert failed == pytest.approx(errors(mcs, snr_db), abs=1 / blocks + 0.01)


def test_the_fastest_scheme_that_works_sets_the_airtime():
    reception = digital(coding="nr", snr_db=7.5, bits=2).aggregate(torch.randn(3, 9848))
    assert reception.extras == {"outage": 0, "mcs": 14, "tries": 1}
    assert reception.channel_uses == 3 * 10 * math.ceil(2000 / (4 * 553 / 1024))


def test_fading_across_the_band_counts_by_the_effective_snr():
    snr = np.array([[1.0, 30.0]])
    effective = -5.66 * math.log(np.exp(-snr / 5.66).mean())
    assert mcs_table().block_errors(snr)[0, 11] == pytest.approx(
        errors(14, 10 * math.log10(effective))
    )
    assert mcs_table().choose(snr)[0] < mcs_table().choose(snr.mean(keepdims=True))[0]


@pytest.mark.parametrize("max_tries", [1, 3])
def test_blocks_are_lost_and_sent_again_as_the_formula_says(max_tries, assert_mean):
    link = digital(coding="nr", snr_db=-2.5, max_tries=max_tries)
    each = link.aggregate(np.ones((3000, 2))).per_client
    p = errors(3, -2.5)
    assert theory.retransmissions(p, max_tries) == pytest.approx(
        (p**max_tries, (1 - p**max_tries) / (1 - p))
    )
    assert_mean(1 - each["sent"], p**max_tries)
    tries = (each["energy"] * 15.36e6 - 1) / math.ceil(2000 / (2 * 251 / 1024))
    assert_mean(tries.round(), round((1 - p**max_tries) / (1 - p), 12))


def test_a_hopeless_client_gives_up_after_one_block():
    reception = digital(coding="nr", snr_db=-10).aggregate(torch.randn(2, 10_000))
    assert reception.extras["outage"] == 1 and not reception.estimate.any()
    assert reception.channel_uses == 2 * 4 * math.ceil(2000 / (2 * 251 / 1024))


def test_fdma_puts_each_device_s_whole_power_on_its_share():
    rows, bits = torch.randn(10, 992), 8000
    fdma, ofdma = (digital(access=access, snr_db=0).aggregate(rows) for access in ("fdma", "ofdma"))
    assert fdma.channel_uses == 10 * math.ceil(bits / math.log2(11))
    assert ofdma.channel_uses == pytest.approx(10 * bits, abs=10)
    assert fdma.energy * 15.36e6 == pytest.approx(10 * (fdma.channel_uses + 1))


def test_antennas_add_their_gains(updates, assert_mean):
    link = digital(channel="rayleigh", antennas=3, rate=2, snr_db=0)
    outage = 1 - math.exp(-3) * (1 + 3 + 9 / 2)
    assert_mean(1 - link.aggregate(np.ones((3000, 2))).per_client["sent"], outage)
    rows = updates(4, 8)
    assert_mean([link.aggregate(rows, round=t).mse for t in range(400)], link.predicted_mse(rows))


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"coding": "nr", "rate": 2}, "link.rate: coding"), ({"max_tries": 2}, "link.max_tries: has")],
)
def test_refusals_name_the_key(keys, message):
    with pytest.raises(InputError, match=message):
        digital(**keys)


def test_a_strong_channel_loses_no_block():
    link = digital(coding="nr", snr_db=25, max_tries=1)
    assert link.aggregate(np.ones((20, 100_000))).extras["outage"] == 0


@pytest.mark.parametrize("access", ["tdma", "ofdma", "fdma"])
@pytest.mark.parametrize("coding", ["capacity", "nr"])
def test_a_scheduler_is_told_what_an_upload_will_cost(access, coding):
    told = []

    class Listening(Scheduler):
        def candidates(self, round, csi, state):
            told.append(round.upload_joules)
            return csi.ids

    link = digital(access=access, coding=coding, snr_db=9.3, scheduling=Listening())
    spent = link.aggregate(np.ones((20, 50_000))).per_client["energy"]
    assert spent.mean() == pytest.approx(told[0], rel=0.02)  # checksums, padding and a pilot
