"""The dense route against the module itself, run one client at a time."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn.utils import prune

import otaflsim
from otaflsim.core.keys import Key
from otaflsim.experiments.config import parse_run
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.tables import flatten
from otaflsim.learning.batches import draw_rows
from otaflsim.learning.dense import gradients, work
from otaflsim.learning.engine.looped import Looped
from otaflsim.links.uplink import Uplink

SIZES = [(3, 4), (70, 9), (9, 6), (1, 2), (24, 30), (9, 1)]
BASE = {"rounds": 3, "eval_every": 2, "dtype": "float64", "device": "cpu"}


def clients(inputs, values=False, sizes=SIZES):
    generator = torch.Generator().manual_seed(0)

    def part(count):
        x = torch.randn(count, inputs, dtype=torch.float64, generator=generator)
        y = torch.randint(3, (count,), generator=generator)
        return x, x[:, :1].sin().expand(-1, 3) + y[:, None] if values else y

    return [(*part(train), *part(test)) for train, test in sizes]


def network(*widths, activation=nn.ReLU):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pairs = itertools.pairwise(widths)
        return nn.Sequential(*[m for p in pairs for m in (nn.Linear(*p), activation())][:-1])


def trainer(table, model=None, data=None):
    return Experiment.prepare(parse_run(flatten(table)), model, data).trainer()


def assert_as_the_module(table, model=None, data=None):
    assert trainer(table, model, data).dense
    fast = otaflsim.run(table, model=model, clients=data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "otaflsim.learning.engine.engine.route_for",
            lambda module, sample, **_: Looped(module, "", sample),
        )
        assert not trainer(table, model, data).dense
        naive = otaflsim.run(table, model=model, clients=data)
    tables = (result.metrics.drop(columns="train_seconds") for result in (fast, naive))
    pd.testing.assert_frame_equal(*tables, rtol=1e-7, atol=1e-20)
    torch.testing.assert_close(fast.model.state_dict(), naive.model.state_dict())


def normed():
    model = network(30, 7, 6, 3)
    norms = nn.LayerNorm(7), nn.LayerNorm(6, eps=0.1)
    for weight in itertools.chain(*(norm.parameters() for norm in norms)):
        weight.data += torch.linspace(-0.5, 0.5, len(weight))
    return nn.Sequential(model[0], norms[0], *model[1:4], norms[1], model[4])


NETWORKS = {
    "with LayerNorm": normed,
    "linear": lambda: network(30, 3),
    "one layer": lambda: network(30, 7, 3),
    "wide, whose hidden layer is factored too": lambda: network(80, 40, 50, 3, activation=nn.Tanh),
    "narrow, whose first layer is formed": lambda: network(2, 6, 5, 3, activation=nn.GELU),
}
ALGORITHMS = [
    {"name": "fedsgd"},
    {"name": "fomaml"},
    {"name": "maml"},
    {"name": "fomaml", "inner_steps": 3, "adapt_steps": 2, "adapt_samples": 4},
    {"name": "maml", "inner_steps": 2, "batch_size": "full", "adapt_steps": 0},
]


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "algorithm", ALGORITHMS, ids=lambda table: "-".join(map(str, table.values()))
)
def test_every_metric_is_the_modules(name, algorithm):
    model, keys = NETWORKS[name](), {"alpha": 0.2, "beta": 0.3, "batch_size": 5} | algorithm
    assert_as_the_module(BASE | {"algorithm": keys}, model, clients(model[0].in_features))


@pytest.mark.parametrize(
    "changes",
    [
        {"link.scheme": "ideal"},
        {"link.sigma_g": 0.1, "link.fidelity": "symbol", "chunk_size": 2},
        {"link.scheme": "inversion", "link.impairments.phase": 0.4},
        {"link.scheme": "blind", "link.antennas": 2},
        {"link.scheme": "digital"},
        {"link.packing": "real"},
        {"link.scaling": 0.05},
        {"link.compressor": "rand-k"},
        {"link.channel": "multipath"},
        {"link.scheduling": "best-norm", "clients_per_round": 2},
        {"clients_per_round": 3, "algorithm.optimizer": "adam"},
        {"objective": "regression", "algorithm.name": "maml"},
    ],
    ids=str,
)
def test_every_link_gets_the_same_uploads(changes, monkeypatch):
    monkeypatch.setattr(gradients, "_FORMED_ENTRIES", 600)
    monkeypatch.setattr(work, "_CPU_PADDING", 0)
    table = BASE | {"algorithm.batch_size": 8, "algorithm.alpha": 0.05} | changes
    assert_as_the_module(table, network(30, 7, 3), clients(30, "objective" in changes))


def test_validation_and_new_clients_are_scored_alike(tiny):
    held_out = {"data.validation_fraction": 0.2, "data.new_clients": 2, "data.clients": 7}
    assert_as_the_module(tiny(dtype="float64") | held_out)


def test_the_textbook_link_forms_no_clients_gradient(monkeypatch):
    monkeypatch.setattr(gradients.Gradients, "formed", None)
    sent, add = [], Uplink.add_factored
    monkeypatch.setattr(Uplink, "add_factored", lambda *call: sent.extend(call[1]) or add(*call))
    otaflsim.run(BASE, model=network(80, 7, 3), clients=clients(80))
    assert sorted(sent) == sorted([*range(len(SIZES))] * 3)


def test_a_gradient_whose_terms_cancel_keeps_its_norm():
    x, signs = 100 + torch.randn(1, 30, generator=Key(0).torch()), torch.tensor([[1.0], [-1.001]])
    model, own = nn.Sequential(nn.Linear(30, 1)), (x.expand(2, -1), 1000 * signs)
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
    table = {"rounds": 1, "objective": "regression", "link.scheme": "ideal", "device": "cpu"}
    table["algorithm"] = {"name": "fedsgd", "alpha": 0, "beta": 0}
    row = otaflsim.run(table, model=model, clients=[(*own, x + 1, signs[:1])]).metrics.iloc[-1]
    assert row["grad_norm"] == pytest.approx(float(x.square().sum() + 1) ** 0.5, rel=1e-3)


def test_a_large_client_pads_no_small_one():
    sizes = [(3000, 5)] + [(10, 5)] * 200
    table = {"algorithm.batch_size": "full", "device": "cpu"}
    dense = trainer(table, network(30, 16, 3), clients(30, sizes=sizes)).dense._work
    for chunks in (dense.chunks_of_round(range(201), 201), dense.chunks_of_tests(201)):
        padded = sum(len(chunk) * max(sizes[c][0] for c in chunk) for chunk in chunks)
        assert 5000 <= padded < 1.3 * 5000


def test_a_files_samples_are_not_copied_and_large_clients_keep_no_gram_matrices(tiny):
    run = trainer(tiny())
    assert run.dense._work._train.x.data_ptr() == run.task.train[0].x.data_ptr()
    for size, is_kept in ((500, True), (600, False)):
        run = trainer(BASE, network(700, 3), clients(700, sizes=[(size, 1)] * 2))
        assert (run.dense._work._train.grams is not None) == is_kept


def test_small_clients_gram_matrices_give_the_modules_results():
    data = clients(30, sizes=[(3, 4), (20, 9), (9, 6), (1, 2)])
    assert trainer(BASE, network(30, 7, 3), data).dense._work._train.grams is not None
    for name in ("fomaml", "maml"):
        keys = {"algorithm": {"name": name, "batch_size": 5, "alpha": 0.2, "adapt_steps": 2}}
        assert_as_the_module(BASE | keys, network(30, 7, 3), data)


class OwnForward(nn.Module):
    def __init__(self, scale=None):
        super().__init__()
        self.first, self.last, self.scale = nn.Linear(30, 5), nn.Linear(5, 3), scale

    def forward(self, x):
        y = self.last(self.first(x.flatten(1)).relu())
        return y * self.scale if self.scale else y


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(30, 30), nn.Linear(30, 30)

    def forward(self, x):
        return self.last(self.first(x))


def test_a_models_own_forward_takes_the_route_if_it_is_only_such_layers():
    assert_as_the_module(BASE, OwnForward(), clients(30))
    tied, frozen = network(30, 30, 30), network(30, 5, 3)
    tied[2].weight = tied[0].weight
    frozen[0].requires_grad_(False)
    dropping = nn.Sequential(nn.Linear(30, 5), nn.Dropout(), nn.Linear(5, 3))
    unbiased = nn.Sequential(nn.Linear(30, 3, bias=False))
    pruned = network(30, 5, 3)
    prune.remove(prune.l1_unstructured(pruned[0], "weight", 0.3), "weight")
    for model in (OwnForward(2.0), Backwards(), tied, frozen, dropping, unbiased, pruned):
        assert not trainer(BASE, model, clients(30)).dense


@pytest.mark.parametrize(
    "changes",
    [
        {"link.downlink.snr_db": 10},
        {"link.attack": {"name": "label-flip", "clients": 1}},
        {"algorithm.local_steps": 2},
    ],
    ids=str,
)
def test_clients_who_differ_in_weights_or_data_take_the_general_route(changes):
    assert not trainer(BASE | changes, network(30, 3), clients(30)).dense


def test_a_callback_that_changes_an_activation_is_followed():
    def metrics(first, later):
        model = network(30, 7, 3, activation=lambda: nn.LeakyReLU(first))
        change = lambda *_: setattr(model[1], "negative_slope", later)  # noqa: E731
        result = otaflsim.run(BASE, model=model, clients=clients(30), callbacks=[change])
        return result.metrics.drop(columns="train_seconds").iloc[1:]

    pd.testing.assert_frame_equal(metrics(0.1, 0.6), metrics(0.6, 0.6))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 20), st.integers(0, 99))
def test_a_batch_has_no_repeats_and_ignores_the_other_clients(held, size, round):
    ids = [7 * place for place in range(len(held))]
    together = draw_rows(Key(3), round, 1, ids, held, size)
    for client, count, rows in zip(ids, held, together, strict=True):
        assert len(set(rows) & set(range(count))) == len(rows) == min(count, size)
        assert np.array_equal(rows, draw_rows(Key(3), round, 1, [client], [count], size)[0])


def test_every_ordered_batch_is_equally_likely():
    drawn = draw_rows(Key(0), 0, 1, range(6000), [5] * 6000, 3)
    counts = np.unique(drawn, axis=0, return_counts=True)[1]
    assert len(counts) == 60 and stats.chisquare(counts).pvalue > 1e-3
