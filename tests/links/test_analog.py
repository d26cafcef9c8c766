import math

import numpy as np
import pytest
import torch
from scipy import stats

from otaflsim.core.keys import Key
from otaflsim.links import make_link
from otaflsim.waveforms import BANKS


def gains(link, clients, seed=0, round=0):
    return link.channel.draw(Key(seed), range(clients), link.grid(round, clients)).gains


@pytest.mark.parametrize("bank", BANKS.builtin)
def test_without_noise_the_estimate_is_equation_13(bank, updates):
    link, rows = make_link({"sigma_g": 0, "waveform": bank, "channel": {"mu_h": 0.7}}), updates()
    expected = (gains(link, 4, 3, 2)[:, 0].abs() * rows).mean(0)
    torch.testing.assert_close(link.aggregate(rows, seed=3, round=2).estimate, expected)
    debiased = make_link({**link.to_table(), "debias": True})
    torch.testing.assert_close(debiased.aggregate(rows, seed=3, round=2).estimate, expected / 0.7)


def test_under_multipath_each_subcarrier_has_its_own_gain(echoes, updates):
    link = make_link(
        {"sigma_g": 0, "channel": echoes, "waveform": {"block": 32}, "interleave": False}
    )
    rows = updates(4, 128)
    magnitude = np.abs(np.fft.fftshift(np.fft.fft(gains(link, 4)[:, 0], 32), -1))
    expected = (np.tile(magnitude.repeat(2, -1), 2) * rows.numpy()).mean(0)
    np.testing.assert_allclose(link.aggregate(rows).estimate, expected, atol=1e-12)


@pytest.mark.parametrize("bank", BANKS.builtin)
@pytest.mark.parametrize("fidelity", ["waveform", "symbol"])
def test_the_noise_is_white_and_gaussian_with_deviation_sigma_g(bank, fidelity, assert_mean):
    table = {"sigma_g": 0.3, "waveform": bank, "fidelity": fidelity, "channel": {"mu_h": 2}}
    noise = make_link(table).aggregate(np.zeros((7, 40_001))).estimate
    assert_mean(noise**2, 0.09)
    assert stats.kstest(noise / 0.3, "norm").pvalue > 1e-3
    for lag in (1, 2, 3, 2048):
        assert_mean(noise[lag:] * noise[:-lag], 0)


def test_snr_db_is_a_sigma_g_that_follows_the_loudest_client(updates):
    rows = updates()
    loudest = float(rows.square().mean(1).max().sqrt())
    sigma_g = loudest * math.sqrt(4 / math.pi * 0.5**2 / 10**1.3) / 4
    by_snr = make_link({"snr_db": 13, "channel": {"mu_h": 0.5}}).aggregate(rows)
    by_sigma = make_link({"sigma_g": sigma_g, "channel": {"mu_h": 0.5}}).aggregate(rows)
    torch.testing.assert_close(by_snr.estimate, by_sigma.estimate)
    assert by_sigma.snr_db == pytest.approx(13)


def test_captured_signals_obey_equation_12(echoes, updates):
    table = {"channel": {**echoes, "mu_h": 0.4}, "impairments": {"cfo": 0.01, "timing": 1.5}}
    link = make_link({**table, "waveform": {"block": 16, "oversampling": 2}})
    signals = link.aggregate(updates().numpy(), capture=True).signals
    np.testing.assert_allclose(signals.gains, gains(link, 4))
    taps = np.kron(signals.gains[:, 0], [1, 0])
    arrived = sum(np.convolve(x, h)[: len(x)] for x, h in zip(signals.tx, taps, strict=True))
    np.testing.assert_allclose(signals.rx[0], arrived + signals.noise[0], atol=1e-12)
    assert signals.sample_rate == 2 * 15.36e6


def test_a_second_stream_shares_the_fading_and_nothing_else():
    def send(table, stream, value):
        uplink = make_link(table).open(Key(0), [0, 1], 1, round=4, population=2, stream=stream)
        uplink.add([0, 1], torch.full((2, 1), value, dtype=torch.float64))
        return uplink.close()

    quiet, noisy = {"sigma_g": 0}, {"snr_db": 10}
    main, margin = send(quiet, "update", 1.0), send(quiet, "margin", 1.0)
    assert torch.equal(main.estimate, margin.estimate)
    assert (main.airtime_seconds - margin.airtime_seconds) * 15.36e6 == pytest.approx(2)
    assert send(noisy, "update", 1.0).estimate != send(noisy, "margin", 1.0).estimate
    assert send(noisy, "margin", 1e3).nmse == pytest.approx(send(noisy, "margin", 1.0).nmse)


@pytest.mark.parametrize(
    "keys",
    [
        {"scheme": "ideal"},
        {"snr_db": 10},
        {"scheme": "inversion", "waveform": {"name": "rrc", "block": 4}},
        {"scheme": "blind", "antennas": 2, "impairments": {"timing": 0.5}},
        {"impairments": {"cfo": 0.02, "clip_db": 1, "timing": 0.5}},
        {"privacy": {}, "median_clip": 0.1},
    ],
)
def test_gradients_reach_the_updates(keys, echoes, updates):
    for channel in ("rayleigh", echoes):
        link = make_link({"waveform": {"block": 4}, "channel": channel, **keys})

        def estimate(rows, link=link):
            uplink = link.open(Key(0), [0, 1, 2], 5, round=0, population=3)
            uplink.add([0], rows[:1])
            uplink.add([1, 2], rows[1:])
            return uplink.close().estimate

        assert torch.autograd.gradcheck(estimate, updates(3, 5).requires_grad_(), fast_mode=True)


def test_gradients_reach_updates_that_were_sent_in_chunks(updates):
    def estimate(rows):
        uplink = make_link().open(Key(0), range(3), 5, round=0, population=3)
        for client in range(3):
            uplink.add([client], rows[client, None])
        return uplink.close().estimate

    assert torch.autograd.gradcheck(estimate, updates(3, 5).requires_grad_(), fast_mode=True)
