import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from otaflsim import InputError, make_link
from otaflsim.waveforms import BANKS


def nr(**keys):
    return BANKS.build({"name": "nr", **keys})


@pytest.mark.parametrize(
    ("mhz", "khz", "guard_khz"),
    [
        *[(20, 15, 452.5), (25, 15, 522.5), (35, 15, 572.5), (45, 15, 712.5)],
        *[(20, 30, 805), (35, 30, 925), (45, 30, 1065), (70, 30, 965), (90, 30, 885)],
        *[(100, 30, 845), (35, 60, 1630), (45, 60, 1590), (70, 60, 1490), (90, 60, 1410)],
    ],
)
def test_the_guard_bands_are_the_standard_s(mhz, khz, guard_khz):
    frame = nr(channel_mhz=mhz, spacing_khz=khz).frame()
    nearest_khz = float(frame.frequencies().abs().max()) * frame.size * khz + khz / 2
    assert 500 * mhz - nearest_khz == pytest.approx(guard_khz)


def test_one_long_prefix_and_thirteen_short_ones_fill_a_slot():
    frame = nr(channel_mhz=100, oversampling=1).frame()
    sent = torch.randn(15 * 3276, dtype=torch.complex128, generator=torch.manual_seed(0))
    samples, start = frame.synthesise(sent).numpy(), 0
    for block, prefix in enumerate([352, *[288] * 13, 352]):
        assert (start == 61_440) == (block == 14)
        body = samples[start + prefix : start + prefix + 4096]
        np.testing.assert_allclose(samples[start : start + prefix], body[-prefix:])
        bins = np.fft.fftshift(np.fft.fft(body, norm="ortho"))[410:-410]
        np.testing.assert_allclose(bins, sent[3276 * block :][:3276], atol=1e-12)
        start += prefix + 4096
    assert start == len(samples)


def test_transform_precoding_is_the_sum_of_ts_38_211():
    frame = nr(channel_mhz=5, spacing_khz=15, oversampling=1, transform_precoding=True).frame()
    sent, k = np.random.default_rng(0).normal(size=600).view(complex), np.arange(300)
    lines = np.exp(-2j * np.pi * np.outer(k, k) / 300) @ sent / np.sqrt(300)  # 6.3.1.4
    time = np.arange(-40, 512)
    wanted = np.exp(2j * np.pi * np.outer(time, k - 150) / 512) @ lines / np.sqrt(512)  # 5.3.1
    np.testing.assert_allclose(frame.synthesise(torch.from_numpy(sent)), wanted, atol=1e-10)


@given(
    keys=st.sampled_from(
        [
            {"spacing_khz": 15, "channel_mhz": 5},
            {"spacing_khz": 30, "channel_mhz": 5, "resource_blocks": 1},
            {"spacing_khz": 30, "transform_precoding": True},
            {"spacing_khz": 60, "channel_mhz": 10},
            {"spacing_khz": 60, "channel_mhz": 10, "extended_prefix": True},
        ]
    ),
    count=st.integers(1, 5000),
    early=st.integers(0, 40),
)
def test_any_count_comes_back_and_a_subframe_lasts_a_millisecond(keys, count, early):
    bank = nr(**keys, oversampling=2)
    frame, sent = bank.frame(early, 3), torch.arange(count) * (1 + 2j) / count
    samples = frame.synthesise(sent)
    torch.testing.assert_close(frame.matched_filter(samples, count), sent)
    assert frame.blocks_in(len(samples)) == frame.blocks(count)
    blocks = (12 if bank.extended_prefix else 14) * bank.spacing_khz // 15
    assert frame.duration(blocks) == bank.standard_numerology.bandwidth_hz / 1000


def test_it_sets_the_bandwidth_and_the_airtime():
    link = make_link({"waveform": "nr", "channel": "constant", "sigma_g": 0})
    assert link.bandwidth_hz == make_link(link.to_table()).bandwidth_hz == 30.72e6
    assert make_link({"scheme": "ideal", "waveform": "nr"}).bandwidth_hz == 30.72e6
    slot = link.aggregate(torch.ones(1, 2 * 612 * 14))
    assert slot.airtime_seconds == pytest.approx(0.5e-3 + 1 / 30.72e6)  # and one pilot
    assert slot.energy == pytest.approx(slot.airtime_seconds)  # the whole watt, on 612 bins
    assert nr(transform_precoding=True).frame().symbols == 12 * 50


@pytest.mark.parametrize(
    ("keys", "link", "message"),
    [
        ({}, {"bandwidth_hz": 20e6}, "link.bandwidth_hz: nr sets it to 30720000"),
        ({"block": 64}, {}, "link.waveform.block: nr sets it"),
        ({"guard": 0.1}, {}, "link.waveform.guard: nr sets it"),
        ({"channel_mhz": 100, "spacing_khz": 15}, {}, "channel_mhz: at 15 kHz, choose from 5,"),
        ({"resource_blocks": 60}, {}, "takes up to 51; try 51"),
        ({"resource_blocks": 49, "transform_precoding": True}, {}, "5.c; try 48"),
        ({"extended_prefix": True}, {}, "60 kHz only"),
    ],
)
def test_what_the_standard_lacks_is_refused(keys, link, message):
    with pytest.raises(InputError, match=message):
        make_link({"waveform": {"name": "nr", **keys}, **link})


@pytest.mark.filterwarnings("error")
def test_only_echoes_that_matter_beyond_the_prefix_get_a_warning():
    def send(decay_db):
        channel = {"name": "multipath", "taps": 100, "decay_db": decay_db}
        return make_link({"waveform": "nr", "channel": channel}).aggregate(torch.ones(4, 10))

    send(1)
    with pytest.warns(match="misses over 1% of its energy; a lower spacing_khz"):
        send(0)
