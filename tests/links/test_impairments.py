import math

import numpy as np
import pytest
import torch
from scipy import stats

from otaflsim.channels.base import Channel
from otaflsim.channels.noise import stable
from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.core.keys import Key
from otaflsim.links import make_link
from otaflsim.theory import signals as theory


def clean(block=64, oversampling=1, **impairments):
    """A link whose only fault is the one given."""
    waveform = {"block": block, "oversampling": oversampling}
    table = {"sigma_g": 0, "channel": "constant", "waveform": waveform, "interleave": False}
    return make_link({**table, "impairments": impairments})


def offsets(link):
    return link.impairments.offsets(Draws(Key(0).child("offsets"), range(1), [0]))


def gaussian_symbols(count):
    return np.random.default_rng(0).normal(scale=math.sqrt(0.5), size=2 * count).view(complex)


def through(link, symbols, **keys):
    return link.aggregate(symbols.view(float)[None], **keys).estimate.view(complex)


@pytest.mark.parametrize("capture", [False, True])
def test_a_delay_within_the_prefix_turns_each_subcarrier(capture):
    link, sent = clean(oversampling=2, timing=3.5), gaussian_symbols(128)
    ramp = np.exp(-2j * np.pi * np.arange(-32, 32) * float(offsets(link).delay) / 64)
    np.testing.assert_allclose(through(link, sent, capture=capture), sent * np.tile(ramp, 2))


def test_offsets_have_their_stated_laws():
    drawn = clean(timing=2, cfo=0.1, phase=0.3).impairments.offsets(Draws(Key(0), range(1000)))
    assert stats.kstest(drawn.delay, stats.uniform(-2, 4).cdf).pvalue > 1e-3
    assert stats.kstest(drawn.frequency, stats.uniform(-0.1, 0.2).cdf).pvalue > 1e-3
    assert stats.kstest(drawn.phase, stats.norm(0, 0.3).cdf).pvalue > 1e-3


def test_a_carrier_offset_leaks_and_advances_from_block_to_block():
    link = make_link(
        {**clean(cfo=0.4).to_table(), "waveform": {"block": 64, "prefix": 8, "oversampling": 1}}
    )
    offset, sent = float(offsets(link).frequency), np.zeros((3, 64), complex)
    sent[:, 20] = 1
    with pytest.warns(SimulationWarning, match=r"impairments\.cfo: .*phase"):
        received, own = through(link, sent.ravel()).reshape(3, 64), theory.cfo_gain(offset, 64)
    starts = 8 + 72 * np.arange(3)
    np.testing.assert_allclose(received[:, 20], own * np.exp(2j * np.pi * offset * starts / 64))
    leaked = np.sum(np.abs(np.delete(received, 20, axis=1)) ** 2, axis=1)
    np.testing.assert_allclose(leaked, 1 - abs(own) ** 2)


def test_clipping_follows_bussgang(assert_mean):
    link, sent = clean(clip_db=2), gaussian_symbols(64 * 2000)
    sent /= np.sqrt(np.mean(np.abs(sent) ** 2))
    received, (gain, distortion) = through(link, sent), theory.clipping(2)
    assert_mean((received * sent.conj()).real.reshape(-1, 64).mean(1), gain)
    assert_mean(np.mean(np.abs(received - gain * sent).reshape(-1, 64) ** 2, 1), distortion)
    clipped, whole = (each.aggregate(sent.view(float)[None]).energy for each in (link, clean()))
    assert clipped / whole == pytest.approx(gain**2 + distortion, rel=0.01)


def test_each_client_is_clipped_before_the_sum(updates):
    tx = clean(clip_db=3).aggregate(updates(4, 1280), capture=True).signals.tx
    rms = updates(4, 1280).square().mean(1).mul(2).sqrt()
    torch.testing.assert_close(tx.abs().amax(1), rms * 10 ** (3 / 20))


def test_ofdm_has_the_predicted_peaks(assert_mean):
    rows = gaussian_symbols(64 * 4000).view(float)[None]
    tx = clean().aggregate(rows, capture=True).signals.tx
    peaks = np.max(np.abs(tx.reshape(-1, 64)) ** 2, axis=1)
    for ratio in (4, 6):
        assert_mean(peaks > ratio, theory.papr_ccdf(ratio, 64))


@pytest.mark.parametrize("alpha", [0.7, 1, 1.5, 2])
def test_stable_noise_has_its_characteristic_function(alpha, assert_mean):
    parts = torch.view_as_real(stable(Draws(Key(0), range(1)), (20_000,), alpha))
    for omega in (0.5, 1.5):
        assert_mean(torch.cos(omega * parts), math.exp(-((omega / 2) ** alpha)))


@pytest.mark.parametrize("oversampling", [1, 3])
@pytest.mark.parametrize(
    ("bank", "spread"), [({"name": "rrc", "rolloff": 0}, 1), ({"name": "walsh"}, 2)]
)
def test_the_bank_spreads_interference_by_its_alpha_norm(bank, spread, oversampling, assert_mean):
    """64 chips of ±1/8 have a 1.5-norm of 2. The Gaussian noise is 100 dB down."""
    interference = {"alpha": 1.5, "level_db": 100}
    waveform = {**bank, "block": 64, "oversampling": oversampling}
    table = {"sigma_g": 1e-5, "waveform": waveform, "channel": "constant"}
    link = make_link({**table, "impairments": {"interference": interference}})
    noise = link.aggregate(np.zeros((3, 128 * 1000))).estimate.reshape(1000, 128)
    assert_mean(np.cos(0.5 * noise).mean(1), math.exp(-((0.5 * spread / math.sqrt(2)) ** 1.5)))


def test_median_clipping_tames_interference(updates):
    table = {"sigma_g": 0.3, "waveform": "rrc", "impairments": {"interference": {"alpha": 1}}}
    rows = updates(4, 4001) + 50
    wild = make_link(table).aggregate(rows)
    tamed = make_link({**table, "median_clip": 3}).aggregate(rows)
    median = np.median(wild.estimate)
    np.testing.assert_allclose(
        tamed.estimate, median + np.clip(wild.estimate.numpy() - median, -3, 3)
    )
    assert tamed.mse < wild.mse


@pytest.mark.filterwarnings("ignore:link.waveform.oversampling")
def test_a_short_prefix_interferes_and_says_so(echoes, updates):
    table = {"sigma_g": 0, "channel": echoes, "waveform": {"block": 16, "oversampling": 1}}
    table["interleave"] = False
    short, rows = {**table, "waveform": {**table["waveform"], "prefix": 1}}, updates(3, 96)
    with pytest.warns(SimulationWarning, match=r"1 is shorter.* 4"):
        estimate = make_link(short).aggregate(rows).estimate
    covered = make_link(table).aggregate(rows, capture=True)

    received = 0
    for row, taps in zip(rows.numpy(), covered.signals.gains[:, 0].numpy(), strict=True):
        bins = np.fft.ifftshift(row.view(complex).reshape(3, 16), -1)
        blocks = np.fft.ifft(bins * np.exp(-1j * np.angle(np.fft.fft(taps, 16))))
        received += np.convolve(np.hstack([blocks[:, -1:], blocks]).ravel(), taps)[:51]
    expected = np.fft.fftshift(np.fft.fft(received.reshape(3, 17)[:, 1:]), -1).ravel() / 3
    np.testing.assert_allclose(estimate, expected.view(float), atol=1e-12)
    assert not torch.allclose(estimate, covered.estimate, atol=0.01)
    for keys in ({"fidelity": "symbol"}, {"privacy": {}, "sigma_g": 1}):
        with pytest.raises(InputError, match=r"link\.waveform\.prefix.*lengthen it"):
            make_link({**short, **keys}).aggregate(rows)


class OnePath(Channel):
    """A single path with a Doppler shift of 500 Hz."""

    @property
    def doppler_hz(self):
        return 500.0

    def sample(self, rng, count, grid):
        turn = np.exp(2j * np.pi * 500 * np.array(grid.instants or 0.0))
        return np.multiply.outer(turn, np.ones((count, grid.antennas, 1)))


def test_doppler_moves_the_taps_within_the_round(updates):
    link = make_link({"sigma_g": 0, "channel": OnePath(), "bandwidth_hz": 1e6})
    with pytest.warns(SimulationWarning, match=r"speed_mps: .*phase"):
        signals = link.aggregate(updates(3, 4096).numpy(), capture=True).signals
    turn = np.exp(2j * np.pi * 500 * np.arange(signals.rx.shape[1]) / signals.sample_rate)
    np.testing.assert_allclose(signals.rx[0], turn * signals.tx.sum(0), rtol=2e-4)


@pytest.mark.usefixtures("rough")
def test_a_moving_sionna_channel_ages_its_estimate():
    channel = {"name": "tdl", "speed_mps": 30}
    link = make_link(
        {"scheme": "inversion", "snr_db": 300, "channel": channel, "interleave": False}
    )
    still = make_link({**link.to_table(), "channel": "tdl"})
    rows = np.random.default_rng(0).normal(size=(8, 2048 * 12))
    with pytest.warns(SimulationWarning, match=r"speed_mps: .*phase"):
        change = link.aggregate(rows).estimate - still.aggregate(rows).estimate
    by_block = (change.reshape(12, -1) ** 2).mean(1)
    assert by_block[0] < by_block[3] / 10
    assert np.all(np.diff(by_block[:6]) > 0)
