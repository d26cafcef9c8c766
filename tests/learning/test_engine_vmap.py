"""Models that run under vmap, and whole runs of each fast route, against the module in a loop."""

import copy

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import otaflsim
from otaflsim.core.keys import Key
from otaflsim.learning.engine import Engine, mapped
from otaflsim.learning.engine.mapped import Mapped
from otaflsim.learning.models import MODELS

SIZES = [4, 6, 4, 1, 6, 4]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


class Text(nn.Module):
    """Reads 5 tokens, of which 0 pads. ``how(net, h, padding)`` acts on h [B, 5, 8]."""

    def __init__(self, how, body=None):
        super().__init__()
        self.table, self.places = nn.Embedding(7, 8, padding_idx=0), nn.Parameter(torch.randn(5, 8))
        self.how, self.body, self.head, self.rows = how, body, nn.Linear(8, 7), 5
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.how(self, self.table(x) + self.places, x == 0).mean(1))


def encoder(dropout=0.0, **options):
    layer = nn.TransformerEncoderLayer(8, 2, 6, dropout, "gelu", batch_first=True, **options)
    return Text(lambda net, h, padding: net.body(h, src_key_padding_mask=padding), layer)


def future():
    return torch.ones(5, 5, dtype=torch.bool).triu(1)


def decoder():
    def how(net, h, _):
        h = h.transpose(0, 1).contiguous()
        return net.body(h, h[:3].sin(), future(), tgt_is_causal=True).transpose(0, 1)

    return Text(how, nn.TransformerDecoderLayer(8, 2, 6, 0.0, "gelu", norm_first=True, bias=False))


def weighing(average=True, **options):
    def how(net, h, padding):
        mask = h.new_ones(2 * len(h), 5, 5).cumsum(0).tril().sin() if average else future()
        padding = -2.0 * padding.to(h) if average else None
        y, weights = net.body(h, h.cos(), h.sin(), padding, True, mask, average)
        return y * weights.square().flatten(1).mean(1)[:, None, None]

    return Text(how, nn.MultiheadAttention(8, 2, batch_first=True, **options))


def by_hand(net, h, padding):
    q = h.view(len(h), 5, 2, 4).transpose(1, 2)
    causal = F.scaled_dot_product_attention(q, q.sin(), q, is_causal=True, scale=0.3)
    # Only padding may be seen, so some queries see nothing.
    masked = F.scaled_dot_product_attention(q, q, q.cos(), padding[:, None, None])
    return net.body((causal + masked).transpose(1, 2).flatten(2))


def frozen():
    model = encoder()
    model.body.self_attn.requires_grad_(False)
    model.body.norm1.requires_grad_(False)
    return model


BUILDS = {
    "encoder": encoder,
    "frozen": frozen,
    "decoder": decoder,
    "mean weights": weighing,
    "each head's weights": lambda: weighing(average=False),
    "left to torch": lambda: weighing(add_bias_kv=True),
    "by hand": lambda: Text(by_hand, nn.RMSNorm(8)),
    "mixing": lambda: Text(lambda net, h, _: net.body(h - h.mean(0) / 2), nn.BatchNorm1d(5)),
}


def tokens(count):
    x = torch.randint(7, (count, 5))
    x[:, 0] = x[:, 0].clamp_min(1)
    return x


def mapped_engine(model):
    engine = Engine(model, sample=torch.arange(1, 11).view(2, 5) % 6 + 1)  # it shows no padding
    assert isinstance(engine._run, Mapped), engine.slow_because
    return engine


def by_engine(engine, weights, x, sizes, training=True, first=0):
    weights, buffers = weights.clone().requires_grad_(), engine.buffers().repeat(len(sizes), 1)
    keys = [Key(1).child(first + n) for n in range(len(sizes))]
    y = engine.forward(weights, x, sizes, buffers=buffers, training=training, keys=keys)
    (slope,) = torch.autograd.grad(y.sin().sum(), weights, create_graph=True)
    return y, slope, *torch.autograd.grad(slope.square().sum(), weights), buffers


def by_torch(model, weights, x, sizes, training=True):
    def gradient(value, parameters):
        parts = torch.autograd.grad(value, parameters, create_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])[None]

    results = []
    for row, samples in zip(weights, x.split(sizes), strict=True):
        own = copy.deepcopy(model).train(training)
        parameters = [p for p in own.parameters() if p.requires_grad]
        nn.utils.vector_to_parameters(row.clone(), parameters)
        with sdpa_kernel(SDPBackend.MATH):
            y = own(samples)
        slope = gradient(y.sin().sum(), parameters)
        running = [b for name, b in own.named_buffers() if "running" in name]
        statistics = torch.cat([row[:0], *running])[None]
        results.append((y, slope, gradient(slope.square().sum(), parameters), statistics))
    return tuple(map(torch.cat, zip(*results, strict=True)))


def problem(engine, sizes=SIZES):
    weights = engine.weights() + 0.05 * torch.randn(len(sizes), engine.size).double()
    return weights, tokens(sum(sizes)), sizes


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", BUILDS)
def test_two_derivatives_and_statistics_equal_plain_torch(kind, training):
    model = BUILDS[kind]().double()
    engine = mapped_engine(model)
    case = *problem(engine), training
    torch.testing.assert_close(by_engine(engine, *case), by_torch(model, *case))
    assert not engine._run.has_looped


def test_cutting_equal_clients_into_passes_changes_nothing(monkeypatch):
    model = encoder().double()
    engine = mapped_engine(model)
    case = problem(engine, [3] * 7)
    by_engine(engine, *case)
    (trial,) = engine._run._trials.values()
    monkeypatch.setattr(mapped, "_CPU_VALUES", 2 * trial.values)
    torch.testing.assert_close(by_engine(engine, *case), by_torch(model, *case))


def test_dropout_follows_each_clients_key_in_any_chunk():
    engine, state = mapped_engine(encoder(dropout=0.3).double()), torch.get_rng_state()
    assert torch.equal(torch.get_rng_state(), state)
    weights, x = engine.weights().repeat(3, 1), tokens(4).repeat(3, 1)
    state = torch.get_rng_state()
    together = by_engine(engine, weights, x, [4] * 3)
    alone = [by_engine(engine, weights[:1], x[:4], [4], first=n) for n in range(3)]
    torch.testing.assert_close(together, tuple(map(torch.cat, zip(*alone, strict=True))))
    assert not alone[0][0].allclose(alone[1][0])
    assert torch.equal(torch.get_rng_state(), state) and not engine._run.has_looped


def test_attention_drops_the_weights_that_torch_would():
    body = nn.MultiheadAttention(8, 2, dropout=0.4, batch_first=True)
    model = Text(lambda net, h, _: net.body(h, h, h, need_weights=False)[0], body).double()
    engine = mapped_engine(model)
    case = problem(engine)
    torch.testing.assert_close(by_engine(engine, *case), by_engine(Engine(model), *case))


def drawing(net, h, _):
    return h + torch.randn_like(h) if len(h) > 5 else h


def branching(net, h, _):
    return -h if len(h) > 5 and h.sum() > 0 else h


def caching(net, h, _):
    if len(h) > net.rows:
        net.rows = len(h)
    return h


def clipping(net, h, _):
    if len(h) > 5 and h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return h


@pytest.mark.parametrize("how", [drawing, branching, caching, clipping])
def test_what_only_a_large_batch_does_runs_client_by_client(how):
    model = Text(how).double()
    engine = mapped_engine(model)
    case = problem(engine)
    torch.testing.assert_close(by_engine(engine, *case), by_engine(Engine(model), *case))
    assert [case[0][0] for case, trial in engine._run._trials.items() if trial.obstacle] == [6]


def test_a_write_that_only_a_large_batch_makes_is_refused_and_reaches_no_weight():
    def how(net, h, _):
        if len(h) > 5:
            net.places.detach().zero_()
        return h

    engine = mapped_engine(Text(how).double())
    weights, buffers = engine.weights()[None], engine.buffers()[None]
    with pytest.raises(otaflsim.InputError, match=r"writes .*places"):
        engine.forward(weights, tokens(6), [6], buffers=buffers, training=True, keys=[Key(0)])
    assert weights[0].equal(engine.weights())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mask_check", [True, False])
def test_a_stack_of_encoders_zeroes_its_padding_in_a_test_as_under_plain_torch(mask_check):
    model = encoder()
    model.body = nn.TransformerEncoder(model.body, 2, mask_check=mask_check)
    x = torch.randint(1, 7, (6, 5))
    x[2:, 3:] = 0
    engine = Engine(model, sample=x[:2])
    assert isinstance(engine._run, Mapped) == mask_check
    weights, options = engine.weights().repeat(2, 1), {"training": False, "keys": [Key(0)] * 2}
    with torch.no_grad():
        found = engine.forward(weights, x, [3, 3], buffers=weights[:, :0], **options)
        torch.testing.assert_close(found, torch.cat([model.eval()(own) for own in x.chunk(2)]))


def dense():
    return nn.Sequential(nn.Linear(40, 30), nn.LayerNorm(30), nn.Tanh(), nn.Linear(30, 3))


def clients_of(draw):
    """One client has less than a batch, and so little less that the traced route pads it."""
    held = [(draw(size), torch.arange(size) % 3) for size in (9, 14, 7, 12, 12)]
    return [(x, y, draw(len(x) // 2), y[: len(x) // 2]) for x, y in held]


RUNS = {
    "transformer": (encoder, tokens),
    "mixing": (BUILDS["mixing"], tokens),
    "LayerNorm": (dense, lambda count: torch.randn(count, 40)),
    "conv4": (
        lambda: MODELS.build({"name": "conv4", "pools": 2}).build((1, 4, 4), 3),
        lambda count: torch.randn(count, 1, 4, 4),
    ),
    "cnn1d": (
        lambda: MODELS.build({"name": "cnn1d", "channels": [3, 4]}).build((2, 9), 3),
        lambda count: torch.randn(count, 2, 9),
    ),
}


@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [*((kind, "fomaml") for kind in RUNS), ("transformer", "maml"), ("mixing", "fedavg")],
)
def test_a_run_logs_what_it_would_client_by_client(kind, algorithm, capsys):
    build, draw = RUNS[kind]
    model, clients = build(), clients_of(draw)
    config = {"rounds": 2, "eval_every": 2, "device": "cpu", "dtype": "float64"}
    config |= {"algorithm.name": algorithm, "algorithm.batch_size": 8}
    fast = otaflsim.run(config, None, model, clients)
    assert "client by client" not in capsys.readouterr().err
    model.register_forward_hook(lambda *_: None)
    slow = otaflsim.run(config, None, model, clients)
    found, wanted = (result.metrics.filter(regex="(?<!_seconds)$") for result in (fast, slow))
    pd.testing.assert_frame_equal(found, wanted, rtol=1e-8, atol=1e-12)
    torch.testing.assert_close(fast.model.state_dict(), slow.model.state_dict())


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.noise = dense(), 0

    def forward(self, x):
        return self.body(x + self.noise * torch.randn_like(x) if self.noise else x)


def test_a_callback_may_move_a_model_to_the_slow_route():
    model, clients = Noisy(), clients_of(lambda count: torch.randn(count, 40))
    config = {"rounds": 2, "eval_every": 1, "device": "cpu", "dtype": "float64", "chunk_size": 1}

    def trained(given):
        def add_noise(row, _):
            given.noise = row["round"]

        return otaflsim.run(config, None, given, clients, callbacks=add_noise).server_model

    hooked = copy.deepcopy(model)
    hooked.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(trained(model).state_dict(), trained(hooked).state_dict())
