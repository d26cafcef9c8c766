"""What a run or a link-only sweep asks of the link: weights, privacy, errors and memory."""

import numpy as np
import pytest
import torch

import otaflsim
from otaflsim import InputError
from otaflsim.experiments import standard_error

SIZES = np.array([60, 4, 12, 24])


def moved(link, rounds=1, **algorithm):
    """Client n alone pulls weight n of a linear model, by the same step in each round."""
    eye = torch.eye(len(SIZES))
    clients = [
        (row.repeat(n, 1), torch.ones(n), row[None], torch.ones(1))
        for row, n in zip(eye, SIZES, strict=True)
    ]
    model = torch.nn.Linear(len(SIZES), 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    algorithm |= {"name": "fedavg", "local_steps": 1, "learning_rate": 1e-7, "momentum": 0}
    config = {"rounds": rounds, "eval_every": rounds, "dtype": "float64", "objective": "regression"}
    result = otaflsim.run(config | {"algorithm": algorithm, "link": link}, None, model, clients)
    return result.model.weight.detach().flatten().numpy() / rounds


@pytest.mark.parametrize("keys", [{"privacy": {"clip_norm": 1e-9}}, {"scaling": 5e-10}], ids=str)
@pytest.mark.filterwarnings("ignore:link.scaling")
def test_size_weights_survive_a_bound_on_the_uploads(keys):
    step = moved({"channel": "constant", "snr_db": 250} | keys)
    np.testing.assert_allclose(step, 1e-9 * SIZES / SIZES.sum())


def test_size_weights_survive_outage_under_error_feedback():
    link = {"scheme": "digital", "bits": 32, "threshold": 0.7, "error_feedback": True}
    # A client is out half of the time, so only its last few uploads can be missing.
    np.testing.assert_allclose(moved(link, 60), moved("ideal"), rtol=0.1)


@pytest.mark.parametrize("link", ["obda", "fsk-vote", {"groups": {"count": 2}}], ids=str)
def test_size_weights_that_a_link_would_lose_are_refused(link):
    with pytest.raises(InputError, match=r'^algorithm\.weighting: .*"uniform"'):
        moved(link)
    assert moved(link, weighting="uniform").any()


def test_privacy_refuses_shared_statistics_and_takes_private_ones(tiny, tmp_path):
    def run(algorithm):
        layers = torch.nn.Linear(6, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 4)
        config = tiny(rounds=1, algorithm=algorithm, link={"privacy": {}})
        config = {key: value for key, value in config.items() if not key.startswith("model.")}
        return otaflsim.run(config, tmp_path / algorithm, torch.nn.Sequential(*layers))

    with pytest.raises(InputError, match=r"^link\.privacy: .*BatchNorm"):
        run("fedavg")
    assert not (tmp_path / "fedavg").exists()
    assert np.isfinite(run("fedbn").metrics["privacy_epsilon"].iloc[-1])


@pytest.mark.parametrize("known", [True, False])
def test_batch_means_give_the_error_of_an_autoregressive_mean(known):
    from scipy.signal import lfilter

    series = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(60, 4000)))
    time = standard_error.correlation_time(0.9 if known else 0)
    errors = [standard_error.by_batch_means(own, time) for own in series]
    # The exact error is 1/((1 − ρ)·√n). Batches of five correlation times leave out a twentieth.
    assert np.mean(errors) == pytest.approx(10 / 4000**0.5, rel=0.1)


def test_mse_sem_is_missing_where_the_rounds_cannot_tell_it(tmp_path):
    config = {"rounds": 60, "updates": {"clients": 2, "size": 8}, "link": {"fidelity": "symbol"}}
    axes = {"sweep": {"link.channel.correlation": [0, 0.9, 1]}}
    assert list(otaflsim.sweep(config | axes, tmp_path)["mse_sem"].isna()) == [False, True, True]


@pytest.mark.parametrize("scheme", ["digital", "blind"])
def test_taps_beyond_the_memory_are_refused_before_they_are_drawn(scheme, tiny, monkeypatch):
    monkeypatch.setenv("OTAFLSIM_MEMORY_GIB", "0.1")
    monkeypatch.setattr("otaflsim.channels.base.Channel.draw", None)
    link = {"scheme": scheme, "antennas": 128, "channel": {"name": "multipath", "taps": 2048}}
    with pytest.raises(InputError, match=r"^link\.antennas: .*memory"):
        otaflsim.run(tiny(link=link))


def test_the_ideal_reference_of_an_array_picks_its_clients_or_is_refused(tmp_path):
    link = {"scheme": "blind", "scheduling": "best-channel", "fidelity": "symbol"}
    config = {"rounds": 9, "clients_per_round": 2, "updates": {"clients": 9, "size": 2}}
    config |= {"sweep": {"link.scheme": ["blind", "ideal"]}}
    blind, ideal = otaflsim.sweep(config | {"link": link}, tmp_path / "paired")["fairness"]
    assert blind == ideal
    with pytest.raises(InputError, match=r"^link\.antennas: .*= 16"):
        otaflsim.sweep(config | {"link": link | {"scheme": "analog"}}, tmp_path / "unpaired")
