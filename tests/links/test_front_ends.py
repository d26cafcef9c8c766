import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from otaflsim import InputError, SimulationWarning, make_link
from otaflsim.core.keys import Key
from otaflsim.frontends import FRONT_ENDS, Burst, FrontEnd
from otaflsim.frontends.adc import least_mse_step
from otaflsim.links import held
from otaflsim.theory import hardware
from otaflsim.waveforms import BANKS


def gaussian(*shape):
    return torch.randn(shape, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))


def through(table, samples, rate=1.0, amplitude=1.0):
    keys = [Key(0).child(row) for row in range(len(samples))]
    burst = Burst(rate, torch.tensor(amplitude, dtype=torch.float64), "transmitter", Key(0), keys)
    return FRONT_ENDS.build(table)(samples, burst, keys)


def radio(**keys):
    return make_link({"channel": "constant", "snr_db": 300, "interleave": True, **keys})


@pytest.mark.parametrize(
    ("backoff_db", "gain", "power", "evm", "aclr_db"),
    [(3, 0.8495, 0.7356, 11.3, 25.8), (6, 0.9377, 0.8834, 5.7, 31.9), (9, 0.9796, 0.9603, 2.2, 40)],
)
def test_rapp_on_gaussian_ofdm(backoff_db, gain, power, evm, aclr_db):
    orders = hardware.rapp_orders(backoff_db, 2)
    assert (math.sqrt(orders[0]), orders.sum()) == pytest.approx((gain, power), abs=1e-4)

    frame = BANKS.build({"block": 612, "guard": 412 / 1024}).frame()
    sent = gaussian(1000, 612)
    table, rms = {"name": "rapp", "backoff_db": backoff_db}, math.sqrt(612 / 4096)
    output = through(table, frame.synthesise(sent), amplitude=rms)
    heard = frame.matched_filter(output, 612)
    found = float((heard * sent.conj()).sum().real / sent.abs().square().sum())
    assert found == pytest.approx(gain, abs=1e-3)
    assert 100 * (heard / found - sent).abs().square().mean().sqrt() == pytest.approx(evm, abs=0.15)
    spectrum, khz = torch.fft.fft(output).abs().square().sum(0), np.fft.fftfreq(4096, 1 / 4096) * 30
    own, adjacent = (spectrum[abs(khz - middle) <= 19_095 / 2].sum() for middle in (0, 20e3))
    assert 10 * (own / adjacent).log10() == pytest.approx(aclr_db, abs=0.2)


@given(st.floats(-20, 20), st.floats(1, 1000), st.sampled_from([1e-20, 1.0, 1e20]))
def test_rapp_follows_its_curve_at_any_size_and_has_a_gradient(backoff_db, p, size):
    samples = (gaussian(1, 50) * torch.linspace(0, 30, 50)).to(torch.complex64).requires_grad_()
    table = {"name": "rapp", "backoff_db": backoff_db, "smoothness": p}
    output = through(table, samples * size, amplitude=size) / size
    wanted = hardware.rapp(samples.detach().abs().double().numpy(), backoff_db, p)
    np.testing.assert_allclose(output.detach(), wanted * samples.detach().sgn().numpy(), rtol=1e-4)
    assert torch.autograd.grad(output.real.sum(), samples)[0].isfinite().all()


def test_phase_noise_loses_coherence_and_leaks_as_a_wiener_process_does(assert_mean):
    carriers = through(
        {"name": "phase-noise", "linewidth_hz": 0.01},
        torch.ones(4000, 64, dtype=torch.complex128),
        rate=64,
    )
    assert_mean(
        1 - (carriers[:, 63] * carriers[:, 0].conj()).real, -math.expm1(-math.pi * 0.01 * 63 / 64)
    )
    assert_mean(1 - carriers.mean(1).abs().square(), 0.01047)
    assert (
        abs(np.corrcoef(carriers[::2, -1].angle(), carriers[1::2, -1].angle())[0, 1])
        < 4 / 2000**0.5
    )


def test_the_antennas_share_one_oscillator():
    link = radio(scheme="blind", antennas=2, receiver={"phase-noise": {"linewidth_hz": 1e4}})
    with pytest.warns(SimulationWarning, match=r"receiver.phase-noise: turns .*shorten the blocks"):
        signals = link.aggregate(gaussian(3, 99).real, capture=True).signals
    first, second = signals.output / signals.rx
    torch.testing.assert_close(first, second)
    assert first.angle().std() > 0.1


def test_iq_imbalance_leaks_each_bin_into_its_mirror():
    tone = torch.exp(2j * math.pi * 5 * torch.arange(64, dtype=torch.float64) / 64)[None]
    power = torch.fft.fft(through("iq", tone))[0].abs().square()
    assert 10 * (power[5] / power[-5]).log10() == pytest.approx(28.20, abs=0.005)
    assert power[[5, -5]].sum() == pytest.approx(power.sum())


@pytest.mark.parametrize(
    ("bits", "step", "error"),
    [
        (1, 1.596, 0.3634),
        (2, 0.996, 0.1188),
        (3, 0.586, 0.0374),
        (4, 0.335, 0.0115),
        (5, 0.188, 0.0035),
    ],
)
def test_the_converter_has_max_s_step_and_error(bits, step, error, assert_mean):
    assert least_mse_step(bits) == pytest.approx(step, abs=5e-4)
    assert hardware.quantiser_error(bits, step) == pytest.approx(error, abs=5e-5)
    samples = 7 * gaussian(1, 100_000)
    output = through({"name": "adc", "bits": bits}, samples)
    assert len(output.real.unique()) == 2**bits
    assert_mean((output - samples).abs().square() / 49, error)
    assert_mean((output * samples.conj()).real / 49, 1 - error)


def test_every_width_of_converter_has_its_best_step():
    for bits in range(1, 17):
        best, *others = (
            hardware.quantiser_error(bits, least_mse_step(bits) * k) for k in (1, 0.95, 1.05)
        )
        assert best < min(others)


def test_the_back_off_counts_from_the_budget_so_only_the_loud_are_distorted():
    rows = gaussian(2, 20_480).real * torch.tensor([[0.05], [1.0]])
    clean, driven = (
        radio(transmitter=table).aggregate(rows, capture=True)
        for table in (False, {"rapp": {"backoff_db": 3}})
    )
    kept = driven.signals.tx.abs().square().sum(1) / clean.signals.tx.abs().square().sum(1)
    assert kept.tolist() == pytest.approx([1, 0.7356], abs=0.005)
    assert driven.energy / clean.energy == pytest.approx(0.7356, abs=0.01)


def test_inverting_a_fade_saturates_the_amplifier():
    keys = {"scheme": "inversion", "threshold": 0.01, "channel": "rayleigh"}
    clean, driven = (
        radio(transmitter=table, **keys).aggregate(gaussian(40, 4096).real, capture=True).signals
        for table in (False, "rapp")
    )
    kept = driven.tx.abs().square().sum(1) / clean.tx.abs().square().sum(1)
    by_power = kept[clean.precoder.abs()[:, 0].argsort()].nan_to_num(1)
    drive = clean.precoder.abs()[:, 0].sort().values.square()
    # Rapp's curve keeps 1 − (drive/A²)²·E|x|⁶/2 of a weak signal's power, with A² = 4.
    # E|x|⁶ is 6, and its estimate from 2,048 symbols has a standard error of 0.6.
    weak = drive < 0.25
    assert weak.sum() >= 5 and (by_power[weak] > 1 - 4.2 * (drive[weak] / 4) ** 2).all()
    assert by_power[-1] < 0.6


def test_interleaving_wins_back_what_clipping_takes_from_structured_uploads():
    rows = gaussian(1, 8192).real * torch.where(torch.arange(8192) < 400, 1, 0.01)
    in_order = radio(impairments={"clip_db": 6}, interleave=False)
    assert in_order.aggregate(rows).nmse > 0.01
    assert radio(impairments={"clip_db": 6}).aggregate(rows).nmse < 0.003


def test_the_interleaver_is_a_shared_signed_permutation_that_is_new_each_round():
    rows, link = torch.arange(1.0, 65).double().expand(2, -1), radio(waveform={"block": 32})
    orders = []
    for round in range(2):
        reception = link.aggregate(rows, round=round, capture=True)
        torch.testing.assert_close(reception.estimate, rows[0])
        signals = reception.signals
        one, other = torch.view_as_real(
            signals.frame.matched_filter(signals.tx, 32) / signals.precoder
        )
        torch.testing.assert_close(one, other)
        torch.testing.assert_close(one.abs().flatten().sort().values, rows[0])
        assert 10 < (one < 0).sum() < 54
        orders.append(one.abs())
    assert not torch.allclose(*orders)


def test_uploads_that_wait_on_disk_give_the_same_round(monkeypatch, updates):
    link, rows = radio(transmitter="rapp", snr_db=10), updates(6)
    whole = link.aggregate(rows)
    monkeypatch.setattr(held, "HELD_BYTES", 2 * rows[0].nbytes)
    uplink = link.open(Key(0), range(6), 75, round=0, population=6)
    for chunk in ([5, 4], [3], [2, 1, 0]):
        reused = rows[chunk]
        uplink.add(chunk, reused)
        reused.zero_()
    torch.testing.assert_close(uplink.close().estimate, whole.estimate)


def test_a_fixed_scale_drives_the_amplifier_as_the_same_largest_one_does(updates):
    rows = updates()
    fixed = radio(transmitter="rapp", scaling=float(rows.square().mean(1).sqrt().max()))
    torch.testing.assert_close(
        fixed.aggregate(rows).estimate, radio(transmitter="rapp").aggregate(rows).estimate
    )


def test_gradients_pass_the_transmitter(updates):
    stages = {"rapp": {"backoff_db": 0}, "iq": {}, "phase-noise": {}}
    link = radio(transmitter=stages, waveform={"block": 4}, snr_db=20, pilots={})
    assert torch.autograd.gradcheck(
        lambda rows: link.aggregate(rows).estimate, updates(2, 7).requires_grad_()
    )


class Gain(FrontEnd):
    linear = True
    reads_amplitude = False

    def __call__(self, samples, burst, keys):
        gains = [1 + key.numpy().random() for key in burst.devices]
        return samples * torch.tensor(gains)[:, None]


def test_a_device_s_own_fault_lasts_the_run_and_pilots_learn_it(updates):
    rows = updates(1)
    keys = {"scheme": "inversion", "transmitter": {"mine": Gain()}}
    first, later = (radio(**keys).aggregate(rows, round=round) for round in (0, 7))
    assert first.nmse == pytest.approx(later.nmse) and first.nmse > 1e-3
    assert radio(**keys, pilots={}).aggregate(rows).nmse < 1e-20


def test_the_order_of_the_stages_is_physical_and_not_the_table_s(updates):
    stages = {"rapp": {"backoff_db": 0}, "iq": {"gain_db": 3}}
    clean = radio().aggregate(updates(1), capture=True).signals
    rms = clean.scale / 2
    wanted = through({"name": "iq", "gain_db": 3}, clean.tx)
    wanted = through({"name": "rapp", "backoff_db": 0}, wanted, amplitude=rms)
    found = radio(transmitter=stages).aggregate(updates(1), capture=True).signals.tx
    torch.testing.assert_close(found, wanted)


class InPlace(FrontEnd):
    factor: float = 2

    def __call__(self, samples, burst, keys):
        return samples.mul_(self.factor or math.nan)


def test_a_stage_that_works_in_place_is_charged_for_its_output():
    rows = gaussian(1, 2048).real
    plain, doubled = (radio(transmitter=t).aggregate(rows) for t in (False, {"mine": InPlace()}))
    assert (doubled.energy - plain.energy) * 15.36e6 == pytest.approx(3 * 1024)


class Forgetful(FrontEnd):
    def __call__(self, samples):
        return samples


class Real(FrontEnd):
    def __call__(self, samples, burst, keys):
        return samples.real


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"transmitter": {"rap": {}}}, "link.transmitter.rap: unknown.*'rapp'"),
        ({"transmitter": {"adc": {}}}, "link.transmitter.adc: .* move it to link.receiver"),
        ({"receiver": {"rapp": {}}}, "link.receiver.rapp: .* move it to link.transmitter"),
        ({"transmitter": {"phase-noise": {"linewidth": 1}}}, "phase-noise.linewidth: not a key"),
        ({"transmitter": {"rapp": {"smoothness": 0}}}, "link.transmitter.rapp.smoothness: should"),
        ({"transmitter": {"rapp": 6}}, "link.transmitter.rapp: expected the name .* or a table"),
        ({"transmitter": ["rapp"]}, "link.transmitter: .*table"),
        ({"transmitter": "mine.py:Amp"}, "give it as a name"),
        ({"transmitter": "iq", "fidelity": "symbol"}, "transmitter.iq: symbol fidelity cannot"),
        ({"transmitter": "iq", "privacy": {}}, "transmitter.iq: .*privacy"),
        ({"transmitter": {"mine": Real()}}, "link.transmitter.mine: .*complex tensor"),
        ({"transmitter": {"mine": InPlace(factor=0)}}, "link.transmitter.mine: gave NaN"),
        ({"transmitter": {"mine": Forgetful()}}, "link.transmitter.mine: .*__call__"),
        ({"transmitter": {"name": "rapp"}}, "name cannot be a key"),
        ({"scheme": "digital"}, "link.interleave: .*over-the-air"),
    ],
)
def test_refusals_name_the_key(keys, message, updates):
    with pytest.raises(InputError, match=message):
        radio(**keys).aggregate(updates())
