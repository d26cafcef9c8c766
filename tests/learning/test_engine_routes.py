"""Traced models and factored gradients, against the module itself run client by client."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._C._functorch import is_batchedtensor
from torch.nn import functional as F

import otaflsim
from otaflsim.core.keys import Key
from otaflsim.data import Samples
from otaflsim.experiments import checks
from otaflsim.learning.cohort import Cohort, Task
from otaflsim.learning.engine import Engine, batched
from otaflsim.learning.engine.mapped import Mapped
from otaflsim.learning.models import MODELS
from otaflsim.learning.models.residual import Residual


class Net(nn.Module):
    """Layers for samples [2, 10, 10], joined by the function ``how``."""

    def __init__(self, how):
        super().__init__()
        self.how, self.calls = how, 0
        self.head, self.dense = nn.Linear(12, 3), nn.Linear(64, 12)
        self.conv, self.inner = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 3, padding="same")
        self.norm, self.drop = nn.BatchNorm2d(4), nn.Dropout2d(0.3)
        self.gain = nn.Parameter(torch.ones(3))
        self.register_buffer("centre", torch.full((2, 1, 1), 0.1))

    def forward(self, x, mask=None):
        assert mask is None
        return self.how(self, x)

    def top(self, x):
        return self.head(self.dense(F.max_pool2d(x, 2).flatten(1)).relu())


def tutorial(net, x):
    x = F.max_pool2d(F.relu(net.conv(x), inplace=True), 2)
    return F.log_softmax(net.head(F.relu(net.dense(x.view(-1, 64)))), dim=1)


def residual(net, x):
    x = net.conv(x - net.centre)
    y = net.norm(net.inner(x))
    y += x
    return net.top(torch.cat([y[:, :2].tanh(), x[:, 2:] * y.mean((1, 2, 3), keepdim=True)], 1))


def dropping(net, x):
    x = net.drop(torch.max_pool2d(net.conv(x), 2))
    count, _, _, _ = x.shape
    x = F.dropout(net.dense(x.reshape(count, x.size(1) * 16)), 0.5, net.training)
    return net.head(x if net.training else 2 * x)


def counting(net, x):
    net.calls += 1
    return net.top(net.conv(x)) / net.calls


def keeping(net, x):
    net.last = net.conv(x)
    return net.top(net.last)


def without_gradient(net, x):
    with torch.no_grad():
        x = net.conv(x)
    return net.top(x)


def aliased(net, x):
    x = y = net.conv(x)
    y += 1
    return net.top(x * y)


def dropping_by_position(net, x):
    return net.top(torch.dropout(net.conv(x).flatten(1), 0.5, net.training).view(-1, 4, 8, 8))


def projecting(net, x):
    net.head.weight.data.clamp_(-9, 9)
    return net.top(net.conv(x))


def in_half_precision(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        return net.top(net.conv(x))


def skipping(net, x):
    x = net.conv(x)
    return net.top(x if COIN.random() < 1e-9 else net.inner(x))


def hooking(net, x):
    if (x := net.conv(x)).requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-1e12, 1e12))
    return net.top(x)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: gradient.clamp(-9, 9))


def sized_by_its_weights(net, x):
    return net.top(net.conv(x)) / (net.head.weight.shape[1] + net.head.weight.size(0))


COIN = random.Random(0)
TRACED = [tutorial, residual, dropping, dropping_by_position, sized_by_its_weights]
MAPPED = [
    without_gradient,
    aliased,
    lambda net, x: net.top(net.conv(x) + net.conv(net.centre.expand(1, 2, 3, 3))),
    lambda net, x: net.top(net.conv(x - x.mean(0))),
    lambda net, x: net.top(net.conv(x)) / x.size(0),
    lambda net, x: net.top(net.conv(x)) * net.gain.detach(),
    lambda net, x: net.top(net.drop(net.norm(net.conv(x)))) * net.gain,
    lambda net, x: F.dropout(net.top(net.conv(x))),
    lambda net, x: net.top(net.conv(x.reshape(len(x), 2, 10, 10))),
]
LOOPED = {
    counting: "keeps calls",
    keeping: "its own attributes",
    projecting: ".data",
    in_half_precision: "autocast",
    skipping: "its own attributes",
    hooking: ".requires_grad",
    lambda net, x: Clipped.apply(net.top(net.conv(x))): "autograd.Function",
    lambda net, x: net.top(net.conv(-x if net.gain.max() > 9 else x)): "branches",
    lambda net, x: net.top(net.conv(-x if net.norm.running_var[0] > 9 else x)): "branches",
    lambda net, x: net.top(net.conv(x if x.sum() > 0 else -x)): "branches",
    lambda net, x: net.top(net.conv(x + torch.randn_like(x))): "random numbers",
    lambda net, x: net.top(net.conv(x + torch.randn(10))): "random numbers",
    lambda net, x: net.top(net.conv(x if random.random() < 2 else -x)): "random numbers",
    lambda net, x: net.top(net.conv(x if np.random.rand() < 2 else -x)): "random numbers",
    lambda net, x: net.top(net.conv(x + x.histc(10))): "it uses histc",
    lambda net, x: net.top(net.conv(x)) * (1 + is_batchedtensor(x)) * net.gain: "other results",
}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def looped(model):
    engine = Engine(model)  # without a sample, nothing is traced
    assert not engine.concurrent
    return engine


def results(engine, weights, x, sizes, training):
    weights, buffers = weights.clone().requires_grad_(), engine.buffers().repeat(len(sizes), 1)
    keys = [Key(1).child(n) for n in range(len(sizes))]
    y = engine.forward(weights, x, sizes, buffers=buffers, training=training, keys=keys)
    (first,) = torch.autograd.grad(y.sin().sum(), weights, create_graph=True)
    return y, first, *torch.autograd.grad(first.square().sum(), weights), buffers


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("how", TRACED)
def test_a_traced_model_gives_its_own_derivatives_statistics_and_dropout(how, training, dtype):
    model, sizes = Net(how).to(dtype), [4, 4, 7]
    x = torch.randn(15, 2, 10, 10, dtype=dtype)
    engine = Engine(model, sample=x[:2])
    assert (engine.concurrent, engine.slow_because) == (True, "")
    assert engine.layers[-1] == "head"
    case = engine.weights() + 0.05 * torch.randn(3, engine.size, dtype=dtype), x, sizes, training
    for found, wanted in zip(results(engine, *case), results(looped(model), *case), strict=True):
        assert (found - wanted).norm() <= 500 * torch.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("how", MAPPED)
def test_a_model_that_tracing_would_change_is_right_under_vmap(how, training):
    model, sizes = Net(how).double(), [4, 4, 7]
    x = torch.randn(15, 2, 10, 10).double()
    engine = Engine(model, sample=x[:2])
    case = engine.weights() + 0.05 * torch.randn(3, engine.size).double(), x, sizes, training
    torch.testing.assert_close(results(engine, *case), results(looped(model), *case))
    assert isinstance(engine._run, Mapped) and not engine._run.has_looped


def test_functional_pooling_reaches_the_kernel():
    assert Engine(Net(tutorial), compiled=False, sample=torch.ones(2, 2, 10, 10)).convolution


@pytest.mark.parametrize(("how", "cause"), LOOPED.items())
def test_a_model_that_a_fast_route_would_change_runs_client_by_client(how, cause):
    sample = torch.randn(2, 2, 10, 10)
    model = Net(how)
    before = torch.get_rng_state()
    engine = Engine(model, sample=sample)
    assert not engine.concurrent and cause in engine.slow_because
    assert torch.equal(torch.get_rng_state(), before) and model.calls == 0


def test_the_built_in_resnet_is_traced_and_equals_its_module():
    model = MODELS.build("resnet18").initialise((3, 8, 8), 3, Key(0)).double()
    x, engine = torch.randn(4, 3, 8, 8).double(), Engine(model)
    assert engine.concurrent
    cohort = cohort_of(engine, [Samples(x, torch.arange(4) % 3)])
    gradient, _ = cohort.gradient(cohort.weights, cohort.batch("full"))
    F.cross_entropy(model(x), torch.arange(4) % 3).backward()
    wanted = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert (gradient[0] - wanted).norm() < 1e-9 * wanted.norm()


def test_a_built_in_block_beside_a_layer_that_mixes_samples_is_checked():
    model = nn.Sequential(Residual(2, 2), nn.Flatten(), nn.Linear(200, 3), nn.Softmax(dim=0))
    assert isinstance(Engine(model, sample=torch.randn(2, 2, 10, 10))._run, Mapped)


def squeezing(net, x):
    return net.head(net.dense(F.max_pool2d(net.conv(x), 2).view(-1, 64, 1).squeeze()))


@pytest.mark.parametrize("sizes", [[3, 1], [1, 1]])
@pytest.mark.parametrize("how", [squeezing, lambda net, x: squeezing(net, x).sum(-1)])
def test_a_lone_sample_keeps_the_axis_that_the_model_squeezes(how, sizes):
    model, x = Net(how).double(), torch.randn(sum(sizes), 2, 10, 10).double()
    traced = Engine(model, sample=x)
    assert traced.concurrent
    for engine in (traced, looped(model)):
        y, *_ = results(engine, engine.weights().repeat(2, 1), x, sizes, True)
        torch.testing.assert_close(y, model(x))


def test_sizing_chunks_gives_no_model_a_lone_sample():
    x = torch.randn(1, 2, 10, 10)
    engine = Engine(Net(lambda net, x: squeezing(net, x).log_softmax(1)), sample=x)
    assert engine.activations(x) == 200 + 4 * 64 + 12 + 3 + 3


def test_the_slow_route_is_named_once_and_the_fast_ones_never(capsys):
    checks._note_slow_route.cache_clear()
    x, y = torch.randn(8, 2, 10, 10), torch.arange(8) % 3
    run = partial(otaflsim.run, {"rounds": 1, "device": "cpu"}, clients=[(x, y, x, y)] * 2)
    run(model=Net(tutorial))
    run(model=Net(without_gradient))
    assert capsys.readouterr().err == ""
    for _ in range(2):
        run(model=Net(keeping))
    assert capsys.readouterr().err.count("client by client") == 1


def cohort_of(engine, train):
    task, count = Task(engine, train, 3, Key(0)), len(train)
    return Cohort(task, range(count), engine.weights(), engine.buffers(), [{}] * count, Key(0), 0)


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(200, 30, bias=False), nn.Tanh(), nn.Linear(30, 3))


def tied():
    twice = nn.Linear(30, 30)
    model = nn.Sequential(nn.Flatten(), nn.Linear(200, 30), twice, nn.Tanh(), twice)
    model[1].weight.requires_grad_(False)
    return model


def on_rows():
    return nn.Sequential(nn.Flatten(2), nn.Linear(100, 40), nn.Flatten(), nn.Linear(80, 3))


def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(200, 30), nn.LayerNorm(30), nn.Linear(30, 3))


BUILDS = [dense, tied, on_rows, normed, *(partial(Net, how) for how in (*TRACED, aliased, keeping))]


@pytest.mark.parametrize("build", BUILDS)
@given(sizes=st.lists(st.sampled_from([2, 2, 3, 40]), min_size=1, max_size=4), tile=st.booleans())
def test_factored_steps_equal_those_of_flat_weights(build, sizes, tile):
    torch.manual_seed(len(sizes))
    train = [Samples(torch.randn(m, 2, 10, 10).double(), torch.arange(m) % 3) for m in sizes]
    engine = Engine(build().double(), sample=train[0].x)
    if tile and engine.concurrent:
        engine._run._cpu_tile = 5
    ours, plain = cohort_of(engine, train), cohort_of(engine, train)

    def gradient(at):
        at = at.detach().requires_grad_()
        return torch.autograd.grad(plain.loss(at, plain.batch(30)).sum(), at)[0]

    adapted, flat = ours.weights, plain.weights
    for _ in range(2):
        adapted, norm = ours.descend(adapted, ours.batch(30), 0.1)
        flat = flat - 0.1 * (inner := gradient(flat))
        torch.testing.assert_close(norm, inner.norm(dim=1))
    found, wanted = ours.gradient(adapted, ours.batch(30))[0], gradient(flat)
    assert (found - wanted).norm() <= 1e-10 * wanted.norm()
    torch.testing.assert_close(ours.buffers, plain.buffers)


def test_a_step_of_a_dense_layer_leaves_its_matrix_shared():
    train = [Samples(torch.randn(m, 2, 10, 10), torch.arange(m) % 3) for m in (4, 4, 3)]
    cohort = cohort_of(Engine(dense()), train)
    adapted, _ = cohort.descend(cohort.weights, cohort.batch(4), 0.1)
    assert adapted.dense["1.weight"].stride(0) == 0 and list(adapted.steps) == ["1.weight"]


@given(st.lists(st.integers(0, 5), min_size=2, max_size=5).filter(any))
def test_padding_unequal_clients_changes_nothing(sizes):
    model = Net(tutorial).double()
    x = torch.randn(sum(sizes), 2, 10, 10).double()
    engine = Engine(model, sample=torch.randn(2, 2, 10, 10).double())
    case = engine.weights() + 0.05 * torch.randn(len(sizes), engine.size).double(), x, sizes, True
    wanted, run = results(engine, *case), engine._run
    run._grouped, engine._run = False, partial(batched.Batched._padded, run)
    torch.testing.assert_close(results(engine, *case), wanted)


def test_large_float32_products_equal_float64():
    model = nn.Sequential(nn.Linear(300, 400), nn.Tanh(), nn.Linear(400, 300))
    x, found = torch.randn(3, 32, 300), []
    for dtype in (torch.float32, torch.float64):
        train = [Samples(own.to(dtype), torch.arange(32) % 3) for own in x]
        cohort = cohort_of(Engine(model.to(dtype)), train)
        adapted, _ = cohort.descend(cohort.weights, cohort.batch(32), 0.5)
        found.append(cohort.gradient(adapted, cohort.batch(32))[0])
    assert (found[0] - found[1]).norm() < 1e-5 * found[1].norm()


@given(*(st.integers(1, most) for most in (4, 5, 3)), st.integers(0, 2), st.booleans())
def test_a_filter_as_large_as_its_image_equals_torchs(side, taps, stride, padding, is_signal):
    taps = min(taps, side + 2 * padding)
    conv = (nn.Conv1d if is_signal else nn.Conv2d)(2, 3, taps, stride, padding)
    model = nn.Sequential(conv, nn.Flatten()).double()
    x = torch.randn(4, 2, *[side] * (2 - is_signal), dtype=torch.float64)
    engine = Engine(model)  # without a sample, no check would catch a wrong route
    assert engine.concurrent
    y, gradient, *_ = results(engine, engine.weights()[None], x, [4], True)
    wanted = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    assert torch.allclose(y, model(x))
    assert torch.allclose(gradient[0], torch.cat([part.flatten() for part in wanted]))


def test_a_traced_model_computes_with_the_frozen_weights_themselves():
    model, x = Net(tutorial), torch.randn(4, 2, 10, 10)
    model.dense.requires_grad_(False)
    engine = Engine(model, sample=x)
    assert engine.concurrent
    assert engine.size == sum(p.numel() for p in model.parameters() if p.requires_grad)
    model.dense.weight.mul_(2)  # a copy would not follow
    y, *_ = results(engine, engine.weights().repeat(2, 1), x, [2, 2], False)
    assert torch.allclose(y, model(x), atol=1e-6)
