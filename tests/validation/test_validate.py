import math
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

from otaflsim.channels import flat
from otaflsim.core.draws import Draws
from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.links import SCHEMES, Plan, Scheme, awgn, mixers
from otaflsim.links.radio import impairments
from otaflsim.links.radio.noise import Noise
from otaflsim.links.schemes.analog import Analog
from otaflsim.validation import bank, chain, checks, fading, gain, noise, validate
from otaflsim.validation.impairments import check_impairments
from otaflsim.waveforms.ofdm import Ofdm

ROOT = Path(__file__).parents[2]
RNG = np.random.default_rng(0)
UPDATES = 0.01 * (RNG.normal(size=(16, 601)) + RNG.normal(size=601))
MULTIPATH = f"{ROOT}/channels/custom_channel.py:Exponential"
IMPAIRED = {"csi_error": 0.1, "timing": 2.5, "cfo": 0.1, "phase": 0.2, "clip_db": 3}


def failures(link):
    report = validate(link, updates=UPDATES)
    failed = set(report.table.loc[report.table["result"] == "FAIL", "check"])
    assert report.passed == (not failed)
    assert str(report).count("FAIL") == len(failed)
    return failed


@pytest.mark.parametrize("scheme", SCHEMES.builtin)
def test_every_scheme_passes(scheme):
    antennas = {"antennas": 2} if scheme in ("blind", "beamforming") else {}
    assert not failures({"scheme": scheme, **antennas})


@pytest.mark.parametrize(
    "link",
    [
        {"waveform": "cosine", "channel": "rician", "snr_db": 0, "fidelity": "symbol"},
        {"waveform": "walsh", "channel": "constant", "sigma_g": 0},
        {"waveform": "chirp", "channel": {"name": MULTIPATH, "path_loss": True}},
        {"waveform": "rrc", "channel": MULTIPATH, "impairments": {**IMPAIRED, "interference": {}}},
        {"waveform": f"{ROOT}/waveforms/custom_bank.py:Otfs", "channel": {"correlation": 1}},
        {"scheme": "inversion", "threshold": 1, "privacy": {}, "median_clip": 0.01},
        {"scheme": "digital", "rate": 2, "bits": 16, "downlink": {"snr_db": 5}},
        {"scheme": "digital", "pilots": {"uses": 1}, "ris": {}, "bits": 2, "threshold": 0},
        {"scheme": "digital", "coding": "nr", "pilots": {}, "cell": {}, "neighbours": {}},
    ],
)
def test_banks_channels_and_impairments_pass(link):
    assert not failures(link)


def test_doppler_passes_and_has_no_fast_path():
    report = validate({"channel": {"name": "tdl", "speed_mps": 100}}, updates=UPDATES)
    assert report.passed
    assert report.table.set_index("check").loc["Fast path", "result"] == "does not apply"


def test_a_short_prefix_is_simulated_correctly_and_warned_of_once():
    with pytest.warns(SimulationWarning, match="blocks interfere") as caught:
        assert not failures({"channel": MULTIPATH, "waveform": {"prefix": 1}})
    assert len(caught) == 1


def test_a_bank_that_is_not_orthogonal_fails(results):
    class Leaky(Ofdm):
        def spread(self, symbols):
            return symbols + 0.01 * symbols.roll(1, -1)

    found = results(bank.check_bank, {"waveform": Leaky()})
    assert all(
        found[name] == "FAIL" for name in ("Gram matrix", "Inner products", "Matched filter")
    )


def test_one_faulty_waveform_late_in_the_block_fails(results):
    class Loud(Ofdm):
        def spread(self, symbols):
            return torch.cat([symbols[..., :-1], 1.1 * symbols[..., -1:]], -1)

    assert results(bank.check_bank, {"waveform": Loud()})["Inner products"] == "FAIL"


@pytest.fixture
def spoil_noise(monkeypatch):
    true = Draws.noise
    # Spoilt noise must not stay in the cache, where later tests would find it.
    monkeypatch.setattr(awgn, "_noise", awgn._noise.__wrapped__)
    return lambda fault: monkeypatch.setattr(Draws, "noise", lambda *args: fault(true(*args)))


@pytest.mark.parametrize("decibels", [3, -3, 0.5])
@pytest.mark.parametrize("link", [{}, {"scheme": "obda", "channel": MULTIPATH}])
def test_noise_of_the_wrong_power_fails(results, spoil_noise, link, decibels):
    spoil_noise(lambda z: z * 10 ** (decibels / 20))
    assert results(noise.check_noise, link)["Noise on the samples"] == "FAIL"


def test_wrong_noise_at_symbol_fidelity_alone_fails(monkeypatch):
    true = Noise.draw

    def louder_on_bins(self, draws, frame, like):
        return true(self, draws, frame, like) * (math.sqrt(2) if like.ndim == 3 else 1)

    monkeypatch.setattr(Noise, "draw", louder_on_bins)
    failed = failures({"fidelity": "symbol"})
    assert "Noise in the estimate" in failed
    assert any(name.startswith("MSE") for name in failed)


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        ("White noise", lambda z: (z + 0.2 * z.roll(3, -1)) / math.sqrt(1.04)),
        ("Gaussian noise", lambda z: torch.complex(z.real.sign(), z.imag.sign())),
    ],
)
def test_noise_of_the_wrong_kind_fails(results, spoil_noise, check, fault):
    spoil_noise(fault)
    assert results(noise.check_noise, {})[check] == "FAIL"


def test_taps_applied_late_fail(results, monkeypatch):
    true = mixers.OverlapSave
    monkeypatch.setattr(mixers, "OverlapSave", lambda taps, lag, *rest: true(taps, lag + 1, *rest))
    found = results(chain.check_chain, {})
    assert all(
        found[name] == "FAIL" for name in ("Superposition", "Matched-filter output", "Fast path")
    )


def test_offsets_of_the_wrong_size_fail(results, monkeypatch):
    true = impairments.Offsets
    monkeypatch.setattr(
        impairments, "Offsets", lambda *offsets: true(*(x if x is None else 2 * x for x in offsets))
    )
    found = results(check_impairments, {"impairments": IMPAIRED})
    assert all(found[name] == "FAIL" for name in ("Phase error", "Carrier offset", "Timing offset"))


def test_a_channel_that_is_not_what_it_claims_fails(results):
    class Weak(flat.Rayleigh):
        def _gain(self, normals):
            return 0.9 * normals("scatter")

    class Shared(flat.Rayleigh):
        def _gain(self, normals):
            return (z := normals("scatter"))[:, :1].repeat(z.shape[1], axis=1)

    found = results(fading.check_fading, {"channel": Weak()})
    assert all(found[name] == "FAIL" for name in ("Mean gain", "Mean power gain", "Fading law"))
    assert results(fading.check_fading, {"channel": Shared()})["Independent clients"] == "FAIL"


def test_a_scheme_above_its_budget_fails():
    class Greedy(Analog):
        def plan(self, csi):
            plan = super().plan(csi)
            return Plan(2 * plan.precoder, plan.combiner / 2)

    assert failures(Greedy(snr_db=10)) == {"Power budget"}


def test_symbols_above_the_budget_fail():
    class Loud(Analog):
        def encode(self, upload, keys):
            return 2 * super().encode(upload, keys)

        def decode(self, symbols, levels, d):
            return super().decode(symbols, levels, d) / 2

    assert failures(Loud(snr_db=10)) == {"Power budget"}


class Levelled(Scheme):
    """A quiet client spends its spare power against its fading."""

    reads_levels: ClassVar[bool] = True
    boost: float = 1.0

    def plan(self, csi):
        h, room = csi.response[:, 0], (csi.levels.max() / csi.levels)[:, None]
        precoder = self.boost * h.sgn().conj() * torch.minimum(room, 3 / h.abs())
        return Plan(precoder, 1 / (h * precoder).sum(0, keepdim=True))


class Learning(Scheme):
    """Its power and its gain begin far too high, and then alternate around ``step``."""

    step: float = 1.0

    def start(self, population):
        return {"excess": torch.tensor(100.0)}

    def plan(self, csi):
        excess, h = csi.state["excess"], csi.response[:, 0]
        amplitude = (self.step * (1 + (-1) ** csi.round / 2) + excess).sqrt()
        return Plan(amplitude * h.sgn().conj(), 1 / len(h), state={"excess": excess / 2})


def test_a_quiet_client_may_have_a_precoder_above_1_and_the_loudest_may_not():
    updates = UPDATES * np.r_[1, [0.1] * 15][:, None]
    updates[:, 0] = 0  # as in a real gradient, whose first entry is often unused
    assert validate(Levelled(), updates=updates).passed
    table = validate(Levelled(boost=1.5, snr_db=10), updates=updates).table
    assert list(table.query("result == 'FAIL'")["check"]) == ["Power budget"]


def test_a_scheme_with_a_state_is_judged_once_it_has_settled(results):
    assert not failures(Learning(snr_db=10))
    assert results(fading._check_budget, Learning(step=1.3)) == {"Power budget": "FAIL"}
    assert results(gain.check_gain, Learning(step=9)) == {gain.GAIN: "FAIL"}


def planned_by(weights, **keys):
    """A scheme that gets its precoder and combiner from h [clients, bins]."""

    class Mine(Scheme):
        def plan(self, csi):
            return Plan(*weights(csi.response[:, 0]))

    return Mine(**keys)


@pytest.mark.parametrize("channel", ["rayleigh", MULTIPATH])
def test_zero_forcing_is_above_the_budget_and_truncating_it_is_not(results, channel):
    forcing = planned_by(lambda h: (1 / h.numpy(), 1 / len(h)), channel=channel)
    truncating = {"scheme": "inversion", "channel": channel}
    for seed in range(3):
        assert results(fading._check_budget, forcing, seed=seed) == {"Power budget": "FAIL"}
        assert results(fading._check_budget, truncating, seed=seed) == {"Power budget": "pass"}


def test_heavy_tails_neither_hide_an_excess_nor_feign_one():
    gains = np.random.default_rng(2).exponential(size=(50, 1024))
    assert not any(c.passed or c.is_undecided for c in map(fading._budget_verdict, 1 / gains))
    # Inversion above a threshold t spends E1(t) on average.
    for threshold, doubted in ((0.1, False), (1e-5, True), (7, True)):
        powers = (gains > threshold) / gains / special.exp1(threshold)
        rows = [fading._budget_verdict(row) for row in powers]
        assert all(row.passed or row.is_undecided for row in rows)
        assert any(row.is_undecided for row in rows) == doubted


@pytest.mark.parametrize(
    ("weights", "wanted"),
    [
        (lambda h: (h.sgn(), 1 / h.abs().sum(0, keepdim=True)), 0),
        (lambda h: (h.sgn().conj(), 1), len(UPDATES) * math.sqrt(math.pi) / 2),
        (lambda h: (-h.sgn().conj(), 1 / h.abs().sum(0, keepdim=True)), -1),
    ],
    ids=["no conjugate", "sum", "sign"],
)
def test_a_scheme_that_does_not_estimate_the_mean_fails(weights, wanted):
    report = validate(planned_by(weights), updates=UPDATES)
    (row,) = report.table[~report.table["passed"].fillna(True)].itertuples()
    assert row.check == gain.GAIN
    assert row.measured == pytest.approx(wanted, rel=0.15, abs=0.2)
    assert "NMSE" in str(report)


@pytest.mark.parametrize("clients", [1, 16])
@pytest.mark.parametrize(
    "link",
    [
        {"channel": {"mu_h": 0.05}},
        {"channel": {"mu_h": 20}, "scheduling": "best-channel"},
        {"channel": {"mu_h": 20}, "debias": True, "impairments": {"phase": 3}},
        {"scheme": "optimal-power", "snr_db": -40, "channel": {"path_loss": True}},
        {"scheme": "cotaf", "threshold": 2.5},
        {"scheme": "fsk-vote", "snr_db": -20},
        planned_by(lambda h: ((h.abs() > 1.4) / h, 1 / len(h))),
    ],
)
def test_a_gain_that_is_rightly_not_1_passes(results, link, clients):
    assert results(gain.check_gain, link, UPDATES[:clients]) == {gain.GAIN: "pass"}


def test_the_folder_holds_the_table_and_each_figure_with_its_csv(tmp_path):
    gradients = torch.from_numpy(RNG.normal(size=(3, 40_000))).float().requires_grad_()
    state = torch.get_rng_state()
    report = validate({}, updates=gradients, out=tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    saved = pd.read_csv(tmp_path / "checks.csv", dtype={"passed": "boolean"})
    pd.testing.assert_frame_equal(saved, report.table)
    assert saved.loc[saved["passed"].isna(), "note"].str.startswith("does not apply: ").all()
    figures = {"gram", "waveforms", "spectrum", "papr", "matched_filter", "estimate", "fading"}
    figures |= {"noise_qq", "noise_autocorrelation", "mse", "emission"}
    files = {f"{name}.{suffix}" for name in figures for suffix in ("pdf", "png", "csv")}
    assert {path.name for path in tmp_path.iterdir()} == files | {"checks.csv", "report.html"}

    validate({"scheme": "ideal"}, clients=2, out=tmp_path)
    assert {path.stem for path in tmp_path.iterdir()} == {"checks", "estimate", "report"}


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"clients": 0}, "clients: "),
        ({"clients": 1001}, "clients: "),
        ({"updates": np.zeros((2, 5))}, "all zero"),
        ({"updates": np.full((2, 5), np.nan)}, "finite"),
        ({"updates": np.ones(5)}, "shape"),
        ({"updates": np.ones((2, 5), complex)}, "real"),
        ({"out": __file__}, "is a file"),
        ({"link": {"waveform": {"block": 2**16}}, "clients": 1}, "link.waveform.block"),
    ],
)
def test_bad_input_is_refused(arguments, problem):
    with pytest.raises(InputError, match=problem):
        validate(**{"link": {}, **arguments})


def test_the_interval_holds_its_rate_on_skewed_samples(monkeypatch):
    monkeypatch.setattr(checks, "FALSE_ALARM", 0.01)
    trials = np.random.default_rng(1).chisquare(1, size=(2000, 100))
    alarms = sum(not checks.mean_near("", samples, 1.0, "").passed for samples in trials)
    assert alarms <= 20 + 4 * math.sqrt(20)


def test_the_stages_around_the_radio_are_said_to_be_left_out():
    stages = {"compressor": "rand-k", "error_feedback": True, "scheduling": "best-norm"}
    plain, staged = (
        validate({"scheme": "ideal", **keys}, clients=4).table for keys in ({}, stages)
    )
    pd.testing.assert_frame_equal(staged[: len(plain)], plain)
    extra = staged[len(plain) :]
    assert list(extra["check"]) == [f"link.{key}" for key in stages]
    assert set(extra["result"]) == {"does not apply"}
