"""`export` and `decode`. The channels and the recordings here are written without otaflsim."""

import json
import re
import sys

import numpy as np
import pytest
import sigmf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from otaflsim import InputError
from otaflsim.experiments.config import Config
from otaflsim.experiments.recordings.decode import decode
from otaflsim.experiments.recordings.export import export
from otaflsim.experiments.recordings.record import Record
from otaflsim.waveforms import sigmf_files
from otaflsim.waveforms.acquisition import acquire
from otaflsim.waveforms.dft_spread import DftSpread
from otaflsim.waveforms.nr import NewRadio
from otaflsim.waveforms.synchronisation import Template

RATE = 61.44e6
LINK = {"scheme": "inversion", "snr_db": 25, "channel": {"name": "multipath", "taps": 6}}


def exported(folder, **link):
    config = Config.parse({"link": link, "data": {"clients": 4}})
    return export(config, folder, gradients=False).simulated


def samples(path):
    return np.fromfile(f"{path}.sigmf-data", "<c8")


def record(path, signal, kind="ci16_le", rate=RATE):
    parts = np.stack([signal.real, signal.imag], -1) / np.abs(signal).max()
    scaled = {
        "ci16_le": lambda: np.round(parts * 30_000).astype("<i2"),
        "cu8": lambda: np.round(parts * 127 + 128).astype("u1"),
        "cf64_be": lambda: parts.astype(">f8"),
        "rf32_le": lambda: parts[..., 0].astype("<f4"),
    }[kind]()
    scaled.tofile(f"{path}.sigmf-data")
    entries = {"core:datatype": kind, "core:version": "1.2.0", "core:sample_rate": rate}
    entries["core:num_channels"] = signal[0].size
    meta = {"global": entries, "captures": [{"core:sample_start": 0}], "annotations": []}
    path.with_suffix(".sigmf-meta").write_text(json.dumps(meta))
    return path.with_suffix(".sigmf-meta")


def on_the_air(signal, start=5000.4, hertz=71e3, gain=0.03j, noise=1e-3):
    padded = np.pad(signal, (0, 12_000))
    late = np.fft.ifft(
        np.fft.fft(padded) * np.exp(-2j * np.pi * np.fft.fftfreq(len(padded)) * start)
    )
    turned = gain * late * np.exp(2j * np.pi * hertz / RATE * np.arange(len(late)))
    hiss = np.random.default_rng(0).normal(size=2 * len(late)).view(complex)
    return turned + noise * turned.std() * hiss


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "round"
    return path, exported(path, **LINK)


def nmse(cli, folder, recording):
    status, out, err = cli("decode", folder, recording, "--out", "estimate.npy")
    assert (status, err) == (0, "")
    mean = np.load(folder / "updates.npy").mean(0)
    found = np.sum((np.load("estimate.npy") - mean) ** 2) / np.sum(mean**2)
    assert float(re.search(r"NMSE (\S+)", out)[1]) == pytest.approx(found, rel=1e-3)
    return found, out


@pytest.mark.parametrize("kind", ["ci16_le", "cu8", "cf64_be"])
def test_the_clients_through_a_numpy_channel_decode(kind, folder, cli, tmp_path):
    path, simulated = folder
    taps, total = np.load(path / "taps.npy"), 0
    for client in range(4):
        total = total + np.convolve(
            samples(path / f"client-00{client}"), np.kron(taps[client, 0], [1, 0, 0, 0])
        )
    found, out = nmse(
        cli, path, record(tmp_path / "air", on_the_air(total) + 0.02 * total.std(), kind)
    )
    quiet = exported(tmp_path / "quiet", **LINK | {"snr_db": 300})
    assert found == pytest.approx(quiet.nmse, rel=0.03) and quiet.nmse < simulated.nmse
    first = sigmf.fromfile(path / "received").get_annotations()[0]["core:sample_start"]
    start, hertz = map(float, re.search(r"sample (\S+), carrier offset (\S+)", out).groups())
    assert (start, hertz) == (pytest.approx(first + 5000.4, abs=0.02), pytest.approx(71e3, abs=1))


@pytest.mark.parametrize(
    "link",
    [
        {},
        {"scheme": "blind", "antennas": 3, "snr_db": 0, "packing": "real"},
        {"scheme": "fsk-vote", "waveform": {"name": "rrc", "oversampling": 2}},
        {"snr_db": 10, "compressor": {"fraction": 0.5}, "scheduling": "best-norm"},
        {"waveform": "nr", "power": {}, "cell": {}, "pilots": {"every": 4}, "interleave": True}
        | {"transmitter": "rapp", "receiver": "adc", "impairments": {"cfo": 0.01}},
    ],
    ids=["default", "antennas", "votes", "compressed", "nr"],
)
@pytest.mark.filterwarnings("error")
def test_the_received_recording_gives_the_simulated_estimate(link, cli, tmp_path):
    simulated = exported(tmp_path / "round", **link)
    for meta in (tmp_path / "round").glob("*.sigmf-meta"):
        sigmf.fromfile(meta).validate()
    found, _ = nmse(cli, tmp_path / "round", tmp_path / "round" / "received.sigmf-meta")
    assert found == pytest.approx(simulated.nmse, rel=0.02)
    assert np.corrcoef(np.load("estimate.npy"), simulated.estimate)[0, 1] > 0.97


@pytest.mark.parametrize(
    "link",
    [
        {"scheme": "inversion", "pilots": {"every": 2}, "impairments": {"cfo": 0.002}},
        {"scheme": "beamforming", "antennas": 2, "impairments": {"csi_error": 0.1}},
        {"scheme": "cotaf", "compressor": "projection", "interleave": True, "median_clip": 0.02},
        {"scheme": "obda", "attack": {"clients": 1}, "channel": {"mu_h": 1, "name": "rician"}},
        {"scheduling": "best-channel", "channel": {"mu_h": 3}, "scaling": 0.02},
        {"compressor": "rand-k", "error_feedback": True, "packing": "real"},
        {"scheme": "reed", "chips": 2, "antennas": 2, "compressor": {"fraction": 0.05}},
        {"scheme": "balanced-numerals", "clip": 3, "compressor": {"fraction": 0.05}},
        {"scheme": "sumcomp", "channel": "multipath", "compressor": {"fraction": 0.05}},
        {"scheme": "correlated-power"},
    ],
    ids=[
        "pilots",
        "estimates",
        "projection",
        "votes",
        "scheduled",
        "feedback",
        "energies",
        "numerals",
        "lattice",
        "learning",
    ],
)
def test_decoding_simulates_nothing_and_repeats_the_receiver(link, tmp_path, monkeypatch):
    table = {"snr_db": 30, "waveform": {"oversampling": 1}} | link
    config = Config.parse({"link": table, "data": {"clients": 5}, "clients_per_round": 3})
    framed = export(config, tmp_path, gradients=False)
    (tmp_path / "taps.npy").unlink()
    monkeypatch.setattr(type(config.link.transceiver), "plan", None)
    monkeypatch.setattr(type(config.link.channel), "draw_rounds", None)
    found = Record.read(tmp_path).receiver().decode(framed.signals.output.numpy(), torch.float32)
    assert (found - framed.simulated.estimate).norm() < 1e-3 * found.norm()
    assert not decode(tmp_path, tmp_path / "received.sigmf-meta").approximate


def test_real_gradients_are_exported_under_their_senders_ids(cli, blobs, tmp_path):
    keys = [f"data.path={blobs}", "data.clients=6", "model.name=mlp", "clients_per_round=2"]
    keys += ["link.scheduling=round-robin", "link.snr_db=20"]
    status, out, _ = cli("export", "--gradients", "--out", "a", *(f"--set={key}" for key in keys))
    assert status == 0 and "assumed: rayleigh channel" in out
    assert sorted(p.stem for p in (tmp_path / "a").glob("*-data")) == [
        "client-000",
        "client-001",
        "received",
    ]
    assert nmse(cli, tmp_path / "a", "a/received.sigmf-meta")[0] < 1
    assert "not an empty folder" in cli("export", "--out", "a")[2]


def test_a_whole_frame_is_taken_among_cut_ones_on_a_later_channel(folder, cli, tmp_path):
    path, simulated = folder
    frame = samples(path / "received")
    looped = np.concatenate([frame[30_000:], 0.5 * frame, frame[:-30_000]])
    both = np.stack([np.random.default_rng(0).normal(size=len(looped)) * 0.1, looped], axis=1)
    assert nmse(cli, path, record(tmp_path / "two", both))[0] == pytest.approx(
        simulated.nmse, rel=0.02
    )


@settings(max_examples=10)
@given(start=st.floats(0, 3000), cycles=st.floats(-0.4, 0.4), gain_db=st.floats(-200, 200))
def test_any_start_offset_and_gain_is_found_below_the_noise(start, cycles, gain_db):
    rng = np.random.default_rng(1)
    spectrum = rng.normal(size=2 * 40_000).view(complex) * (abs(np.fft.fftfreq(40_000)) < 1 / 8)
    frame = np.fft.ifft(spectrum)
    template = Template(frame[None, :16_384], 40_000 - 2 * 16_384, frame[None, -16_384:], 4096)
    heard = on_the_air(frame, start, cycles * RATE, 10 ** (gain_db / 20), noise=1.5)
    recovered, found = acquire(heard[None], template)
    assert found.start == pytest.approx(start, abs=0.15)
    assert found.cycles_per_sample == pytest.approx(cycles, abs=1e-6)
    payload = frame[16_384:-16_384]
    assert np.vdot(payload, recovered[0]) / np.vdot(payload, payload) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: np.random.default_rng(0).normal(size=2 * len(x)).view(complex), {}, "no frame"),
        (lambda x: x[20_000:45_000], {}, "no frame"),
        (lambda x: x[:100] + 1, {}, "no frame"),
        (lambda x: x[:40_000], {}, "cut: it ends .* samples too soon"),
        (lambda x: x[9000:], {}, "cut: its beginning is missing"),
        (lambda x: np.pad(x[:40_000], (0, 50_000)), {}, "its postamble is not where"),
        (lambda x: np.delete(x, range(30_000, 30_020)), {}, "samples are dropped"),
        (lambda x: np.delete(x, [30_000, 30_001]), {}, "samples are dropped"),
        (lambda x: x * np.where(np.arange(len(x)) < 30_000, 1, 0.7), {}, "gain is changed"),
        (np.conj, {}, "spectrum is mirrored"),
        (lambda x: x.conj() + 0.3 * x, {}, "spectrum is mirrored"),
        (lambda x: x, {"rate": 30.72e6}, "no frame .* rate"),
        (lambda x: x, {"rate": 10e6}, "rate is 10000000 Hz, .* needs 15360000"),
        (lambda x: x, {"kind": "rf32_le"}, "holds real samples"),
    ],
)
def test_a_recording_without_a_whole_frame_is_refused(
    change, options, message, folder, cli, tmp_path
):
    recording = record(tmp_path / "bad", change(samples(folder[0] / "received")), **options)
    status, _, err = cli("decode", folder[0], recording, "--out", "estimate.npy")
    assert status == 2 and re.search(f"bad.sigmf-meta: .*{message}", err)
    assert not (tmp_path / "estimate.npy").exists()


@pytest.mark.parametrize("oversampling", [1, 4])
def test_a_raw_file_may_end_but_not_start_in_the_middle_of_a_sample(oversampling, tmp_path):
    simulated = exported(
        path := tmp_path / "round", **LINK, waveform={"oversampling": oversampling}
    )
    air = on_the_air(samples(path / "received")).astype("<c8")

    def decoded(data):
        (tmp_path / "a.cfile").write_bytes(data)
        return decode(path, tmp_path / "a.cfile", RATE / 4 * oversampling)

    assert decoded(air.tobytes()[:-4]).nmse == pytest.approx(simulated.nmse, rel=0.1)
    with pytest.raises(InputError, match=r"a\.cfile: it starts in the middle .* remove its first"):
        decoded(air.tobytes()[4:])
    with pytest.raises(InputError, match=r"also mirrored; remove its first .* swap I and Q"):
        decoded(air.conj().tobytes()[4:])


def test_damaged_and_foreign_files_are_refused(cli, tmp_path, monkeypatch):
    exported(path := tmp_path / "round")
    meta = path / "received.sigmf-meta"
    assert "holds no whole export" in cli("decode", tmp_path, meta)[2]
    assert "cannot be read as SigMF" in cli("decode", path, path / "round.json")[2]
    with monkeypatch.context() as patch:
        patch.setattr(sigmf_files, "MAX_RECORDING_SAMPLES", 100)
        assert "over the limit of 100" in cli("decode", path, meta)[2]
    whole = (data := meta.with_suffix(".sigmf-data")).read_bytes()
    data.write_bytes(b"changed!" + whole[8:])
    assert "hash does not match" in cli("decode", path, meta)[2]
    assert "is a part of the export" in cli("decode", path, meta, "--out", "round/updates.npy")[2]
    (path / "receiver.npz").write_bytes((path / "receiver.npz").read_bytes()[:-9])
    assert "receiver.npz is damaged" in cli("decode", path, meta)[2]
    np.save(path / "updates.npy", 3 * np.load(path / "updates.npy"))
    assert "have changed; restore them" in cli("decode", path, meta)[2]
    assert "makes no samples" in cli("export", "--set", "link.scheme=digital", "--out", "b")[2]
    monkeypatch.setitem(sys.modules, "sigmf", None)
    assert 'pip install ".[sdr]"' in cli("export", "--out", "b")[2]
    assert not (tmp_path / "b").exists()


def test_two_channels_come_back_exactly(tmp_path):
    sent = np.random.default_rng(0).normal(size=(2, 20)).astype("f4").view("c8")
    sigmf_files.write(tmp_path / "a", sigmf_files.Recording(sent, 1e6), "", {})
    np.testing.assert_array_equal(sigmf_files.read(tmp_path / "a.sigmf-meta").samples, sent)


@pytest.mark.parametrize(
    ("headers", "offset", "channels"),
    [((16, 16, 16), 0, 1), ((0, 5, 2), 0, 1), ((12, 0, 0), 1000, 1), ((4, 8, 4), 0, 2)],
)
def test_the_captures_headers_are_skipped(headers, offset, channels, tmp_path):
    stored = np.arange(60 * channels, dtype="<i2").reshape(3, 10, channels, 2)
    parts = (b"\x7f" * size + part.tobytes() for size, part in zip(headers, stored, strict=True))
    (tmp_path / "a.dat").write_bytes(b"".join(parts) + b"end")
    entries = {"datatype": "ci16_le", "version": "1.2.0", "dataset": "a.dat", "offset": offset}
    entries |= {"trailing_bytes": 3, "num_channels": channels}
    captures = [
        {"core:sample_start": offset + 10 * n, "core:header_bytes": size}
        for n, size in enumerate(headers)
    ]
    meta = {"global": {f"core:{k}": v for k, v in entries.items()}, "captures": captures}
    (tmp_path / "a.sigmf-meta").write_text(json.dumps(meta | {"annotations": []}))
    found = sigmf_files.read(tmp_path / "a.sigmf-meta").samples
    np.testing.assert_array_equal(found.T * 2**15, stored.reshape(30, channels, 2) @ [1, 1j])


def test_a_rate_is_honoured_or_refused(folder, cli, tmp_path):
    path, meta = folder[0], folder[0] / "received.sigmf-meta"
    samples(path / "received").tofile("a.cfile")
    assert cli("decode", path, "a.cfile", "--rate", RATE) == cli("decode", path, meta)
    for arguments, cause in [
        (["a.cfile"], "a.cfile: .* --rate"),
        (["b.cfile", "--rate=1e6"], "b.cfile: is missing"),
        (["a.cfile", "--rate=61.44"], "a.cfile: its sample rate is 61.44 Hz"),
        (["a.cfile", "--rate=nan"], "--rate nan"),
        ([meta, "--rate=20e6"], "--rate 20000000: .* states 61440000"),
    ]:
        status, _, error = cli("decode", path, *arguments)
        assert status == 2 and re.search(cause, error)


def test_an_export_of_format_2_keeps_its_transform_precoding(tmp_path, monkeypatch):
    waveform = {"name": "nr", "channel_mhz": 5, "oversampling": 1, "transform_precoding": True}
    with monkeypatch.context() as then:
        then.setattr(NewRadio, "spread", DftSpread.spread)
        then.setattr(NewRadio, "despread", DftSpread.despread)
        then.setattr("otaflsim.experiments.recordings.export.EXPORT_FORMAT", 2)
        simulated = exported(tmp_path, waveform=waveform, channel="constant")
    found = decode(tmp_path, tmp_path / "received.sigmf-meta")
    assert found.nmse == pytest.approx(simulated.nmse, rel=0.02) and not found.approximate


def test_sigmf_s_own_example_reads(real_data):
    logo = sigmf_files.read(real_data / "sigmf" / "sigmf_logo.sigmf-meta")
    assert (logo.samples.shape, logo.sample_rate) == ((2, 288_000), 48_000)


def test_cells_that_share_the_band_interfere_in_an_export(tmp_path):
    def error(band):
        table = {"link": {"cell": {}, "snr_db": 60}, "data": {"clients": 4}}
        table["protocol"] = {"name": "hierarchical", "cells": 2, "band": band}
        return export(Config.parse(table), tmp_path / band, gradients=False).simulated.nmse

    shared = error("shared")
    assert shared > error("turns")
    decoded = decode(tmp_path / "shared", tmp_path / "shared" / "received.sigmf-meta")
    assert decoded.nmse == pytest.approx(shared, rel=0.2)
