"""Exports through radios and a channel that are written here, with numpy and scipy alone."""

import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from scipy import signal

from otaflsim import InputError, SimulationWarning
from otaflsim.experiments.config import Config
from otaflsim.experiments.recordings.decode import decode
from otaflsim.experiments.recordings.export import export
from otaflsim.experiments.recordings.survey import Survey
from otaflsim.waveforms import BANKS
from otaflsim.waveforms.sounding import Sounding

pytestmark = pytest.mark.filterwarnings("error")

NR = {"name": "nr", "channel_mhz": 5, "oversampling": 2}
BANDWIDTH, RATE, RECORDED = 7.68e6, 15.36e6, 10e6
PPM, HERTZ = 20, 70e3  # 20 ppm of 3.5 GHz
PATHS = [  # each client's gains, by their delays in ns
    {0: 1, 170: 0.4j, 520: -0.2},
    {90: -0.3 + 0.4j, 410: 0.2},
    {230: 0.3j, 300: -0.6, 700: 0.1 + 0.1j},
]


def exported(folder, seed=0, sounding=False, **link):
    table = {"seed": seed, "link": {"waveform": NR} | link, "data": {"clients": 3}}
    export(Config.parse(table), folder, gradients=False, sounding=sounding)
    return [np.fromfile(path, "<c8") for path in sorted(folder.glob("client-*-data"))]


def response(paths, hertz):
    return sum(gain * np.exp(-2e-9j * np.pi * hertz * delay) for delay, gain in paths.items())


def through(sent, paths):
    padded = np.pad(sent, (700, -(len(sent) + 700) % 4096 + 4096))
    return np.fft.ifft(np.fft.fft(padded) * response(paths, np.fft.fftfreq(len(padded), 1 / RATE)))


def detuned(sent, ppm=PPM, hertz=HERTZ):
    """Play ``sent`` by a clock that is ``ppm`` fast, through a windowed sinc."""
    time = np.arange(len(sent)) * (1 + ppm * 1e-6)
    whole, padded = time.astype(int), np.pad(sent, (8, 200))
    lags = ((k, time - whole - k) for k in range(-8, 9))
    played = sum(padded[whole + 8 + k] * np.sinc(u) * np.cos(np.pi * u / 18) ** 4 for k, u in lags)
    return played * np.exp(2j * np.pi * hertz / RATE * np.arange(len(sent)))


def recorded(path, air, noise=0.0, rate=RECORDED):
    """Add noise of that rms and a DC offset, and write ``air`` at ``rate``."""
    air = air + noise * np.random.default_rng(0).normal(size=2 * len(air)).view(complex) / 2**0.5
    if rate != RATE:
        up, down = Fraction(round(rate), round(RATE)).as_integer_ratio()
        air = signal.resample_poly(air, up, down, window=("kaiser", 9))
    (0.02j * (air + 0.1 * air.std())).astype("<c8").tofile(path)
    return path


def summed(sent):
    return sum(map(through, sent, PATHS))


def stepped(air, share, gain):
    return air * np.where(np.arange(len(air)) < share * len(air), 1, gain)


def without_the_first_value(air):
    return air.view(float)[1:-1].view(complex) / 1j  # `recorded` turns the phase back


@pytest.fixture(scope="module")
def sounded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounded")
    return folder, exported(folder, sounding=True)


@pytest.mark.parametrize(
    ("seed", "snr_db", "sign", "rate"), [(0, -5, 1, 10e6), (1, 20, -1, 20e6), (2, 40, 1, 20e6)]
)
def test_offsets_and_another_rate_cost_next_to_nothing(seed, snr_db, sign, rate, tmp_path):
    exported(tmp_path / "round", seed, channel="constant", snr_db=snr_db)
    air = np.pad(np.fromfile(tmp_path / "round/received.sigmf-data", "<c8"), 500)
    path = recorded(tmp_path / "air.cfile", detuned(air, sign * PPM, sign * HERTZ), rate=rate)
    found = decode(tmp_path / "round", path, rate)
    assert abs(10 * np.log10(found.nmse / found.simulated_nmse)) < 0.3
    # The phase of an amble of 4,096 symbols, and its delay, are known to these standard errors.
    radians, seconds = (2 * 4096 * 3 * 10 ** (snr_db / 10)) ** -0.5, 2.4e-3
    hertz = 2**0.5 * radians / (2 * np.pi * seconds)
    assert found.offset_hz == pytest.approx(sign * HERTZ, abs=5 * hertz + 0.01)
    assert found.clock_ppm == pytest.approx(sign * PPM, abs=5e6 * hertz * 12**0.5 / 3.96e6 + 0.01)


def test_a_sounding_precodes_the_next_export_for_the_real_channels(sounded, cli):
    folder, sent = sounded
    recorded("first.cfile", detuned(summed(sent)), noise=1e-3)
    status, out, error = cli("decode", folder, "first.cfile", "--rate=10e6", "--trace=lab.npz")
    assert (status, error) == (0, "") and out.count("clock offset 20.0 ppm") == 3

    # The taps are the paths' own, but for a gain and a delay that all clients share.
    taps, hertz = np.load("lab.npz")["taps"][0, :, 0], np.arange(-66, 66) * 30e3
    lags = np.arange(taps.shape[1]) / BANDWIDTH
    found = taps @ np.exp(-2j * np.pi * np.outer(lags, hertz))
    true = np.array([response(paths, hertz) for paths in PATHS])
    likeness = abs(np.fft.fft((found * true.conj()).sum(0), 2**18)).max() ** 2
    assert likeness / (np.linalg.norm(found) * np.linalg.norm(true)) ** 2 > 1 - 1e-4

    def nmse(name, **link):
        air = detuned(summed(exported(Path(name), scheme="inversion", threshold=1e-3, **link)))
        return decode(Path(name), recorded(Path("air.cfile"), air, noise=1e-4), RECORDED).nmse

    keys = re.search(r"\[link.channel\]: (.*)", out)[1].replace('"', "").split(", ")
    channel = dict(key.split(" = ") for key in keys) | {"path_loss": "path_loss = true" in keys}
    assert nmse("precoded", channel=channel, snr_db=60) < 2e-4
    assert nmse("unaware", channel="constant", snr_db=60) > 0.3
    with pytest.raises(InputError, match=r"lab\.npz holds the delays"):
        exported(Path("wider"), channel=channel, waveform={})


def test_each_client_s_own_offsets_are_reported(sounded, cli, tmp_path):
    (folder, sent), ppms, hertz = sounded, [20, -12, 20.01], np.array([70e3, -42e3, 70_035])
    air = sum(map(detuned, map(through, sent, PATHS), ppms, hertz))
    with pytest.warns(SimulationWarning, match=r"carriers are up to 11203.* Hz apart"):
        survey = Survey.of(folder, recorded(tmp_path / "air.cfile", air, noise=0.01), RECORDED)
    assert np.all(abs(survey.carrier_hz - hertz) < 5 * survey.carrier_error_hz)
    assert survey.carrier_error_hz.max() < 1
    np.testing.assert_allclose(survey.clock_ppm, ppms, atol=1)
    with pytest.warns(SimulationWarning):
        _, out, error = cli("decode", folder, "air.cfile", "--rate=10e6")
    assert re.search(r"client 1: carrier offset -4(2000|1999)\.", out) and "cut" not in error


@pytest.mark.parametrize("noise", [0.05, 1e-4])
def test_the_carriers_standard_errors_hold_under_echoes(noise, sounded, tmp_path):
    path = recorded(tmp_path / "air.cfile", detuned(summed(sounded[1])), noise, RATE)
    survey = Survey.of(sounded[0], path, RATE)
    # This is χ² with three degrees of freedom, which leaves these bounds once in 500 times.
    assert 0.024 < np.sum(((survey.carrier_hz - HERTZ) / survey.carrier_error_hz) ** 2) < 16.3


def test_carriers_that_differ_are_named_without_a_sounding(tmp_path):
    sent = exported(tmp_path / "round", channel="constant")
    air = sum(map(detuned, sent, [0] * 3, [0, 70, -70]))
    with pytest.raises(InputError, match=r"gain of its preamble, .* carriers differ"):
        decode(tmp_path / "round", recorded(tmp_path / "air.cfile", air, rate=RATE), RATE)


def test_the_simulated_sounding_gives_the_simulated_taps_and_snr(tmp_path):
    link = {"scheme": "blind", "antennas": 2, "channel": {"name": "multipath", "taps": 4}}
    exported(tmp_path, sounding=True, waveform={"oversampling": 1}, snr_db=20, **link)
    survey, true = (
        Survey.of(tmp_path, tmp_path / "received.sigmf-meta"),
        np.load(tmp_path / "taps.npy"),
    )
    survey.write_trace(tmp_path / "lab.npz")
    [found] = np.load(tmp_path / "lab.npz")["taps"]
    found, true = (np.fft.fft(x, 1024) / np.linalg.norm(x) / 32 for x in (found, true))
    turned = (found * true.conj()).sum((0, 1))
    assert abs(np.fft.fft(np.fft.fftshift(turned), 2**18)).max() ** 2 > 1 - 1e-3
    powers = 10 * np.log10(np.mean(abs(true) ** 2, axis=(1, 2)))
    # The noise is measured on 14,336 values, to 0.04 dB.
    assert np.ptp(survey.snr_db - powers) < 0.3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda sent: summed([sent[0], 0 * sent[1], sent[2]]), "client 1 is not heard"),
        (lambda sent: summed(sent)[:-20_000], "sounding of client ., the frame is cut"),
        (lambda sent: np.delete(summed(sent), len(sent[0]) - 70_000), "samples are dropped"),
        (lambda sent: summed([sent[0], np.roll(sent[1], 400), sent[2]]), "20. taps apart"),
        (lambda sent: stepped(summed(sent), 0.65, 0.5), r"client 0, .* 0\.5 times the gain"),
        (lambda sent: stepped(summed(sent), 0.65, 1.03), r"client 0, .* 1\.03 times the gain"),
        (lambda sent: stepped(summed(sent), 0.93, 0.8), "client 2, .* times the gain"),
        (lambda sent: without_the_first_value(summed(sent)), "air.cfile: it starts in the middle"),
    ],
    ids=["silent", "cut", "dropped", "late", "halved", "raised", "last turn", "mid-sample"],
)
def test_a_faulty_sounding_gives_no_trace(change, cause, sounded, cli):
    recorded("air.cfile", change(sounded[1]), noise=1e-3, rate=RATE)
    status, _, error = cli("decode", sounded[0], "air.cfile", "--rate", RATE, "--trace=lab.npz")
    assert status == 2 and re.search(cause, error) and not Path("lab.npz").exists()


def test_noise_and_differing_carriers_are_no_change_of_gain_at_any_antenna():
    rng = np.random.default_rng(0)
    sounding = Sounding.draw(rng, 2, BANKS.build({"name": "ofdm", "oversampling": 1}).frame())
    turns = np.exp(2j * np.pi * np.outer([0.003, -0.002], np.arange(sounding.length)))
    air = np.outer([1, 0.5j, 0], sum(sounding.sent(n) * turns[n] for n in range(2)))
    for _ in range(5):
        heard = air + 0.9 * rng.normal(size=(3, 2 * sounding.length)).view(complex)
        assert all(each.snr < 0.3 for each in sounding.measure(heard, 1))
    heard[1] = stepped(heard[1], 0.5, 2)
    with pytest.raises(InputError, match="times the gain of the first"):
        sounding.measure(heard, 1)


def test_a_trace_replaces_no_file(sounded, cli):
    Path("mine.npz").write_bytes(b"kept")
    status, _, error = cli("decode", sounded[0], "unread.cfile", "--trace=mine.npz")
    assert status == 2 and re.search("mine.npz: .* exists already; choose another name", error)
    assert Path("mine.npz").read_bytes() == b"kept"


def test_an_echo_beyond_the_trace_gets_a_warning(sounded, tmp_path):
    air = summed(sounded[1]) + through(sounded[1][2], {20_000: 0.3})
    survey = Survey.of(sounded[0], recorded(tmp_path / "air.cfile", air, 1e-3, RATE), RATE)
    with pytest.warns(SimulationWarning, match="misses 1.\\..% of the channel of client 2"):
        survey.write_trace(tmp_path / "lab.npz")


def test_a_carrier_is_followed_only_if_its_client_is_strong_enough():
    rng = np.random.default_rng(0)
    sounding = Sounding.draw(rng, 16, BANKS.build({"name": "ofdm", "oversampling": 1}).frame())
    sent, noise = sum(map(sounding.sent, range(16))), rng.normal(size=2 * sounding.length)
    found = sounding.measure((sent + noise.view(complex) / 20**0.5)[None], 1)
    # Each client's noise is measured on 7,168 values.
    assert np.mean([each.snr for each in found]) == pytest.approx(10, rel=5 / (16 * 7168) ** 0.5)
    with pytest.raises(InputError, match=r"client 0 has an SNR of -[23]\.. dB"):
        sounding.measure((sent + noise.view(complex))[None], 1)


def test_a_sounding_that_cannot_give_a_trace_is_refused(sounded, cli):
    small = "--set=data.clients=3", "--set=link.waveform.oversampling=1"
    for key in ("clients_per_round", "link.client_antennas"):
        status, _, error = cli("export", "--sounding", "--out=a", *small, f"--set={key}=2")
        assert status == 2 and re.search(f"--sounding: .*{key}", error) and not Path("a").exists()
    cli("export", "--out=a", *small)
    decoding = "decode", "a", "a/received.sigmf-meta"
    assert "again with --sounding" in cli(*decoding, "--trace=lab.npz")[2]
    assert "part of the export" in cli(*decoding, "--trace=a/receiver.npz")[2]
    assert "--out: --trace" in cli(*decoding, "--trace=lab.npz", "--out=b.npy")[2]
