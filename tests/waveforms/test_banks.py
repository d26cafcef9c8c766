import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from otaflsim.waveforms import BANKS

EXAMPLE = Path(__file__).parents[2] / "waveforms" / "custom_bank.py"
ANY_BLOCK = [name for name in BANKS.builtin if name != "nr"]  # test_nr.py has that one
each_bank = pytest.mark.parametrize(
    "name", [*ANY_BLOCK, f"{EXAMPLE}:Otfs"], ids=lambda name: name.split(":")[-1]
)


def waveforms(name, block=32, oversampling=1, **keys):
    """Row i is the waveform of symbol i."""
    frame = BANKS.build(
        {"name": name, "block": block, "oversampling": oversampling, **keys}
    ).frame()
    return frame.synthesise(torch.eye(block, dtype=torch.complex128)).numpy()


def symbols(*shape):
    return torch.randn(shape, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))


@each_bank
@pytest.mark.parametrize("oversampling", [1, 4])
def test_waveforms_are_orthonormal(name, oversampling):
    bank = waveforms(name, 128, oversampling)
    np.testing.assert_allclose(bank @ bank.conj().T, np.eye(128), atol=1e-12)


@each_bank
def test_matched_filters_correlate_with_the_waveforms(name):
    frame = BANKS.build({"name": name, "block": 32}).frame()
    bank = waveforms(name, 32, 4)
    anything = symbols(bank.shape[1])
    np.testing.assert_allclose(
        frame.matched_filter(anything, 32), bank.conj() @ anything.numpy(), atol=1e-12
    )


@given(
    name=st.sampled_from(ANY_BLOCK),
    block=st.integers(1, 40),
    oversampling=st.integers(1, 3),
    early=st.integers(0, 50),
    late=st.integers(0, 50),
    count=st.integers(1, 100),
)
def test_any_count_comes_back(name, block, oversampling, early, late, count):
    block = 2 ** (block % 6) if name == "walsh" else block
    frame = BANKS.build({"name": name, "block": block, "oversampling": oversampling}).frame(
        early, late
    )
    sent = symbols(2, count)
    samples = frame.synthesise(sent)
    assert samples.shape == (2, math.ceil(count / block) * frame.length * oversampling)
    torch.testing.assert_close(frame.matched_filter(samples, count), sent)


@given(st.sampled_from(ANY_BLOCK), st.integers(1, 40), st.integers(1, 3))
def test_any_bank_is_orthonormal_and_matched(name, block, oversampling):
    block = 2 ** (block % 6) if name == "walsh" else block
    bank = waveforms(name, block, oversampling)
    np.testing.assert_allclose(bank @ bank.conj().T, np.eye(block), atol=1e-12)
    frame = BANKS.build({"name": name, "block": block, "oversampling": oversampling}).frame()
    anything = symbols(bank.shape[1])
    filtered = frame.matched_filter(anything, block)
    np.testing.assert_allclose(filtered, bank.conj() @ anything.numpy(), atol=1e-12)


@given(st.sampled_from(ANY_BLOCK), st.integers(2, 5), st.floats(0.2, 0.9), st.integers(0, 9))
def test_a_guard_leaves_that_share_of_the_band_empty(name, order, guard, late):
    frame = BANKS.build({"name": name, "block": 2**order, "guard": guard}).frame(0, late)
    assert abs(frame.guard - guard * frame.size) <= 0.5
    sent = symbols(frame.symbols)
    samples = frame.synthesise(sent)
    torch.testing.assert_close(frame.matched_filter(samples, len(sent)), sent)
    power = np.abs(np.fft.fft(samples[4 * late :], norm="ortho")) ** 2
    inside = np.abs(np.fft.fftfreq(len(power), 1 / len(power))) <= frame.bins / 2
    assert power[inside].sum() == pytest.approx(float(sent.abs().square().sum()))


@pytest.mark.parametrize(("name", "qpsk_db"), [("ofdm", 10.5), ("dft-s-ofdm", 7.3)])
def test_a_dft_lowers_the_peaks_of_votes_and_not_of_gaussian_symbols(name, qpsk_db):
    frame, gaussian = BANKS.build({"name": name, "block": 300}).frame(), symbols(4000, 300)
    qpsk = torch.complex(gaussian.real.sign(), gaussian.imag.sign())
    for sent, expected in ((qpsk, qpsk_db), (gaussian, 10.5)):
        power = frame.synthesise(sent).abs().square()
        papr_db = 10 * (power.amax(1) / power.mean()).quantile(0.99).log10()
        assert papr_db == pytest.approx(expected, abs=0.25)  # four errors of that quantile


def test_ofdm_is_the_exponentials_at_any_instant():
    instants, subcarriers = np.arange(32 * 3) / 3, np.arange(-16, 16)
    expected = np.exp(2j * np.pi * np.outer(subcarriers, instants) / 32) / math.sqrt(96)
    np.testing.assert_allclose(waveforms("ofdm", 32, 3), expected, atol=1e-12)


@pytest.mark.parametrize("block", [32, 15])
def test_cosine_is_the_dct(block):
    expected = scipy.fft.idct(np.eye(block), norm="ortho")
    np.testing.assert_allclose(waveforms("cosine", block), expected, atol=1e-12)


def test_walsh_is_the_hadamard_matrix():
    expected = scipy.linalg.hadamard(32) / math.sqrt(32)
    np.testing.assert_allclose(waveforms("walsh"), expected, atol=1e-12)


def test_chirp_is_the_fresnel_matrix():
    lag = np.subtract.outer(np.arange(32), np.arange(32))
    expected = np.exp(1j * np.pi * (lag**2 / 32 - 1 / 4)) / math.sqrt(32)
    np.testing.assert_allclose(waveforms("chirp"), expected, atol=1e-12)


def test_rrc_is_the_textbook_pulse():
    pulse, beta = waveforms("rrc", 1024, 4, rolloff=0.25)[0], 0.25
    t = np.array([1, 2, 3, 4, 6, 7, 12, 23]) / 5  # 5 samples to a symbol
    shape = np.sin(np.pi * t * (1 - beta)) + 4 * beta * t * np.cos(np.pi * t * (1 + beta))
    expected = shape / (np.pi * t * (1 - (4 * beta * t) ** 2)) / math.sqrt(5)
    np.testing.assert_allclose(pulse[(5 * t).round().astype(int)], expected, atol=1e-6)


@given(rolloff=st.floats(0, 1), block=st.integers(1, 33))
def test_rrc_is_orthonormal_at_any_rolloff(rolloff, block):
    bank = waveforms("rrc", block, rolloff=rolloff)
    np.testing.assert_allclose(bank @ bank.conj().T, np.eye(block), atol=1e-10)


def test_the_block_grows_to_hold_the_prefix():
    assert BANKS.build("ofdm").frame(6, 20).symbols == 1024
    frame = BANKS.build("ofdm").frame(6, 300)
    assert (frame.symbols, frame.prefix) == (2048, 306)


@each_bank
def test_work_stays_on_the_symbols_device(name):
    frame = BANKS.build(name).frame(2, 3)
    sent = torch.empty(3, 1500, dtype=torch.complex64, device="meta")
    received = frame.matched_filter(frame.synthesise(sent), 1500)
    assert (received.device, received.dtype) == (sent.device, sent.dtype)


def test_otfs_shifts_the_grid_by_a_path_s_delay_and_doppler():
    bank = BANKS.build({"name": f"{EXAMPLE}:Otfs", "block": 128, "oversampling": 1})
    frame, sent, dopplers = bank.frame(), symbols(128), bank.dopplers
    through = frame.synthesise(sent).roll(3) * torch.exp(2j * math.pi * 2 * torch.arange(128) / 128)
    heard = frame.matched_filter(through, 128).abs().reshape(dopplers, -1)
    shifted = sent.abs().reshape(dopplers, -1).roll((2, 3), (0, 1))
    torch.testing.assert_close(heard, shifted, atol=1e-5, rtol=0)


def test_walsh_refuses_other_lengths():
    with pytest.raises(ValidationError, match="power of two, such as 128"):
        BANKS.build({"name": "walsh", "block": 100})


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-25
