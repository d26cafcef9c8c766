"""The parts of a round's error, against formulas on gradients that plain torch computes."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import otaflsim
from otaflsim.figures import style

N, BETA = 8, 0.1
EXACT = {"rel": 1e-9, "abs": 1e-25}


class Study:
    """FedSGD on full batches, whose uploads in round 2 are known without otaflsim's help."""

    def __init__(self, folder, clients, link, **keys):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 250), nn.Tanh(), nn.Linear(250, 3)).double()
        algorithm = {"name": "fedsgd", "batch_size": "full", "beta": BETA}
        config = {"eval_every": 1, "dtype": "float64", "device": "cpu", "algorithm": algorithm}
        config |= {"link": link} | keys
        trained = otaflsim.run(config | {"rounds": 1}, folder, model, clients).model
        self.recorded = otaflsim.run(config | {"rounds": 2}, folder, model, clients).metrics.iloc[2]
        self.first, self.x = (gradients(own, clients) for own in (model, trained))
        self.found = otaflsim.load(folder, model=model, clients=clients).inspect(round=2)
        self.errors, self.clients = self.found.errors, self.found.clients
        self.total, self.mean, self.d = self.errors.sum(), self.x.mean(0), self.x.shape[1]
        assert self.total["mse"] == pytest.approx(self.recorded["mse"], **EXACT)
        assert self.found.reception.mse == pytest.approx(self.recorded["mse"], rel=1e-12)
        parts = self.errors.drop(columns=["entries", "signal", "mse"])
        np.testing.assert_allclose(parts.sum(axis=1), self.errors["mse"], rtol=1e-9, atol=1e-25)

    @property
    def h(self):
        return self.found.reception.signals.gains[:, 0, 0].abs().numpy()

    def assert_part(self, name, vector):
        by_layer = [np.sum(own**2) / self.d for own in np.split(vector, [5 * 250])]
        np.testing.assert_allclose(self.errors[name], by_layer, rtol=1e-8, atol=1e-25)

    def assert_noise(self, variance):
        entries = self.errors["entries"]
        ratio = self.errors["noise"] * self.d / entries / variance
        assert (abs(ratio - 1) < 4 * np.sqrt(2 / entries)).all()


def gradients(model, clients):
    model, rows = copy.deepcopy(model), []
    for x, y, *_ in clients:
        each = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), [*model.parameters()])
        rows.append(torch.cat([own.flatten() for own in each]))
    return torch.stack(rows).numpy()


def top(x, k):
    return np.where(abs(x) >= np.sort(abs(x))[:, [-k]], x, 0)


@pytest.fixture(autouse=True)
def no_learning_curve(monkeypatch):
    monkeypatch.setattr("otaflsim.experiments.record.Record.draw_curve", lambda _: None)


@pytest.fixture
def study(tmp_path, make_clients):
    return lambda link, **keys: Study(tmp_path / "run", make_clients(count=N), link, **keys)


def test_analog_over_rayleigh_has_the_two_errors_of_equation_13(study):
    run = study({"sigma_g": 0.01})
    assert list(run.errors) == ["entries", "signal", "misalignment", "noise", "cross", "mse"]
    assert list(run.errors.index) == ["0", "2"]
    misalignment = (run.h - 1) @ run.x / N
    noise = run.found.reception.estimate.numpy() - run.h @ run.x / N
    run.assert_part("misalignment", misalignment)
    run.assert_part("signal", run.mean)
    run.assert_noise(0.01**2)
    assert run.total["cross"] == pytest.approx(2 * misalignment @ noise / run.d, rel=1e-8)

    power = (run.x**2).sum(1)
    np.testing.assert_allclose(run.clients["true_weight"], run.h / N)
    np.testing.assert_allclose(run.clients["wanted_weight"], 1 / N)
    np.testing.assert_allclose(10 ** (run.clients["gain_db"] / 10), run.h**2 * math.pi / 4)
    # An odd number of entries leaves half of the last symbol empty.
    np.testing.assert_allclose(10 ** (run.clients["power_db"] / 10), power / power.max(), 1e-3)


def test_the_spectrum_has_the_snr_of_the_estimate(study):
    run = study({"channel": "constant", "sigma_g": 0.01})
    expected = 10 * math.log10(0.01**2 / np.mean(run.mean**2))
    assert run.found.spectrum["noise_db"].mean() == pytest.approx(expected, abs=1)


def test_truncated_inversion_misses_the_silent_and_overweights_the_others(study):
    from scipy.special import exp1

    run = study({"scheme": "inversion", "threshold": 0.7, "snr_db": 0})
    sends, share = run.h**2 * math.pi / 4 >= 0.7, math.exp(-0.7)
    assert 0 < sends.sum() < N
    assert list(run.clients["status"]) == ["sent" if own else "silent" for own in sends]
    np.testing.assert_allclose(run.clients["true_weight"], sends / share / N, atol=1e-15)
    run.assert_part("misalignment", (sends / share - 1) @ run.x / N)
    run.assert_noise(np.mean(run.x**2, 1).max() * exp1(0.7) / (N * share) ** 2)


def test_rand_k_in_the_air_has_all_three_parts(study):
    run = study({"sigma_g": 0.01, "compressor": {"name": "rand-k", "fraction": 0.5}})
    kept = run.found.reception.estimate.numpy() != 0
    scaled = kept * run.d / kept.sum()
    run.assert_part("compression", (scaled - 1) * run.mean)
    run.assert_part("misalignment", scaled * ((run.h - 1) @ run.x) / N)
    assert run.total["noise"] == pytest.approx(2e-4, rel=4 * math.sqrt(2 / kept.sum()))
    assert "The largest part is noise, at 50% of the error" in run.found.verdict


def test_top_k_counts_what_error_feedback_makes_up_for(study):
    run = study({"scheme": "ideal", "compressor": {"name": "top-k", "fraction": 0.1}})
    assert list(run.errors) == ["entries", "signal", "compression", "mse"]
    k = round(0.1 * run.d)
    run.assert_part("compression", top(run.x + run.first - top(run.first, k), k).mean(0) - run.mean)
    assert not {"gain_db", "power_db", "energy"} & set(run.clients)


def test_what_a_slot_has_no_room_for_is_compression(study):
    link = {"scheme": "digital", "channel": "constant", "rate": 1, "slot_uses": 500 * N}
    run = study(link | {"compressor": "top-k", "error_feedback": False})
    k = max(k for k in range(1, 200) if 8 * k + 64 + math.log2(math.comb(run.d, k)) <= 500)
    run.assert_part("compression", top(run.x, k).mean(0) - run.mean)
    assert run.total["outage"] == pytest.approx(0, abs=1e-25)


def test_a_digital_link_loses_packets_and_rounds_the_others(study):
    run = study({"scheme": "digital", "bits": 2, "threshold": 0.7})
    arrives = (run.clients["gain_db"] >= 10 * math.log10(0.7)).to_numpy()
    assert 0 < arrives.sum() < N and (run.clients["status"][~arrives] == "outage").all()
    np.testing.assert_allclose(run.clients["true_weight"], arrives / arrives.sum())
    x = run.x[arrives]
    run.assert_part("outage", x.mean(0) - run.mean)
    step = np.ptp(x, axis=1, keepdims=True) / 3
    above = (x - x.min(1, keepdims=True)) / step % 1
    variance = (step**2 * above * (1 - above)).sum(0).mean() / len(x) ** 2
    assert run.total["quantisation"] == pytest.approx(variance, rel=4 * math.sqrt(3 / run.d))
    assert run.found.spectrum is None and "noise" not in run.errors


def test_an_attack_and_the_privacy_clip_are_parts_of_their_own(study):
    attack, privacy = {"name": "sign-flip", "clients": 2}, {"clip_norm": 0.5}
    run = study({"channel": "constant", "attack": attack, "privacy": privacy})
    forged = run.x * np.where(np.arange(N) < 2, -1, 1)[:, None]
    kept = np.minimum(1, 0.5 / np.linalg.norm(run.x, axis=1))
    assert kept.min() < 1 and list(run.clients["attacker"]) == [True] * 2 + [False] * 6
    run.assert_part("attack", forged.mean(0) - run.mean)
    run.assert_part("clipping", (kept - 1) @ forged / N)
    run.assert_part("misalignment", 0 * run.mean)
    np.testing.assert_allclose(run.clients["true_weight"], kept / N)


def test_a_limiter_is_the_transmitters_part_and_has_bussgangs_gain(study):
    run = study({"channel": "constant", "impairments": {"clip_db": 0}, "snr_db": 60})
    run.assert_part("misalignment", 0 * run.mean)
    gain = 1 - math.exp(-1) + math.sqrt(math.pi) / 2 * math.erfc(1)
    np.testing.assert_allclose(run.clients["true_weight"] * N, gain, rtol=0.05)
    assert "impairments.clip_db" in run.found.verdict


def test_pilots_keep_their_noise_when_the_payload_loses_its_own(study):
    run = study({"pilots": {"uses": 1}, "snr_db": 0})
    signals = run.found.reception.signals
    gains = (signals.gains[:, 0, 0] * signals.precoder[:, 0]).numpy() / N
    np.testing.assert_allclose(run.clients["true_weight"], gains.real, rtol=1e-3, atol=1e-5)
    symbols = np.pad(run.x, [(0, 0), (0, 1)]).view(complex)
    run.assert_part("misalignment", (gains @ symbols).view(float)[:-1] - run.mean)


def inspected(tiny, folder, round=3, **keys):
    config = tiny(rounds=3, eval_every=1, **keys)
    recorded = otaflsim.run(config, folder).metrics["mse"][round]
    found = otaflsim.load(folder).inspect(round)
    if len(found.errors):
        total = found.errors.sum()
        assert total["mse"] == pytest.approx(recorded, rel=1e-4, abs=1e-15)
        parts = total.drop(["entries", "signal", "mse"]).sum()
        assert parts == pytest.approx(total["mse"], rel=1e-9, abs=1e-15)
    return found


ADC, RAPP = {"adc": {"name": "adc", "bits": 3}}, {"amplifier": {"name": "rapp"}}
LINKS = {
    "vote": ({"scheme": "obda"}, "distortion noise", False),
    "groups": ({"groups": {"count": 3}}, "rule misalignment noise", False),
    "backlog": (
        {"scheme": "inversion", "error_feedback": True, "scaling": "first-round"},
        "feedback clipping misalignment noise",
        True,
    ),
    "front ends": (
        {"transmitter": RAPP, "receiver": ADC},
        "misalignment transmitter noise receiver",
        False,
    ),
    "tracked offset": ({"pilots": {}, "impairments": {"cfo": 1e-3}}, "distortion noise", True),
    "cells": ({"cell": {}, "neighbours": {"cells": 1}}, "misalignment interference noise", True),
    "array": (
        {"scheme": "blind", "antennas": 2, "fidelity": "symbol", "compressor": "projection"},
        "compression misalignment noise",
        True,
    ),
    "ideal": ({"scheme": "ideal"}, "", True),
}


@pytest.mark.parametrize("name", LINKS)
def test_a_link_has_only_its_own_parts_and_they_add_up(tiny, tmp_path, name):
    link, parts, has_weights = LINKS[name]
    found = inspected(tiny, tmp_path, link=link)
    assert (
        " ".join(found.errors.columns.drop(["entries", "signal", "cross", "mse"], "ignore"))
        == parts
    )
    assert ("true_weight" in found.clients) == has_weights
    assert has_weights or any("no true weights" in note for note in found.notes)


def test_size_weights_are_wanted_and_private_layers_are_not_sent(tiny, tmp_path):
    keys = {"algorithm": "fedper", "clients_per_round": 3, "link__channel": "constant"}
    found = inspected(tiny, tmp_path, **keys)
    assert found.errors["entries"].to_dict() == {"1": 7 * 8}
    clients = found.clients
    assert (clients["status"] == "not chosen").sum() == 3 and clients["wanted_weight"].nunique() > 2
    assert clients["wanted_weight"].sum() == pytest.approx(1)
    np.testing.assert_allclose(clients["true_weight"], clients["wanted_weight"], rtol=1e-5)


def test_clients_who_were_passed_over_have_the_gains_that_the_scheduler_saw(tiny, tmp_path):
    clients = inspected(
        tiny, tmp_path, clients_per_round=2, link__scheduling="best-channel"
    ).clients
    assert list(clients.sort_values("gain_db")["status"]) == ["not chosen"] * 4 + ["sent"] * 2


def test_another_stream_and_an_upload_without_layers_are_named(tiny, tmp_path):
    algorithm = {"name": "metavers", "shots": 2, "margin_uplink": "air", "warmup_rounds": 1}
    found = inspected(tiny, tmp_path / "a", algorithm=algorithm, data__concentration=5)
    assert any("stream margin" in note for note in found.notes)
    found = inspected(tiny, tmp_path / "b", algorithm="fedproto")
    assert list(found.errors.index) == ["upload"]
    assert any("not split by layer" in note for note in found.notes)


@pytest.fixture
def texts(monkeypatch):
    """All the texts of the pages that are drawn, which are not rendered."""
    from matplotlib.text import Text

    found = []
    monkeypatch.setattr(
        style,
        "save",
        lambda figure, _: found.extend(own.get_text() for own in figure.findobj(Text)),
    )
    return found


@pytest.mark.filterwarnings("ignore:.*picked nobody")
def test_a_round_without_senders_says_so(tiny, tmp_path, texts):
    link = {"cell": {}, "scheduling": {"name": "cell-interior", "radius_m": 1}}
    found = inspected(tiny, tmp_path, link=link)
    assert found.reception.estimate is None and found.errors.empty
    assert found.clients["gain_db"].notna().all()
    found.save("page.pdf")
    assert any("Nobody was chosen" in text for text in texts)


def test_a_layers_name_stays_text(make_clients, tmp_path, texts, seeded_torch):
    model, clients = nn.Sequential(nn.Linear(4, 3)), make_clients(dtype=torch.float32)
    model.add_module("$x_$", nn.Linear(3, 3))
    otaflsim.run({"rounds": 1, "device": "cpu"}, tmp_path, model, clients)
    otaflsim.load(tmp_path, model=model, clients=clients).inspect(1).save("page.pdf")
    assert r"\$x_\$ (Linear)" in texts


@pytest.mark.filterwarnings("ignore::otaflsim.SimulationWarning")
def test_an_estimate_that_overflows_is_shown_in_the_round_that_diverged(tiny, tmp_path, texts):
    link = {"sigma_g": 1e30, "debias": True, "channel": {"name": "rayleigh", "mu_h": 3e-8}}
    assert otaflsim.run(tiny(link=link), tmp_path).message.startswith("diverged in round 1:")
    found = otaflsim.load(tmp_path).inspect(1)
    assert found.verdict == "The estimate is not finite. It overflows with noise."
    found.save("page.pdf")
    assert any("diverged in round 1" in text for text in texts)


def test_the_command_draws_the_page_and_names_the_largest_part(cli, tiny):
    otaflsim.run(tiny(link__snr_db=-30), "run")
    status, out, error = cli("inspect", "run", "--round", 3, "--out", "pages/round.pdf")
    assert (status, error) == (0, "")
    assert "The largest part is noise" in out and "rows from round 2 to 4 exactly" in out
    assert Path("pages/round.pdf").read_bytes().startswith(b"%PDF")
