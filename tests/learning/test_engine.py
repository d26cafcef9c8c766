"""The engine against plain autograd on a copy of the module for each client."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parameters_to_vector

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.learning.engine import Engine, batched
from otaflsim.learning.engine.folding import FoldedNorm


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), nn.GroupNorm(1, 4, affine=False), nn.ReLU()),
        *(nn.Conv2d(4, 6, 2, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 3)),
    )


def batch_norm():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(2, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, stride=2, groups=2, bias=False)),
        *(nn.GroupNorm(2, 6), nn.Flatten(), nn.BatchNorm1d(24, affine=False), nn.Linear(24, 3)),
    )


def cnn1d():
    return nn.Sequential(
        *(nn.Flatten(2), nn.Conv1d(2, 4, 5, dilation=2), nn.BatchNorm1d(4), nn.GELU()),
        *(nn.MaxPool1d(2), nn.Linear(46, 5), nn.AdaptiveAvgPool1d(1), nn.Flatten()),
    )


def layer_norm():
    return nn.Sequential(
        *(nn.Conv2d(2, 3, 3), nn.LayerNorm([8, 8], bias=False), nn.Linear(8, 4), nn.LayerNorm(4)),
        *(nn.Flatten(), nn.LayerNorm(96, elementwise_affine=False), nn.Linear(96, 3)),
    )


def folded():
    """Both norms fold into their convolutions, and some of the gains are negative."""
    model = nn.Sequential(
        *(nn.Conv2d(2, 24, (3, 2), padding=(1, 0)), nn.BatchNorm2d(24, momentum=0.3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Conv2d(24, 2, 1), nn.Conv2d(2, 4, 1, bias=False)),
        *(nn.BatchNorm2d(4, affine=False), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)),
    )
    nn.init.normal_(model[1].weight)
    return model


def tied_and_frozen():
    shared = nn.Linear(6, 6, bias=False)
    model = nn.Sequential(nn.Flatten(), nn.Linear(200, 6), nn.Tanh(), shared, nn.Tanh(), shared)
    model[1].weight.requires_grad_(False)
    return model


def hooked():
    model = cnn()
    model[0].register_forward_hook(lambda module, inputs, output: output.sin())
    return model


def cumulative_batch_norm():
    return nn.Sequential(nn.Flatten(), nn.Linear(200, 3), nn.BatchNorm1d(3, momentum=None))


def spectral_norm():
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(200, 3)))


class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("offset", torch.arange(10.0))
        self.norm = nn.BatchNorm1d(20)
        self.recurrent = nn.GRU(10, 4, batch_first=True)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        states, _ = self.recurrent(self.norm(x.flatten(1, 2)) + self.offset / 10)
        return self.second(self.first(states[:, -1]).tanh()) + states[:, 0]


BATCHED = [cnn, batch_norm, cnn1d, layer_norm, folded, tied_and_frozen]
LOOPED = [hooked, cumulative_batch_norm, spectral_norm, Foreign]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def trainable(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def statistics(engine, module):
    rows = [module.get_buffer(name).flatten().double() for name in engine.buffer_layout]
    return torch.cat([torch.empty(0), *rows])


def derivatives(y, inputs):
    """The gradient of a loss on y, and the gradient of that gradient's squared norm."""
    options = {"allow_unused": True, "materialize_grads": True}
    first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True, **options)
    return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs, **options)


def problem(engine, sizes):
    start = engine.weights()
    weights = start + 0.05 * torch.randn(len(sizes), engine.size).to(start)
    return weights, torch.randn(sum(sizes), 2, 10, 10).to(start)


def forward(engine, weights, x, sizes, training=True, buffers=None, first=0):
    buffers = engine.buffers().repeat(len(sizes), 1) if buffers is None else buffers
    keys = [Key(0).child(first + i) for i in range(len(sizes))]
    return engine.forward(weights, x, sizes, buffers=buffers, training=training, keys=keys)


def by_engine(engine, weights, x, sizes, training):
    weights, x = weights.detach().requires_grad_(), x.detach().requires_grad_()
    buffers = engine.buffers().repeat(len(sizes), 1)
    y = forward(engine, weights, x, sizes, training, buffers)
    first, second = derivatives(y, [weights, x])
    return [y, *first, *second, buffers]


def by_autograd(engine, model, weights, x, sizes, training):
    results = []
    for row, samples in zip(weights, x.split(sizes), strict=True):
        module = copy.deepcopy(model).train(training)
        parameters = trainable(module)
        nn.utils.vector_to_parameters(row.clone(), parameters)
        samples = samples.clone().requires_grad_()
        y = module(samples)
        result = [y]
        for *to_weights, to_x in derivatives(y, [*parameters, samples]):
            result += [torch.cat([part.flatten() for part in to_weights])[None], to_x]
        results.append([*result, statistics(engine, module)[None].to(y)])
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def assert_same(actual, expected, tolerance=1e-10):
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        assert (a.cpu() - b).norm() <= tolerance * b.norm()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("sizes", [[4, 4, 4], [5, 3, 3, 9]])
@pytest.mark.parametrize("build", BATCHED + LOOPED)
def test_two_derivatives_and_statistics_equal_autograd(build, sizes, training, monkeypatch):
    monkeypatch.setattr(batched, "_CPU_TILE", 8)
    model = build().double()
    model(torch.randn(6, 2, 10, 10).double())
    before = copy.deepcopy(model.state_dict())
    engine = Engine(model)
    assert engine.concurrent == (build in BATCHED)
    case = (*problem(engine, sizes), sizes, training)
    assert_same(by_engine(engine, *case), by_autograd(engine, model, *case))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("build", [cnn, batch_norm, cnn1d, layer_norm, folded])
def test_clients_as_channel_groups_equal_autograd(build):
    model = build().double()
    engine = Engine(model)
    engine._run._grouped = False  # as on an accelerator
    case = (*problem(engine, [4, 4, 4]), [4, 4, 4], True)
    assert_same(by_engine(engine, *case), by_autograd(engine, model, *case))


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("shared", [True, False])
def test_float32_equals_autograd_to_rounding(compiled, shared):
    model, sizes = cnn(), [4, 4, 7]
    engine = Engine(model, compiled=compiled)
    weights, x = problem(engine, sizes)
    case = (weights[0].expand(3, -1) if shared else weights, x, sizes, True)
    assert_same(by_engine(engine, *case), by_autograd(engine, model, *case), 1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_a_folded_norm_in_float32_equals_autograd_to_rounding(training):
    model, sizes = folded(), [4, 7]
    engine = Engine(model)
    assert sum(isinstance(layer, FoldedNorm) for layer in engine._run.programs[True].layers) == 2
    case = (*problem(engine, sizes), sizes, training)
    assert_same(by_engine(engine, *case), by_autograd(engine, model, *case), 1e-4)


def test_a_folded_norm_keeps_the_small_variance_of_an_edge_filter():
    model = nn.Sequential(nn.Conv2d(1, 8, 2), nn.BatchNorm2d(8, eps=1e-9), nn.MaxPool2d(2))
    model[0].weight.data -= model[0].weight.data.mean((2, 3), keepdim=True)
    engine, x = Engine(model), torch.randn(6, 1, 1, 1) + 1e-3 * torch.randn(6, 1, 9, 9)
    found = forward(engine, engine.weights()[None], x, [6])
    assert_same([found], [model.double()(x.double())], 1e-3)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any), st.booleans())
def test_a_client_is_unaffected_by_its_chunk(sizes, looped):
    engine = Engine((hooked if looped else cnn)().double())
    weights, x = problem(engine, sizes)
    alone = [
        forward(engine, row[None], samples, [len(samples)])
        for row, samples in zip(weights, x.split(sizes), strict=True)
        if len(samples)
    ]
    assert_same([forward(engine, weights, x, sizes)], [torch.cat(alone)])


@pytest.mark.parametrize("looped", [True, False])
def test_dropout_follows_the_keys_alone(looped):
    model = nn.Sequential(nn.Linear(1, 500), nn.Dropout(0.2), nn.Dropout(0.5))
    if looped:
        model.register_forward_hook(lambda *_: None)
    engine = Engine(model)
    weights, x = torch.ones(3, engine.size), torch.zeros(24, 1)
    state = torch.get_rng_state()
    y = forward(engine, weights, x, [8, 8, 8])
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(y[16:], forward(engine, weights[2:], x[16:], [8], first=2))
    assert not torch.equal(y[:8], y[8:16])
    assert y.unique().tolist() == [0, 2.5]
    assert abs(y.mean() - 1) < 4 * (1.5 / y.numel()) ** 0.5
    assert (forward(engine, weights, x, [8, 8, 8], training=False) == 1).all()


@pytest.mark.parametrize("build", [batch_norm, Foreign])
def test_a_later_pass_may_update_the_statistics_before_an_earlier_backward(build):
    engine = Engine(build().double())
    weights, x = problem(engine, [4, 4])
    weights.requires_grad_()
    buffers = engine.buffers().repeat(2, 1)
    y = forward(engine, weights, x, [4, 4], False, buffers)
    expected = torch.autograd.grad(y.sum(), weights, retain_graph=True)
    forward(engine, weights, x, [4, 4], True, buffers)
    assert_same(torch.autograd.grad(y.sum(), weights), expected)


def test_attention_has_a_second_derivative():
    layer = nn.TransformerEncoderLayer(10, 2, 8, dropout=0, activation="gelu", batch_first=True)
    engine = Engine(nn.Sequential(nn.Flatten(1, 2), layer).double())
    weights, x = problem(engine, [2])
    assert torch.autograd.gradgradcheck(
        lambda w: forward(engine, w, x, [2]), weights.requires_grad_(), fast_mode=True
    )


def test_group_norm_refuses_a_third_derivative():
    engine = Engine(cnn())
    weights, x = problem(engine, [2])
    y = forward(engine, weights.requires_grad_(), x, [2])
    (gradient,) = torch.autograd.grad(y.sum(), weights, create_graph=True)
    with pytest.raises(NotImplementedError, match="two derivatives"):
        torch.autograd.grad(gradient.square().sum(), weights, create_graph=True)


def test_layout_and_module_with():
    model = Foreign()
    engine = Engine(model)
    assert list(engine.layout) == [name for name, _ in model.named_parameters()]
    assert list(engine.buffer_layout) == ["norm.running_mean", "norm.running_var"]
    assert torch.equal(engine.weights(), parameters_to_vector(model.parameters()))
    weights, buffers = torch.randn(engine.size), torch.rand(40)
    other = engine.module_with(weights, buffers)
    assert other.second.weight is other.first.weight
    assert torch.equal(other.first.bias, weights[engine.layout["first.bias"]])
    assert torch.equal(Engine(other).weights(), weights)
    assert torch.equal(Engine(other).buffers(), buffers)
    assert torch.equal(engine.weights(), parameters_to_vector(model.parameters()))


def test_a_changing_buffer_of_unknown_purpose_is_refused():
    class Drifting(Foreign):
        def forward(self, x):
            self.offset += 1
            return super().forward(x)

    engine = Engine(Drifting())
    with pytest.raises(InputError, match="offset"):
        forward(engine, *problem(engine, [2]), [2])


def test_sizes_must_describe_x():
    engine = Engine(cnn())
    with pytest.raises(ValueError, match="each client"):
        forward(engine, *problem(engine, [2, 2]), [2, 3])


def test_threads_change_nothing():
    engine = Engine(cnn())
    cases = [(*problem(engine, [16, 16]), [16, 16], True) for _ in range(8)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda case: by_engine(engine, *case), cases))
    for case, result in zip(cases, results, strict=True):
        assert_same(result, by_engine(engine, *case), 0)


@pytest.mark.parametrize("build", [*BATCHED, hooked])
def test_nothing_leaves_the_device(build):
    engine = Engine(build().to("meta"))
    results = by_engine(engine, *problem(engine, [4, 4, 3]), [4, 4, 3], True)
    assert all(result.is_meta for result in results)


@pytest.mark.parametrize("build", BATCHED + LOOPED)
def test_cuda_equals_the_cpu(build, cuda):
    model, sizes = build().double(), [4, 4, 3]
    engine = Engine(model)
    weights, x = problem(engine, sizes)
    actual = by_engine(Engine(model.to(cuda)), weights.to(cuda), x.to(cuda), sizes, True)
    assert_same(actual, by_engine(engine, weights, x, sizes, True), 1e-8)
