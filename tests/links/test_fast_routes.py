"""The quick routes of arrays, transmitters and pilots, each against its plain twin."""

import os
import shutil

import numpy as np
import pytest
import torch

from otaflsim import make_link
from otaflsim.core import native
from otaflsim.core.keys import Key
from otaflsim.links import mixers, senders
from otaflsim.links.radio.estimators import pilots
from otaflsim.links.radio.hardware import Devices
from otaflsim.links.schemes import beam_search
from otaflsim.links.schemes.beam_search import max_min_beam

pytestmark = pytest.mark.filterwarnings("ignore::otaflsim.SimulationWarning")
needs_compiler = pytest.mark.skipif(
    not shutil.which(os.environ.get("CC", "cc")), reason="needs a C compiler"
)
ECHOES = {"name": "multipath", "taps": 5}
CFO = {"impairments": {"cfo": 0.02}}
AMPLIFIED = CFO | {"transmitter": {"rapp": {"backoff_db": 0}}}


def channels(*shape):
    return torch.randn(*shape, dtype=torch.complex128, generator=Key(sum(shape)).torch())


def weakest_db(response, beam):
    return 20 * (response * beam.unsqueeze(-3)).sum(-2).abs().amin(-2).log10()


@needs_compiler
@pytest.mark.parametrize("shape", [(1, 9, 4, 37), (3, 20, 16, 7), (19, 5, 3, 1)])
@pytest.mark.parametrize("spread_db", [0, 250])
def test_the_beam_kernel_takes_the_steps_of_torch(shape, spread_db):
    gains = torch.logspace(0, -0.3, shape[1], dtype=torch.float64) * 10 ** (-spread_db / 20)
    gains[0], gains[1] = 1, 0  # one client may be far stronger than the rest, and one is blocked
    response = channels(*shape) * gains[:, None, None]
    response[0, ..., 0] = 0
    expected = beam_search._in_torch(response, 5)
    torch.testing.assert_close(max_min_beam(response, 5), expected, rtol=0, atol=1e-3)


@needs_compiler
def test_the_beam_kernel_ends_as_high_as_torch():
    response = channels(1, 30, 8, 200)
    beams = max_min_beam(response, 100), beam_search._in_torch(response, 100)
    own, theirs = (weakest_db(response, beam) for beam in beams)
    assert (own - theirs).mean().abs() < 0.01
    assert (own - weakest_db(response, max_min_beam(response, 1))).mean() > 6


@needs_compiler
def test_a_beam_does_not_depend_on_what_is_searched_with_it():
    response = channels(3, 12, 4, 11)
    alone = max_min_beam(response[2, ..., 5:7], 100)
    assert torch.equal(alone, max_min_beam(response, 100)[2, :, 5:7])


def test_the_beams_do_not_depend_on_the_order_of_the_clients(updates):
    link = make_link({"scheme": "beamforming", "channel": ECHOES, "snr_db": 0})
    rows, order = updates(8, 301), [5, 2, 7, 0, 1, 6, 3, 4]
    shuffled = link.aggregate(rows[order], clients=order)
    torch.testing.assert_close(shuffled.estimate, link.aggregate(rows).estimate, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"fidelity": "symbol"},
        {"scheme": "blind"},
        {"pilots": {"every": 2}, "impairments": {"timing": 1.5, "phase": 0.3}},
        {"impairments": {"interference": {}}},
        {"neighbours": {"cells": 1}, "cell": {}},
    ],
    ids=str,
)
def test_combining_first_gives_what_mixing_at_each_antenna_does(keys, updates, monkeypatch):
    table = {"scheme": "beamforming", "antennas": 3, "channel": ECHOES, "waveform": {"block": 32}}
    link, rows = make_link(table | keys), updates(5, 301).requires_grad_()

    def outcome():
        reception = link.aggregate(rows)
        (slope,) = torch.autograd.grad(reception.estimate.square().sum(), rows)
        return reception.estimate, slope, reception.energy, dict(reception.extras)

    quick, made = outcome(), []
    monkeypatch.setattr(
        senders, "CombiningMixer", lambda *given: made.append(1) or mixers.BinMixer(*given[:-1])
    )
    torch.testing.assert_close(quick, outcome(), rtol=1e-9, atol=1e-12)
    assert made == [1]


@needs_compiler
@pytest.mark.parametrize(
    ("keys", "size", "scale"),
    [
        (AMPLIFIED | {"waveform": {"name": "nr", "channel_mhz": 5}, "channel": ECHOES}, 9001, 1),
        (AMPLIFIED | {"waveform": {"block": 37, "oversampling": 3}, "channel": ECHOES}, 301, 1e-22),
        (AMPLIFIED | {"waveform": {"block": 5, "prefix": 12}, "pilots": {"every": 3}}, 75, 1e17),
        (AMPLIFIED | {"channel": ECHOES, "scheme": "blind", "antennas": 2}, 140_001, 1),
        ({"transmitter": {"rapp": {"backoff_db": -100}}, "scaling": 1e-3, "snr_db": 200}, 75, 1e3),
        (CFO | {"waveform": {"name": "rrc", "block": 20, "oversampling": 1}}, 301, 1),
        ({"waveform": {"block": 16, "prefix": 1}, "channel": {"name": "tdl"}}, 301, 1),
    ],
    ids=str,
)
@pytest.mark.usefixtures("rough")
def test_the_transmitter_kernel_sends_what_the_stages_do(keys, size, scale, updates, monkeypatch):
    link, rows = make_link(keys), updates(4, size, torch.float32) * scale
    rows[2] = 0
    plain = link.aggregate(rows, capture=True)
    monkeypatch.delattr(mixers.SampleMixer, "_radiate")
    quick = link.aggregate(rows)
    tolerance = 1e-5 * float(plain.estimate.abs().max())
    torch.testing.assert_close(quick.estimate, plain.estimate, rtol=0, atol=tolerance)
    assert quick.energy == pytest.approx(plain.energy, rel=1e-5, abs=0)


@needs_compiler
def test_the_transmitter_kernel_takes_a_batch_of_rounds(updates):
    link, rows = make_link(AMPLIFIED | {"channel": ECHOES}), updates(4, 75, torch.float32)
    plain = [link.aggregate(rows, round=round, capture=True) for round in range(3)]
    expected = [(each.mse, each.energy) for each in plain]
    np.testing.assert_allclose(link.simulate(rows, rounds=3)[["mse", "energy"]], expected, 1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"transmitter": {"rapp": {"smoothness": 3}}},
        {"transmitter": {"rapp": {}, "iq": {}}},
        {"impairments": {"clip_db": 3}},
        {"impairments": {"cfo": 0.01, "timing": 1.5}},
    ],
    ids=str,
)
def test_other_transmitters_keep_their_stages(keys, updates):
    link, rows = make_link(keys), updates(4, 301, torch.float32)
    expected = link.aggregate(rows, capture=True).estimate
    torch.testing.assert_close(link.aggregate(rows).estimate, expected)


def test_without_a_compiler_torch_does_the_work_and_says_so_once(updates, monkeypatch, capsys):
    link = make_link(AMPLIFIED | {"scheme": "beamforming", "antennas": 2, "iterations": 3})
    rows = updates(4, 75, torch.float32)
    expected, _ = link.aggregate(rows).estimate, capsys.readouterr()
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "_load", native._load.__wrapped__)
    monkeypatch.setattr(native, "_reported", set())
    for _ in range(2):
        torch.testing.assert_close(link.aggregate(rows).estimate, expected, rtol=0, atol=1e-4)
    notes = capsys.readouterr().err
    assert notes.count("beam search kernel") == notes.count("transmitter kernel") == 1


@pytest.mark.parametrize(
    ("keys", "made"),
    [
        ({}, 1),
        ({"impairments": {"cfo": 0.02, "timing": 1.5, "phase": 1.0, "clip_db": 1}}, 1),
        ({"scheme": "blind", "antennas": 2, "receiver": {"adc": {}}}, 1),
        ({"transmitter": {"phase-noise": {}}}, 3),
        ({"channel": {"name": "tdl", "speed_mps": 30}}, 3),
    ],
    ids=str,
)
@pytest.mark.usefixtures("rough")
def test_a_pilot_is_made_once_only_where_it_repeats(keys, made, updates, monkeypatch):
    table = {"channel": ECHOES, "waveform": {"block": 32}, "pilots": {"every": 2}}
    link, rows, starts = make_link(AMPLIFIED | table | keys), updates(4, 330), []
    radiate = Devices.radiate

    def counted(self, bins, rows, emission):
        starts.append(emission.start)
        return radiate(self, bins, rows, emission)

    monkeypatch.setattr(Devices, "radiate", counted)
    quick = link.aggregate(rows).estimate
    assert np.count_nonzero(starts) == made
    monkeypatch.setattr(pilots, "_KEPT", 0)
    torch.testing.assert_close(quick, link.aggregate(rows).estimate, rtol=0, atol=1e-9)


def test_a_pilots_noise_is_the_same_on_bins_as_on_samples(updates, monkeypatch, assert_mean):
    keys = {"channel": ECHOES, "waveform": {"block": 32, "guard": 0.3}, "snr_db": 0}
    link, rows = make_link(keys | {"pilots": {"uses": 1}}), updates(4, 64)
    quick = link.simulate(rows, rounds=1000)["mse"]
    monkeypatch.setattr(pilots, "_stays_on_bins", lambda sounding: False)
    plain = link.simulate(rows, rounds=1000)["mse"]
    assert (quick != plain).all()
    assert_mean(quick - plain, 0)
