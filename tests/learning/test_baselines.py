"""Each baseline against a plain torch loop or an identity that defines it, in float64."""

import copy
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import softmax
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import otaflsim
from otaflsim import InputError
from otaflsim.data import Samples, from_tensors
from otaflsim.experiments import running
from otaflsim.experiments.config import parse_run
from otaflsim.experiments.experiment import Experiment
from otaflsim.learning.algorithms import ALGORITHMS

SGD = {"learning_rate": 0.1, "momentum": 0.5, "weight_decay": 0.01, "local_steps": 2}
SIZES = (5, 9, 14)
SHARES = [size / sum(SIZES) for size in SIZES]
BASELINES = list(ALGORITHMS.builtin)[4:]


def clients():
    generator = torch.Generator().manual_seed(0)

    def samples(count, first):
        y = (torch.arange(count) % 3 + first) % 4
        return torch.randn(count, 4, generator=generator).double() + 2 * torch.eye(4)[y], y

    return [(*samples(size, n), *samples(20, n)) for n, size in enumerate(SIZES)]


def network(norm=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(5) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 5), middle, nn.Tanh(), nn.Linear(5, 4)).double()


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def loaded(weights, norm=False):
    model = network(norm)
    vector_to_parameters(weights.clone(), model.parameters())
    return model


def config(name, rounds=2, **settings):
    table = {"rounds": rounds, "dtype": "float64", "device": "cpu", "link.scheme": "ideal"}
    table |= {"clients_per_round": 3, "algorithm.name": name}
    return table | {f"algorithm.{key}": value for key, value in settings.items()}


def train(name, rounds=2, norm=False, **settings):
    """The server's last state, and each client's scores for its test inputs."""
    table = config(name, rounds, **(SGD | {"batch_size": "full"} | settings))
    trainer = Experiment.prepare(parse_run(table), network(norm), clients()).trainer()
    state = trainer.start
    for _ in range(rounds):
        state = trainer.step(state).state
    cohort, inputs = trainer.evaluator.cohort(state, range(3), rounds), [c[2] for c in clients()]
    return state.server, trainer.parties.algorithm.predict(state.server, cohort, inputs)["accuracy"]


def fit(model, data, parameters=None, steps=2, loss=None):
    optimizer = torch.optim.SGD(parameters or model.parameters(), 0.1, 0.5, weight_decay=0.01)
    for _ in range(steps):
        model.zero_grad()
        (loss(model) if loss else cross_entropy(model.train()(data[0]), data[1])).backward()
        optimizer.step()
    return model


def slope(weights, data):
    model = loaded(weights)
    loss = cross_entropy(model(data[0]), data[1])
    return parameters_to_vector(torch.autograd.grad(loss, model.parameters()))


def average(vectors):
    return sum(share * vector for share, vector in zip(SHARES, vectors, strict=True))


def federate(shared_layers, visit=fit, norm=False):
    """Each client's model after rounds that average the given layers of the network."""
    models = [network(norm) for _ in SIZES]
    for layers in shared_layers:
        for model, data in zip(models, clients(), strict=True):
            visit(model, data)
        for index in layers:
            mean = average(flat(model[index]) for model in models)
            for model in models:
                vector_to_parameters(mean.clone(), model[index].parameters())
    return models


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-10)


def assert_predicts(scores, models):
    assert_close(scores, [m.eval()(c[2]) for m, c in zip(models, clients(), strict=True)])


@pytest.mark.parametrize(
    ("name", "settings", "shared_layers"),
    [
        ("local", {}, [[], []]),
        ("fedavg", {}, [[0, 3], [0, 3]]),
        ("fedper", {}, [[0], [0]]),
        ("lg-fedavg", {"pretraining_rounds": 1, "global_layers": 1}, [[0, 3], [3], [3]]),
        ("fedbn", {"norm": True}, [[0, 3], [0, 3]]),
        ("local", {"norm": True}, [[], []]),
    ],
)
def test_partial_averaging(name, settings, shared_layers):
    _, scores = train(name, len(shared_layers), **settings)
    assert_predicts(scores, federate(shared_layers, norm=settings.get("norm", False)))


def test_fedavg_with_one_full_step_is_fedsgd():
    one_step = {"local_steps": 1, "learning_rate": 0.1, "weighting": "uniform"}
    tables = (
        config("fedavg", batch_size="full", **one_step),
        config("fedsgd", batch_size="full", beta=0.1),
    )
    assert_close(*(flat(otaflsim.run(t, model=network(), clients=clients()).model) for t in tables))


def test_fedrep_fits_the_head_first():
    def visit(model, data):
        fit(model, data, model[3].parameters(), steps=3)
        fit(model, data, model[0].parameters())

    assert_predicts(train("fedrep", head_steps=3)[1], federate([[0], [0]], visit))


def test_fedbabu_freezes_the_head_until_the_test():
    models = federate([[0], [0]], lambda model, data: fit(model, data, model[0].parameters()))
    tuned = [fit(model, data, steps=3) for model, data in zip(models, clients(), strict=True)]
    assert_predicts(train("fedbabu", fine_tune_steps=3)[1], tuned)


def test_fedopt_feeds_the_mean_change_to_adam():
    weights = flat(network()).requires_grad_()
    optimizer = torch.optim.Adam([weights], 0.01, (0.9, 0.99), 1e-3)
    for _ in range(2):
        start = weights.detach()
        weights.grad = start - average(flat(fit(loaded(start), data)) for data in clients())
        optimizer.step()
    assert_close(train("fedopt")[0]["weights"], weights.detach())


def test_per_fedavg_follows_the_first_order_meta_gradient():
    def visit(w, data):
        for _ in range(2):
            w = w - 0.1 * slope(w - 0.3 * slope(w, data), data)
        return w

    w = average(visit(flat(network()), data) for data in clients())
    _, scores = train("per-fedavg", 1, alpha=0.3, momentum=0, weight_decay=0)
    assert_predicts(scores, [loaded(w - 0.3 * slope(w, data)) for data in clients()])


def test_pfedme_moves_towards_the_proximal_point():
    def visit(w, data):
        v = w
        for _ in range(2):
            for _ in range(3):
                v = v - 0.05 * (slope(v, data) + 4 * (v - w))
            w = w - 0.1 * 4 * (w - v)
        return w, v

    w = flat(network())
    w = 0.3 * w + 0.7 * average(visit(w, data)[0] for data in clients())
    settings = {"penalty": 4, "personal_steps": 3, "personal_rate": 0.05, "server_rate": 0.7}
    _, scores = train("pfedme", 1, momentum=0, weight_decay=0, **settings)
    assert_predicts(scores, [loaded(visit(w, data)[1]) for data in clients()])


@pytest.mark.parametrize("norm", [False, True])
def test_ditto_without_its_penalty_is_local(norm):
    settings = {"norm": norm, "batch_size": 4}
    assert_close(train("ditto", penalty=0, **settings)[1], train("local", **settings)[1])


def test_ditto_holds_the_personal_model_near_the_global_one():
    personal = [network() for _ in SIZES]
    for w in (flat(network()), flat(federate([[0, 3]])[0])):
        for model, (x, y, _, _) in zip(personal, clients(), strict=True):

            def loss(m, w=w, x=x, y=y):
                return (
                    cross_entropy(m(x), y)
                    + (parameters_to_vector(m.parameters()) - w).square().sum()
                )

            fit(model, None, loss=loss)
    assert_predicts(train("ditto", penalty=2)[1], personal)


@pytest.mark.parametrize("share", [0, 0.6])
def test_knn_per_mixes_fedavg_with_a_vote(share):
    model = federate([[0, 3], [0, 3]])[0].requires_grad_(False)
    _, scores = train("knn-per", interpolation=share, neighbours=3)
    for ours, (x, y, x_test, _) in zip(scores, clients(), strict=True):
        expected = (1 - share) * softmax(model(x_test).numpy(), 1)
        for row, distances in enumerate(cdist(model[:3](x_test), model[:3](x), "sqeuclidean")):
            nearest = distances.argsort()[:3]
            np.add.at(expected[row], y[nearest], share * softmax(-distances[nearest] / 5))
        np.testing.assert_allclose(ours, expected, atol=1e-10)


def test_fedproto_shares_class_means():
    models, prototypes = [network() for _ in SIZES], None
    for _ in range(2):
        means = [[] for _ in range(4)]
        for model, (x, y, _, _) in zip(models, clients(), strict=True):

            def loss(m, x=x, y=y, c=prototypes):
                pull = 0 if c is None else nn.functional.mse_loss(m[:3](x), c[y])
                return cross_entropy(m(x), y) + 2 * pull

            fit(model, None, loss=loss)
            for label in y.unique():
                means[label].append(model[:3](x[y == label]).mean(0).detach())
        prototypes = torch.stack([torch.stack(held).mean(0) for held in means])
    server, scores = train("fedproto", penalty=2)
    assert_close(server["prototypes"], prototypes)
    for ours, model, (_, y, x_test, _) in zip(scores, models, clients(), strict=True):
        nearest = torch.cdist(model[:3](x_test), prototypes[y.unique()]).argmin(1)
        assert torch.equal(ours.argmax(1), y.unique()[nearest])


def test_fedem_with_one_component_is_fedavg():
    mixed, plain = train("fedem", components=1, batch_size=4), train("fedavg", batch_size=4)
    assert_close(mixed[1], [scores.softmax(1) for scores in plain[1]])


def test_fedem_weights_each_sample_by_its_responsibility():
    first, _ = train("fedem", 1, components=2, learning_rate=1e-300)
    components, mixtures = first["weights"].chunk(2), [torch.full((2,), 0.5)] * 3
    for _ in range(2):
        ends = []
        for n, (x, y, _, _) in enumerate(clients()):
            losses = [cross_entropy(loaded(w)(x), y, reduction="none").detach() for w in components]
            q = mixtures[n] * (-torch.stack(losses, 1)).exp()
            q = q / q.sum(1, keepdim=True)
            mixtures[n] = q.mean(0)

            def weighted(j, x=x, y=y, q=q):
                return lambda m: (q[:, j] * cross_entropy(m(x), y, reduction="none")).mean()

            ends.append(
                torch.cat(
                    [flat(fit(loaded(components[j]), None, loss=weighted(j))) for j in (0, 1)]
                )
            )
        components = average(ends).chunk(2)
    expected = [
        sum(
            share * loaded(w)(data[2]).softmax(1)
            for share, w in zip(mixture, components, strict=True)
        )
        for mixture, data in zip(mixtures, clients(), strict=True)
    ]
    assert_close(train("fedem", components=2)[1], expected)


def test_pfedhn_back_propagates_the_change_through_the_hypernetwork():
    settings = {"width": 3, "weighting": "uniform"}
    start = train("pfedhn", 1, server_rate=1e-300, **settings)[0]["weights"]
    dense = [nn.Linear(i, o).double() for i, o in [(1, 3), (3, 3), (3, 3), (3, 3), (3, 49)]]
    codes, *pieces = start.split([3, *(layer.weight.numel() + len(layer.bias) for layer in dense)])
    for layer, piece in zip(dense, pieces, strict=True):
        matrix = piece.view(len(layer.bias), -1)
        layer.load_state_dict({"weight": matrix[:, :-1], "bias": matrix[:, -1]})
    hypernetwork = nn.Sequential(
        nn.Embedding.from_pretrained(codes[:, None].clone(), freeze=False),
        *(dense[0], nn.ReLU(), dense[1], nn.ReLU(), dense[2], nn.ReLU(), dense[3], dense[4]),
    )
    optimizer = torch.optim.SGD(hypernetwork.parameters(), 0.01, 0.9, weight_decay=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        made = hypernetwork(torch.arange(3))
        ends = [
            flat(fit(loaded(w.detach()), data)) for w, data in zip(made, clients(), strict=True)
        ]
        ((made - torch.stack(ends)).square().sum() / 6).backward()
        optimizer.step()
    expected = [loaded(w.detach()) for w in hypernetwork(torch.arange(3))]
    assert_predicts(train("pfedhn", **settings)[1], expected)


def test_pfedhn_refuses_a_link_that_only_sums():
    with pytest.raises(InputError, match=r"link.scheme: .*each client's update"):
        otaflsim.run(config("pfedhn") | {"link.scheme": "analog"})


def test_a_model_without_the_needed_parts_is_refused():
    bent = nn.Sequential(*network(), nn.Tanh())
    for name, model, cause in [
        ("fedbn", network(), "BatchNorm"),
        ("fedper", nn.Linear(4, 4), "only 1 layers"),
        ("knn-per", bent, r"ends in a trainable nn\.Linear"),
    ]:
        with pytest.raises(InputError, match=cause):
            otaflsim.run(config(name), model=copy.deepcopy(model), clients=clients())


def test_statistics_are_weighted_as_the_weights_are():
    server, _ = train("fedavg", 1, norm=True)
    norms = [fit(network(norm=True), data)[1] for data in clients()]
    assert_close(
        server["buffers"], average(torch.cat([n.running_mean, n.running_var]) for n in norms)
    )


def prototypes(rounds, **link):
    """FedProto's prototypes when the clients' models do not depend on them."""
    table = config("fedproto", penalty=0, **SGD) | {f"link.{key}": v for key, v in link.items()}
    trainer = Experiment.prepare(parse_run(table), network(), clients()).trainer()
    state = trainer.start
    for _ in range(rounds):
        state, metrics, _ = trainer.step(state)
    return state.server, metrics


def test_noise_does_not_build_up_in_prototypes():
    server, _ = prototypes(12, scheme="analog", snr_db=-20)
    assert 0 < server["prototypes"].norm(dim=1).max() <= 5**0.5  # five values of tanh


def test_a_client_in_outage_does_not_count_as_a_holder():
    server, metrics = prototypes(1, scheme="digital", bits=32, rate=6)
    assert 0 < metrics["outage"] < 1
    models = [fit(network(), data) for data in clients()]
    means = [
        {k: model[:3](x[y == k]).mean(0) for k in y.tolist()}
        for model, (x, y, *_) in zip(models, clients(), strict=True)
    ]

    def from_only(heard):
        held = (
            [own[k] for own in heard if k in own] or [torch.zeros(5).double()] for k in range(4)
        )
        return torch.stack([sum(each) / len(each) for each in held])

    candidates = combinations(means, round(3 * (1 - metrics["outage"])))
    assert any(from_only(heard).allclose(server["prototypes"], atol=1e-6) for heard in candidates)


@pytest.mark.parametrize("name", ["fedopt", "fedproto"])
def test_the_server_stands_still_when_every_client_is_in_outage(name):
    table = config(name, **SGD) | {"link.scheme": "digital", "link.rate": 50}
    trainer = Experiment.prepare(parse_run(table), network(norm=True), clients()).trainer()
    after, metrics, _ = trainer.step(trainer.start)
    assert metrics["outage"] == 1
    assert_close(after.server, trainer.start.server)


def test_pretraining_that_never_ends_is_refused():
    with pytest.raises(InputError, match=r"algorithm\.pretraining_rounds: 2 leaves none"):
        parse_run(config("lg-fedavg", 2, pretraining_rounds=2))


@pytest.mark.parametrize("given", ["ADAM", {"beta1": 0.9}, {"Name": "adam", "Beta2": 0.99}])
def test_one_optimizer_key_keeps_the_methods_other_defaults(given):
    def optimizer(**settings):
        return parse_run(config("fedopt", **settings)).algorithm.optimizer

    assert optimizer(optimizer=given) == optimizer()
    assert optimizer().epsilon == 1e-3
    assert optimizer(optimizer="sgd").name == "sgd"


def contract(name, rounds=4, **changes):
    extra = {"lg-fedavg": {"pretraining_rounds": 1, "global_layers": 1}, "pfedgp": {"chains": 2}}
    table = config(name, rounds, local_steps=2, batch_size=4, **extra.get(name, {}))
    link = {"pfedhn": "digital", "local": "ideal"}.get(name, "inversion")
    return table | {"clients_per_round": 2, "eval_every": 2, "link.scheme": link} | changes


@pytest.mark.parametrize("name", BASELINES)
def test_it_resumes_repeats_and_never_trains_on_test_data(name, tmp_path):
    def run(table, out=None, data=None):
        return otaflsim.run(table, out, model=network(norm=True), clients=data or clients())

    run(contract(name, 3), tmp_path / "resumed")
    resumed, whole = run(contract(name), tmp_path / "resumed"), run(contract(name, chunk_size=1))
    for column in ("accuracy", "loss", "airtime_seconds"):
        np.testing.assert_allclose(resumed.metrics[column], whole.metrics[column], rtol=1e-9)
    assert_close(flat(resumed.server_model), flat(whole.server_model))
    assert len(list(tmp_path.glob("resumed/private/*"))) <= len(SIZES)

    other = [(x, y, -x_test, (y_test + 1) % 4) for x, y, x_test, y_test in clients()]
    blind = run(contract(name), data=other)
    assert blind.metrics["loss"].equals(resumed.metrics["loss"])
    assert torch.equal(flat(blind.server_model), flat(resumed.server_model))


@pytest.mark.parametrize("name", BASELINES)
def test_it_never_trains_or_adapts_on_validation_data(name):
    def last_row(shift):
        data = from_tensors(clients())
        data = replace(
            data,
            validation=[Samples(own.x.roll(shift, 1), own.y // (1 + shift)) for own in data.test],
        )
        experiment = Experiment.prepare(
            parse_run(contract(name, 2)), network(norm=True), None, data
        )
        return running.train(experiment, None, lambda _: None).metrics.iloc[-1]

    same, changed = last_row(0), last_row(1)
    assert same["accuracy_validation"] != changed["accuracy_validation"]
    assert same[["accuracy", "loss"]].equals(changed[["accuracy", "loss"]])
