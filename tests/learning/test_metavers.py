"""MetaVers against loops that follow its definitions word for word."""

import copy
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parameters_to_vector

import otaflsim
from otaflsim.core.keys import Key
from otaflsim.data import Samples
from otaflsim.data.episodes import draw_episode
from otaflsim.learning.novel import NovelTrials

SHOTS, QUERIES, SEED = 2, 3, 4
# Full classes; a short class; a one-class client; a class of a single sample.
COUNTS = [{0: 9, 1: 8, 3: 7}, {1: 3, 2: 9}, {2: 6}, {0: 1, 3: 4}]


def clients():
    generator = torch.Generator().manual_seed(0)

    def samples(counts, scale):
        y = torch.tensor([label for label, count in counts.items() for _ in range(count)])
        x = torch.randn(len(y), 4, generator=generator, dtype=torch.float64) + torch.eye(4)[y]
        return scale * x, y

    # Unequal scales put some local margins above the global one, and some below.
    scales = (3, 0.5, 1, 1)
    return [(*samples(c, s), *samples(c, s)) for c, s in zip(COUNTS, scales, strict=True)]


def embedding(norm):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(6)] if norm else []
    return nn.Sequential(
        nn.Linear(4, 6, bias=not norm), *middle, nn.Tanh(), nn.Linear(6, 3, bias=False)
    ).double()


def distance(a, b):
    return ((a - b) ** 2).sum()


def mean(terms):
    terms = list(terms)
    return sum(terms) / len(terms)


def naive_losses(model, episode, global_margin, fixed):
    support, query = episode.support, episode.query
    labels, classes = episode.samples.y.tolist(), range(episode.ways)
    zs, zq, z = model(support.x), model(query.x), model(episode.samples.x)
    prototypes = [mean(zs[support.y == k]) for k in classes]
    prototype_loss = mean(
        -torch.log(
            torch.exp(-distance(u, prototypes[k]))
            / sum(torch.exp(-distance(u, p)) for p in prototypes)
        )
        for u, k in zip(zq, query.y, strict=True)
    )
    centroids = [mean(z[episode.samples.y == k]) for k in classes]
    own = mean(distance(a, b).sqrt() for a, b in combinations(centroids, 2))
    margin = max(own, global_margin) if fixed == "adaptive" else fixed
    triplet_loss = mean(
        mean(
            (distance(centroids[k], u) - distance(centroids[k], v) + margin).clamp(min=0)
            for u, of_u in zip(z, labels, strict=True)
            for v, of_v in zip(z, labels, strict=True)
            if of_u == k != of_v
        )
        for k in classes
    )
    return prototype_loss, triplet_loss, own.item()


def naive_training(model, data, settings, rounds):
    model, history, losses = copy.deepcopy(model), [], []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    global_margin = 0.0
    for round in range(rounds):
        gamma = 1 if round < settings["warmup_rounds"] else settings["gamma"]
        total, margins = 0, []
        for client, (x, y, _, _) in enumerate(data):
            rng = Key(SEED).child("training", round, client, "episode").numpy()
            episode = draw_episode(Samples(x, y), rng, shots=SHOTS, queries=QUERIES)
            if episode.ways > 1:
                first, second, own = naive_losses(model, episode, global_margin, settings["margin"])
                total += (gamma * first + (1 - gamma) * second) / len(data)
                margins.append(own)
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        schedule.step()
        history.append(margins)
        losses.append(total.item())
        global_margin = mean(margin for margins in history[-2:] for margin in margins)
    return model, losses, global_margin


def train(model, data, rounds=5, link=None, **settings):
    algorithm = {"name": "metavers", "shots": SHOTS, "queries": QUERIES}
    algorithm |= {"learning_rate": 0.01, "weight_decay": 1e-3, "halve_every": 3}
    config = {"seed": SEED, "rounds": rounds, "eval_every": 1, "dtype": "float64", "device": "cpu"}
    config |= {"algorithm": algorithm | settings, "link": link or {"scheme": "ideal"}}
    return otaflsim.run(config, model=model, clients=data)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(
    ("gamma", "warmup", "margin"),
    [(0.4, 2, "adaptive"), (1, 0, "adaptive"), (0, 0, "adaptive"), (0, 0, 0.75)],
)
def test_training_equals_the_naive_loop(gamma, warmup, margin, norm):
    settings = {"gamma": gamma, "warmup_rounds": warmup, "margin": margin}
    settings |= {"margin_window": 2} if margin == "adaptive" else {}
    model, data = embedding(norm), clients()
    result = train(model, data, **settings)
    expected, losses, global_margin = naive_training(model, data, settings, 5)
    ours, theirs = (parameters_to_vector(m.parameters()) for m in (result.model, expected))
    assert (ours - theirs).abs().max() < 1e-10
    assert result.metrics["loss"][1:].tolist() == pytest.approx(losses, abs=1e-10)
    logged = global_margin if margin == "adaptive" else margin
    assert result.metrics["margin"].iloc[-1] == pytest.approx(logged, abs=1e-10)


def test_the_gradient_itself_equals_the_naive_one():
    model, data = embedding(False), clients()[:1]
    plain = {"optimizer": "sgd", "learning_rate": 1.0, "weight_decay": 0, "warmup_rounds": 0}
    trained = train(model, data, rounds=1, gamma=0.4, halve_every=None, **plain).model
    rng = Key(SEED).child("training", 0, 0, "episode").numpy()
    episode = draw_episode(Samples(*data[0][:2]), rng, shots=SHOTS, queries=QUERIES)
    first, second, _ = naive_losses(model, episode, 0.0, "adaptive")
    expected = parameters_to_vector(
        torch.autograd.grad(0.4 * first + 0.6 * second, model.parameters())
    )
    step = parameters_to_vector(model.parameters()) - parameters_to_vector(trained.parameters())
    assert (step - expected).abs().max() < 1e-10


def test_the_pooled_accuracy_is_among_a_clients_own_classes():
    data = clients()
    result = train(embedding(False), data)
    correct = 0
    for x, y, x_test, y_test in data:
        prototypes = {int(k): result.model(x[y == k]).mean(0) for k in y.unique()}
        for z, label in zip(result.model(x_test), y_test, strict=True):
            correct += min(prototypes, key=lambda k: distance(z, prototypes[k])) == label
    total = sum(len(client[3]) for client in data)
    assert result.metrics["accuracy_pooled"].iloc[-1] == pytest.approx(int(correct) / total)


def test_the_margin_over_the_air_has_the_links_noise_and_may_go_negative():
    link = {"sigma_g": 30.0, "channel": {"name": "constant"}}
    metrics = train(
        embedding(False), clients(), 100, link, margin_uplink="air", margin_window=2
    ).metrics
    # The mean of 100 squared Gaussians has a relative standard error of √(2/100).
    assert metrics["margin_mse"].mean() == pytest.approx(900, rel=4 * 0.02**0.5)
    assert metrics["margin"].min() < 0
    assert metrics["loss"][1:].notna().all()


def test_a_noiseless_margin_stream_equals_the_exact_one():
    link = {"sigma_g": 0, "channel": {"name": "constant"}}
    air, exact = (
        train(embedding(False), clients(), link=link, margin_uplink=way, warmup_rounds=0).metrics
        for way in ("air", "exact")
    )
    assert air["margin"].tolist() == pytest.approx(exact["margin"].tolist(), abs=1e-12)


@pytest.mark.parametrize("change", [{"ways": 2}, {"ways": "random"}, {"centralised": True}])
def test_each_variant_changes_the_episodes(change):
    plain, varied = (train(embedding(False), clients()[:1] * 4, **c) for c in ({}, change))
    assert plain.metrics["loss"].iloc[1] != varied.metrics["loss"].iloc[1]


def test_fine_tuning_touches_only_the_test():
    plain, tuned = (train(embedding(False), clients(), **c) for c in ({}, {"fine_tune_rate": 9.0}))
    assert tuned.metrics["accuracy_unadapted"].equals(plain.metrics["accuracy"])
    assert not tuned.metrics["accuracy"].equals(plain.metrics["accuracy"])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 4))
def test_episodes_follow_the_rule_for_short_classes(counts, shots, queries):
    y = torch.repeat_interleave(torch.tensor(counts)) * 3
    data = Samples(torch.arange(len(y)), y)
    episode = draw_episode(data, np.random.default_rng(0), shots=shots, queries=queries)
    assert len(episode.samples.x.unique()) == len(episode.samples)
    assert torch.equal(y[episode.samples.x], episode.samples.y * 3)
    is_capped = sum(counts) > len(counts) * (shots + queries)
    used = [min(count, shots + queries) if is_capped else count for count in counts]
    assert episode.samples.y.bincount().tolist() == used
    support = [shots if count > shots else max(1, count - 1) for count in counts]
    assert episode.support.y.bincount().tolist() == support


def test_novel_trials_score_chance_on_noise_and_everything_on_separated_classes():
    y = torch.arange(8).repeat_interleave(200) + 20
    noise = torch.randn(len(y), 30, generator=torch.Generator().manual_seed(0))
    trials = NovelTrials(ways=4, clients=5)
    separated = Samples(noise + 50 * torch.eye(30)[y], y)
    assert (trials.accuracies(separated, Key(0), 3) == 1).all()
    # Trials reuse the same 1,600 samples, which bounds the precision.
    error = (0.25 * 0.75 / len(y)) ** 0.5
    assert trials.accuracies(Samples(noise, y), Key(0), 40).mean() == pytest.approx(
        0.25, abs=4 * error
    )
