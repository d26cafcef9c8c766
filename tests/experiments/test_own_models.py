"""Models as people write them: each takes plain torch's step, or is refused with a remedy."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import otaflsim
from otaflsim import InputError
from otaflsim.learning.engine import Engine
from otaflsim.learning.models import MODELS

pytestmark = pytest.mark.usefixtures("seeded_torch")


class Net(nn.Module):
    """Its head is declared first. ``how(net, x)`` is the forward pass."""

    def __init__(self, how=None, **parts):
        super().__init__()
        self.head, self.body = nn.Linear(6, 3), nn.Linear(4, 6)
        self.how = how or (lambda net, x: net.plain(x))
        for name, part in parts.items():
            setattr(self, name, part)

    def plain(self, x):
        return self.head(self.body(x).tanh())

    def forward(self, x):
        return self.how(self, x)


def filtered():
    def how(net, x):
        return net.plain(torch.fft.irfft(torch.fft.rfft(x) * net.taps * net.turn))

    net = Net(how).double()
    net.taps = nn.Parameter(torch.randn(3, dtype=torch.complex128))
    net.register_buffer("turn", torch.randn(3, dtype=torch.complex128))
    return net


def frozen():
    net = Net().double()
    net.body.requires_grad_(False)
    return net


def embedded():
    return Net(lambda net, x: net.plain(net.table(x).mean(1)), table=nn.Embedding(9, 4)).double()


SOUND = {
    "complex": filtered,
    "frozen": frozen,
    "tokens": embedded,
    "logits attribute": lambda: Net(lambda n, x: SimpleNamespace(logits=n.plain(x))).double(),
    "logits entry": lambda: Net(lambda n, x: {"hidden": x, "logits": n.plain(x)}).double(),
    "small logits": lambda: Net(lambda n, x: n.plain(x) / 100 + 1 / 3).double(),
    "log-softmax": lambda: Net(lambda n, x: n.plain(x).log_softmax(1)).double(),
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_fomaml_round_equals_plain_torch(make_clients, exact, kind):
    net, clients = SOUND[kind](), make_clients(tokens=9 * (kind == "tokens"))
    expected = copy.deepcopy(net)
    for x, y, *_ in clients:
        own = copy.deepcopy(net)
        optimizer = torch.optim.SGD(own.parameters(), lr=0.3)
        for _ in range(2):
            optimizer.zero_grad()
            out = own(x)
            out = out["logits"] if isinstance(out, dict) else getattr(out, "logits", out)
            nn.functional.cross_entropy(out, y).backward()
            optimizer.step()
        for shared, mine in zip(expected.parameters(), own.parameters(), strict=True):
            shared.data -= 0 if mine.grad is None else 0.2 * mine.grad / 3
    found = otaflsim.run(exact("fomaml", alpha=0.3, beta=0.2), model=net, clients=clients).model
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        return 2 * gradient


def cached(net, x):
    if not hasattr(net, "kept"):
        net.kept = net.body.weight.detach().clone()
    return net.head(x @ net.kept.T)


@pytest.mark.parametrize(
    ("how", "name", "remedy"),
    [
        (lambda n, x: checkpoint(n.plain, x, use_reentrant=False), "fomaml", "checkpointing off"),
        (
            lambda n, x: n.head(checkpoint(n.body, x.requires_grad_(), use_reentrant=True)),
            "fedavg",
            "checkpointing off",
        ),
        (cached, "fomaml", "keeps the attribute kept"),
        (lambda n, x: n.plain(x).softmax(1), "fedavg", "second softmax"),
        (lambda n, x: n.plain(x).softmax(1) if n.training else n.plain(x), "fomaml", "softmax"),
        (lambda n, x: n.plain(x) if n.training else n.plain(x).softmax(1), "fomaml", "softmax"),
        (lambda n, x: n.plain(x).softmax(1) + 1e-4, "fedavg", "second softmax"),
        (lambda n, x: n.plain(x).softmax(0), "fedavg", "second softmax"),
        (lambda n, x: n.plain(x).sigmoid(), "fedavg", "second softmax"),
        (lambda n, x: Once.apply(n.plain(x)), "maml", "no second derivative.*use fomaml"),
        (lambda n, x: (n.plain(x), x), "fomaml", "returns a tuple"),
        (lambda n, x: {"scores": n.plain(x)}, "fomaml", "returns a dict"),
        (lambda n, x: n.plain(x) * 1j, "fomaml", "real logits"),
        (lambda n, x: (n.plain(x), x) if n.training else n.plain(x), "fomaml", "returns a tuple"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(
    make_clients, exact, tmp_path, how, name, remedy
):
    with pytest.raises(InputError, match=f"model: .*{remedy}"):
        otaflsim.run(exact(name), tmp_path / "run", Net(how), make_clients())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["fedper", "fedrep", "fedbabu"])
def test_the_head_is_the_last_layer_to_run(make_clients, exact, tmp_path, name):
    net, clients = Net().double(), make_clients()
    in_order = nn.Sequential(net.body, nn.Tanh(), net.head)
    found = otaflsim.run(exact(name), tmp_path, net, clients)
    expected = otaflsim.run(exact(name), None, in_order, clients)
    assert found.server_model.head.weight.equal(net.head.weight)
    torch.testing.assert_close(found.server_model.body.weight, expected.server_model[0].weight)
    np.testing.assert_allclose(found.metrics.test_loss, expected.metrics.test_loss)


@pytest.mark.parametrize("name", MODELS.builtin)
def test_built_in_models_run_in_the_order_of_their_weights(name):
    shape = (2, 64) if name == "cnn1d" else (3, 32, 32)
    engine = Engine(MODELS.build(name).build(shape, 3), sample=torch.randn(2, *shape))
    assert engine.layers == engine.declared_layers


def test_lazy_layers_start_from_the_seed_and_the_users_copy_stays_lazy(make_clients, exact):
    net = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Tanh(), nn.Linear(5, 3))
    first, again, other = (
        otaflsim.run(exact(beta=0, top={"seed": seed}), None, net, make_clients()).model[0].weight
        for seed in (0, 0, 1)
    )
    assert first.shape == (5, 4) and first.equal(again) and not first.equal(other)
    assert net[0].has_uninitialized_params()


def test_tokens_come_from_a_file_whole(tmp_path, exact):
    x = np.random.default_rng(0).integers(9, size=(90, 5))
    np.savez(tmp_path / "a.npz", x=x, y=x[:, 0] % 3)
    x[77, 2] = 9
    np.savez(tmp_path / "b.npz", x=x, y=x[:, 0] % 3)

    def run(file, **keys):
        data = {"path": tmp_path / file, "clients": 3, "partition": "iid"} | keys
        return otaflsim.run(exact(top={"data": data}), tmp_path / "run", net)

    net = embedded()
    with pytest.raises(InputError, match=r'data\.scaling = "tokens"'):
        run("a.npz")
    with pytest.raises(InputError, match=r"holds 9.*a row for each"):
        run("b.npz", scaling="tokens")
    trained = run("a.npz", scaling="tokens").model
    found = otaflsim.load(tmp_path / "run", model=embedded()).predict(x[:4])
    torch.testing.assert_close(found, trained(torch.from_numpy(x[:4])))


def test_frozen_weights_are_neither_sent_nor_copied_for_each_client(make_clients, exact):
    addresses = []

    def how(net, x):
        if x.isfinite().all():  # a branch on values keeps it from being traced
            addresses.append(net.body.weight.data_ptr())
        return net.plain(x)

    net = Net(how).double()
    net.body.requires_grad_(False)
    config = exact("fomaml", rounds=2) | {"link.scheme": "analog"}
    result = otaflsim.run(config, None, net, make_clients())
    alone = otaflsim.run(config, None, nn.Linear(6, 3), make_clients(shape=(6,)))
    assert len(set(addresses[-18:])) == 1  # two rounds of two passes, and the last test
    assert result.metrics.channel_uses.equals(alone.metrics.channel_uses)


def test_one_sample_is_too_few_to_adapt_batch_norm(make_clients, exact):
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    with pytest.raises(InputError, match="adapt_samples is one sample"):
        otaflsim.run(exact(adapt_samples=1), None, net, make_clients())
