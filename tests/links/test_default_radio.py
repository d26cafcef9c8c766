"""What a radio does when nothing unusual is set: noise, blocks, pilots, power and outage."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from otaflsim import InputError, make_link
from otaflsim.core.keys import Key
from otaflsim.links import SCHEMES, Plan, Scheme
from otaflsim.waveforms import Bank


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


@pytest.mark.parametrize("scheme", sorted(SCHEMES.builtin.keys() - {"ideal"}))
@pytest.mark.parametrize("size", [1e-4, 30])
def test_every_scheme_has_20_db_whatever_the_size_of_the_uploads(scheme, size):
    assert make_link({"scheme": scheme}).aggregate(size * normal(3, 40)).snr_db == 20


def test_the_default_noise_is_20_db_below_the_largest_upload():
    updates = 1e-3 * np.ones((4, 20_000))
    mse = make_link({"channel": "constant"}).aggregate(updates).mse
    assert mse == pytest.approx(1e-6 / 100 / 4**2, rel=4 * math.sqrt(2 / 20_000))


def test_a_torch_generator_is_the_twister_with_a_whole_state_of_its_own():
    key = Key(3).child("noise", 7)
    twister = np.random.MT19937()
    words = key.numpy().integers(2**32, size=624).astype(np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    drawn = torch.randint(2**24, [50], generator=key.torch())
    assert drawn.tolist() == (twister.random_raw(50) % 2**24).tolist()


def test_seeds_that_agree_in_32_bits_have_their_own_streams(monkeypatch):
    monkeypatch.setattr(Key, "integer", lambda key: 5 + (key.seed << 32))
    first, second = (torch.rand(8, generator=Key(seed).torch()) for seed in (1, 2))
    assert not (first == second).any()


@pytest.mark.parametrize(
    ("keys", "is_on"),
    [
        ({}, False),
        ({"impairments": {"phase": 0.1}}, False),
        ({"channel": "multipath"}, True),
        ({"impairments": {"timing": 0.5}}, True),
        ({"impairments": {"clip_db": 3}}, True),
        ({"receiver": {"adc": {}}}, True),
    ],
    ids=str,
)
def test_a_link_interleaves_where_it_is_not_flat_and_linear(keys, is_on):
    default, chosen, other = (
        make_link(keys | choice).aggregate(normal(2, 90)).estimate
        for choice in ({}, {"interleave": is_on}, {"interleave": not is_on})
    )
    assert np.array_equal(default, chosen)
    assert not np.allclose(default, other)


def test_every_entry_has_the_same_mean_gain_on_a_frozen_selective_channel():
    channel = {"name": "multipath", "taps": 4, "correlation": 1}
    link = make_link({"channel": channel, "fidelity": "symbol", "snr_db": 80})
    gains = np.array([link.aggregate(np.ones((1, 32)), round=t).estimate for t in range(200)])
    assert abs(gains.mean(0) - gains.mean()).max() < 4 * gains.std() / math.sqrt(200)


@pytest.mark.parametrize(("entries", "block"), [(2, 16), (100, 64), (1024, 512), (1030, 1024)])
def test_the_default_block_shrinks_to_a_short_upload(entries, block):
    heard = make_link({"sigma_g": 0, "channel": "constant"}).aggregate(normal(1, entries))
    assert heard.airtime_seconds * 15.36e6 == pytest.approx(block + 1)  # and one pilot
    assert heard.nmse < 1e-20


def test_a_block_stays_as_long_as_a_users_bank_needs():
    class Rows(Bank):
        def spread(self, symbols):
            return symbols.unflatten(-1, (128, -1)).mT.flatten(-2)

        def despread(self, bins, symbols):
            return bins.unflatten(-1, (-1, 128)).mT.flatten(-2)

    link = make_link({"waveform": Rows(), "sigma_g": 0, "channel": "constant"})
    assert link.aggregate(normal(1, 10), capture=True).signals.frame.symbols == 128


def test_padding_does_not_lower_the_clipping_level():
    keys = {
        "waveform": {"name": "rrc", "rolloff": 0, "block": 1024},
        "impairments": {"clip_db": -3},
    }
    update = normal(1, 256)
    signals = make_link(keys).aggregate(update, capture=True).signals
    payload_rms = math.sqrt(np.sum(update**2) / (128 * 4))
    assert abs(signals.tx).max() == pytest.approx(payload_rms * 10 ** (-3 / 20))


def test_pilots_sound_as_often_as_a_carrier_offset_needs():
    keys = {"channel": "constant", "snr_db": 40, "impairments": {"cfo": 0.02}, "pilots": {}}
    updates = np.ones((8, 2048 * 30))
    default = make_link(keys).aggregate(updates)
    # A sixth block would end 0.12 cycles on, and a seventh past the eighth of a cycle allowed.
    chosen = make_link(keys | {"pilots": {"every": 6}}).aggregate(updates)
    assert np.array_equal(default.estimate, chosen.estimate)
    assert default.estimate.mean() > np.sinc(2 * 0.12)


def test_pilots_get_the_guard_that_a_timing_offset_needs():
    keys = {"scheme": "inversion", "pilots": {}, "impairments": {"timing": 1.5}}
    frame = make_link(keys).aggregate(normal(2, 2048), capture=True).signals.frame
    assert frame.guard / frame.size == pytest.approx(0.1, abs=1e-3)


def test_an_amplifier_whose_distortion_would_alias_is_refused():
    with pytest.raises(InputError, match=r"link\.waveform\.oversampling: .*amplifier"):
        make_link({"transmitter": {"rapp": {}}, "waveform": {"oversampling": 2}})


@pytest.mark.parametrize("scheme", sorted(SCHEMES.builtin.keys() - {"ideal"}))
def test_no_client_radiates_above_its_power_class(scheme):
    keys = {"scheme": scheme, "power": {"tx_dbm": 10}, "cell": {"distances_m": [80.0] * 2}}
    link, updates = make_link(keys), np.sign(normal(2, 2048))
    for round in range(12):
        heard = link.aggregate(updates, round=round, state=link.start())
        assert heard.per_client["energy"].max() <= 0.01 * heard.airtime_seconds * (1 + 1e-9)


def test_a_plan_above_the_power_class_is_refused():
    class Loud(Scheme):
        def plan(self, csi):
            return Plan(2, 0.5)

    with pytest.raises(InputError, match=r"6 dB above link\.power\.tx_dbm"):
        make_link(Loud(power={})).aggregate(normal(1, 8))
    with pytest.raises(InputError, match=r"link\.budget: .*tx_dbm"):
        make_link({"scheme": "inversion", "power": {}, "budget": "average"})


@pytest.mark.parametrize("keys", [{}, {"scheme": "digital"}, {"channel": "multipath"}], ids=str)
def test_power_places_the_clients_in_the_default_cell(keys):
    implied, given = (
        make_link(keys | {"power": {}} | cell).aggregate(normal(6, 8))
        for cell in ({}, {"cell": {}})
    )
    assert np.array_equal(implied.estimate, given.estimate)
    floor_dbm = -174 + 10 * math.log10(15.36e6)
    assert 23 - 90 - floor_dbm < implied.snr_db < 23 - 60 - floor_dbm


def test_power_on_a_users_channel_of_unit_gain_is_refused(echoes):
    with pytest.raises(InputError, match=r"link\.power: .*no path loss"):
        make_link({"power": {}, "channel": echoes}).aggregate(normal(2, 8))
    with pytest.raises(InputError, match=r"link\.cell: .*path loss"):
        make_link({"power": {}, "cell": False})


@pytest.mark.parametrize("cell", [{}, {"cell": {}}], ids=str)
def test_a_tenth_of_its_own_mean_gain_is_a_digital_clients_outage(cell, assert_mean):
    heard = make_link({"scheme": "digital"} | cell).aggregate(normal(4000, 2))
    assert_mean(1 - heard.per_client["sent"], stats.expon.cdf(0.1))


def test_the_digital_airtime_has_the_mean_of_the_truncated_law(assert_mean):
    link = make_link({"scheme": "digital", "snr_db": 0, "bits": 32, "bandwidth_hz": 1})
    uses = link.aggregate(normal(3000, 30)).per_client["energy"] - 1  # less the pilot
    assert_mean(uses, stats.expon.expect(lambda g: 1024 / np.log2(1 + g) + 0.5, lb=0.1))


@pytest.mark.parametrize(
    ("keys", "outage"),
    [
        ({"threshold": 0.5}, 1 - math.exp(-0.5)),
        ({"threshold": 0.5, "antennas": 3}, special.gammainc(3, 1.5)),
        ({"rate": 1, "snr_db": 10}, 1 - math.exp(-0.1)),
        ({"channel": "constant"}, 0),
    ],
    ids=str,
)
def test_the_digital_closed_form_counts_the_outage(keys, outage):
    # A lone client's error is its whole upload if that is lost, and nothing otherwise.
    link = make_link({"scheme": "digital"} | keys)
    assert link.predicted_mse(np.ones((1, 4))) == pytest.approx(outage)


@pytest.mark.parametrize(
    ("keys", "stretch"),
    [
        ({"channel": {"name": "multipath", "taps": 65}}, 1088 / 1024),
        ({"channel": "constant", "waveform": {"guard": 0.2}}, 1.25),
        ({"channel": "constant", "waveform": "nr"}, 30.72e6 / (612 * 28e3)),
    ],
    ids=str,
)
def test_digital_and_analog_pay_the_same_overheads(keys, stretch):
    for own in ({"fidelity": "symbol", "sigma_g": 0}, {"scheme": "digital", "bits": 1, "rate": 2}):
        link = make_link(keys | own)
        heard = link.aggregate(normal(1, 2 * 612 * 14 * 32))
        samples = heard.airtime_seconds * link.bandwidth_hz
        assert samples / heard.channel_uses == pytest.approx(stretch, rel=2e-3)


@pytest.mark.parametrize("scheme", ["analog", "digital", "ideal"])
def test_the_assumptions_state_the_downlink(scheme):
    perfect, noisy = (
        make_link({"scheme": scheme} | keys).stated_assumptions(20)
        for keys in ({}, {"downlink": {"snr_db": 3}})
    )
    assert "perfect downlink" in perfect
    assert "downlink at 3 dB" in noisy
