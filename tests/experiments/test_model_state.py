"""Models with hooks, derived weights or state of their own, against a plain torch loop."""

import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune

import otaflsim
from otaflsim import InputError

pytestmark = [
    pytest.mark.usefixtures("seeded_torch"),
    pytest.mark.filterwarnings("ignore:Full backward hook"),
]


class Net(nn.Module):
    """``how(net, h)`` acts between the two layers."""

    def __init__(self, how=lambda net, h: h, **parts):
        super().__init__()
        self.body, self.head, self.how = nn.Linear(4, 6).double(), nn.Linear(6, 3).double(), how
        vars(self).update(parts)

    def forward(self, x):
        return self.head(self.how(self, self.body(x).tanh()))


def having(change):
    def build():
        net = Net()
        with warnings.catch_warnings(action="ignore"):
            change(net)
        return net

    return build


def masked_after_accumulation(weight):
    weight.grad[::2] = 0


def guided(net):
    """The backward hook reads what the same client's forward hook kept."""
    net.head.register_forward_hook(lambda layer, x, _: setattr(layer, "gate", x[0].detach() > 0))
    net.head.register_full_backward_hook(lambda layer, given, _: (given[0] * layer.gate,))


def centred(net, h):
    if net.training:
        net.centre = 0.7 * net.centre + 0.3 * h.detach().mean(0)
    return h - net.centre


def started(net, h):
    if net.training:
        net.centre.lerp_(h.detach().mean(0), 1.0 if net.is_first else 0.3)
        net.is_first = False
    return h - net.centre


def counted(net, h):
    net.steps += net.training
    return h * (1 + net.steps / 4)


def cooled(net, h):
    net.heat *= 0.9 if net.training else 1
    return h * net.heat


def caching(net, h):
    if net.rows != len(h):
        net.rows, net.ramp = len(h), torch.linspace(0.5, 1, len(h))[:, None]
    net.last = h
    return h * net.ramp


def growing(net, h):
    if len(h) > net.rows:
        net.rows, net.ramp = len(h), torch.arange(len(h))[:, None].cos()
    return h * net.ramp[: len(h)]


def watched(net, h):
    net.most = max(net.most, len(h))
    net.tally["passes"] += 1
    net.high += int((h > 0.99).sum())
    return h


def sized(net, h):
    net.rows, net.calls = len(h), net.calls + 1
    return h.view(net.rows, -1)


def with_buffer(how, name, value):
    net = Net(how)
    net.register_buffer(name, value)
    return net


def zeros():
    return torch.zeros(6, dtype=torch.float64)


MODELS = {
    "forward hook": having(lambda n: n.body.register_forward_hook(lambda m, x, y: y * m.bias)),
    "enclosing hook": having(
        lambda n: n.body.register_forward_hook(lambda m, x, y: y * n.head.bias[0])
    ),
    "backward hook": having(guided),
    "clipping hook": having(lambda n: n.body.weight.register_hook(lambda g: g.clamp(-0.01, 0.02))),
    "decaying hook": having(lambda n: n.head.bias.register_hook(lambda g, b=n.head.bias: g + b)),
    "accumulation hook": having(
        lambda n: n.head.weight.register_post_accumulate_grad_hook(masked_after_accumulation)
    ),
    "pruning": having(lambda n: prune.l1_unstructured(n.head, "weight", 0.5)),
    "old weight norm": having(lambda n: nn.utils.weight_norm(n.head)),
    "weight norm": having(lambda n: parametrizations.weight_norm(n.head)),
    "old spectral norm": having(lambda n: nn.utils.spectral_norm(n.body)),
    "spectral norm": having(lambda n: parametrizations.spectral_norm(n.body)),
    "moving mean": lambda: Net(centred, centre=zeros()),
    "moving mean in a buffer": lambda: with_buffer(centred, "centre", zeros()),
    "flag": lambda: Net(started, centre=zeros(), is_first=True),
    "counter": lambda: Net(counted, steps=0),
    "counter in a buffer": lambda: with_buffer(counted, "steps", torch.tensor(0)),
    "temperature": lambda: Net(cooled, heat=2),
    "cache": lambda: Net(caching, rows=0, ramp=None),
    "growing cache": lambda: Net(growing, rows=5, ramp=torch.arange(5)[:, None].cos()),
    "diagnostics": lambda: Net(watched, most=5, high=0, tally={"passes": 0}),
    "batch size": lambda: Net(sized, rows=1, calls=0),
}
STATE = "centre", "is_first", "steps", "heat"


def built(kind):
    torch.manual_seed(1)
    return MODELS[kind]()


def held(net):
    return net.state_dict() | {name: vars(net)[name] for name in STATE if name in vars(net)}


def averaged(kind, nets):
    """A new model that holds the mean of all that ``nets`` hold."""
    net, each = built(kind), [held(own) for own in nets]
    for name, first in each[0].items():
        mean = sum(own[name] for own in each) / len(each)
        if name in net.state_dict():
            net.state_dict()[name].copy_(mean)
        else:
            setattr(net, name, mean if isinstance(first, torch.Tensor) else type(first)(mean))
    return net


def plain_fedavg(kind, clients, rounds):
    server = built(kind)
    for _ in range(rounds):
        nets = [averaged(kind, [server]) for _ in clients]
        for net, (x, y, *_) in zip(nets, clients, strict=True):
            optimizer = torch.optim.SGD(net.parameters(), lr=0.3, momentum=0.9)
            for _ in range(2):
                optimizer.zero_grad()
                cross_entropy(net(x), y).backward()
                optimizer.step()
        server = averaged(kind, nets)
    return server.eval()


@pytest.fixture
def fedavg(exact):
    keys = {"local_steps": 2, "learning_rate": 0.3, "weighting": "uniform"}
    return lambda rounds=2: exact("fedavg", rounds=rounds, **keys) | {"eval_every": 1}


@pytest.mark.parametrize("kind", MODELS)
def test_fedavg_equals_a_plain_loop(make_clients, fedavg, kind):
    clients = make_clients(count=2)
    result, plain = (
        otaflsim.run(fedavg(), None, built(kind), clients),
        plain_fedavg(kind, clients, 2),
    )
    torch.testing.assert_close(held(result.model), held(plain))
    loss = np.mean([cross_entropy(plain(x), y).item() for *_, x, y in clients])
    assert result.metrics.test_loss.iloc[-1] == pytest.approx(loss)
    for layer in ("body", "head"):  # a derived weight is up to date before any pass
        found, wanted = (net.eval().get_submodule(layer).weight for net in (result.model, plain))
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("kind", ["clipping hook", "pruning", "weight norm"])
def test_maml_equals_plain_autograd(make_clients, exact, kind):
    clients, net = make_clients(count=1), built(kind)
    (x, y, *_), weights = clients[0], list(net.parameters())
    inner = torch.autograd.grad(cross_entropy(net(x), y), weights, create_graph=True)
    adapted = built(kind)
    for own, slope in zip(adapted.parameters(), inner, strict=True):
        own.data -= 0.3 * slope.detach()
    outer = torch.autograd.grad(cross_entropy(adapted(x), y), list(adapted.parameters()))
    curved = torch.autograd.grad(inner, weights, outer)
    wanted = [w - 0.2 * (g - 0.3 * h) for w, g, h in zip(weights, outer, curved, strict=True)]
    found = otaflsim.run(exact("maml", alpha=0.3, beta=0.2), None, built(kind), clients).model
    torch.testing.assert_close(list(found.parameters()), wanted)


@pytest.mark.parametrize("kind", ["pruning", "old weight norm", "weight norm"])
def test_a_head_with_a_derived_weight_is_one_whole_layer(make_clients, exact, kind):
    net, clients = built(kind), make_clients()
    server = otaflsim.run(exact("fedper", local_steps=2), None, net, clients).server_model
    torch.testing.assert_close(server.head.state_dict(), net.head.state_dict())
    assert not server.body.weight.equal(net.body.weight)
    shared = otaflsim.run(exact("knn-per", local_steps=2, interpolation=0), None, net, clients)
    loss = np.mean([cross_entropy(shared.model(x), y).item() for *_, x, y in clients])
    assert shared.metrics.test_loss.iloc[-1] == pytest.approx(loss)


def test_state_in_attributes_resumes_and_loads(make_clients, fedavg, tmp_path):
    clients = make_clients(count=2)
    for rounds in (1, 3):
        otaflsim.run(fedavg(rounds), tmp_path, built("flag"), clients)
    loaded = otaflsim.load(tmp_path, model=built("flag")).model
    torch.testing.assert_close(held(loaded), held(plain_fedavg("flag", clients, 3)))


def test_only_numbers_that_a_pass_reads_stand_in_the_way_of_privacy(make_clients, fedavg):
    config, clients = (
        fedavg(1) | {"link.scheme": "analog", "link.privacy.clip_norm": 1},
        make_clients(),
    )
    found = otaflsim.run(config, None, built("batch size"), clients).model
    torch.manual_seed(1)
    torch.testing.assert_close(held(found), held(otaflsim.run(config, None, Net(), clients).model))
    with pytest.raises(InputError, match=r"link\.privacy: .*steps"):
        otaflsim.run(config, None, built("counter"), clients)


def test_all_draws_of_a_model_and_its_hooks_follow_the_seed(make_clients, fedavg):
    net = Net(lambda _, h: h * random.uniform(0.5, 1) + np.random.normal())
    net.body.weight.register_hook(lambda gradient: gradient + torch.randn_like(gradient))

    def trained(**top):
        before = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
        weight = otaflsim.run(fedavg(1) | top, None, net, make_clients()).model.body.weight
        assert before == (
            random.getstate(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )
        random.random(), np.random.normal(), torch.rand(1)
        return weight

    first = trained()
    assert first.allclose(trained(chunk_size=1)) and not first.allclose(trained(seed=1))


def bounded(net, h):
    net.head.weight.data = net.head.weight.data.renorm(2, 0, 5.0)
    return h


def bounded_later(net, h):
    if (counted(net, h), net.steps)[1] > 3:
        net.head.bias.data.clamp_(-0.01, 0.01)
    return h


def cooled_later(net, h):
    return cooled(net, h) if (counted(net, h), net.steps)[1] > 3 else h


def shifted_later(net, h):
    if (counted(net, h), net.steps)[1] == 5:
        net.shift = h.detach().mean(0)
    return h if net.shift is None else h - net.shift


def reversed_later(net, h):
    """Only the gradient changes."""
    net.tally["passes"] += net.training
    return h if net.tally["passes"] < 9 else 2 * h.detach() - h


def remembering(net, h):
    net.seen.append(h.detach().mean(0))
    return h - torch.stack(net.seen).mean(0)


def centred_from_nothing(net, h):
    net.centre = h.detach().mean(0) if net.centre is None else net.centre
    return centred(net, h)


def averaging_teacher(net, h):
    net.teacher.data.lerp_(net.head.bias.data, 0.1)
    return h


def with_teacher():
    net = Net(averaging_teacher)
    net.teacher = nn.Parameter(torch.zeros(3).double(), requires_grad=False)
    return net


class Merging(Net):
    def train(self, mode=True):
        if mode != self.training:
            self.body.bias.data += (-1 if mode else 1) * self.head.weight.data[0]
        return super().train(mode)


def tied_too_early():
    net = Net(lambda net, h: h @ net.turned @ net.turned.T)
    net.turned = net.head.weight.T
    return net


GLOBAL = {}


def reading_a_global():
    GLOBAL["net"] = Net(lambda _, h: h * GLOBAL["net"].body.bias)
    return GLOBAL["net"]


def stepping(weight):
    weight.grad = None


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Net(bounded), r"writes .*head\.weight"),
        (lambda: Net(bounded_later, steps=0), r"writes .*head\.bias"),
        (with_teacher, "writes .*teacher"),
        (Merging, r"eval\(\) writes .*body\.bias"),
        (lambda: Net(cooled_later, steps=0, heat=2.0), "attribute heat "),
        (lambda: Net(shifted_later, steps=0, shift=None), "attribute shift "),
        (lambda: Net(reversed_later, tally={"passes": 0}), "attribute tally "),
        (lambda: Net(lambda n, h: h * n.own.random(), own=random.Random(0)), "own is a generator"),
        (lambda: Net(remembering, seen=[]), "attribute seen "),
        (lambda: Net(centred_from_nothing, centre=None), "attribute centre "),
        (lambda: Net(lambda n, h: h + n.low.resize_(6).zero_(), low=zeros()[:0]), "resizes low"),
        (tied_too_early, "reads turned"),
        (reading_a_global, r"body\.bias through a global"),
        (lambda: Net(lock=threading.Lock()), "lock .*copied"),
        (lambda: Net(lambda _, h: h * OWN_GENERATOR.random()), "generator of its own"),
        (
            having(lambda n: n.head.bias.register_post_accumulate_grad_hook(stepping)),
            "hook on head",
        ),
    ],
)
def test_what_no_route_can_follow_is_refused_by_its_cause(make_clients, fedavg, build, cause):
    net = build()
    before = {name: values.clone() for name, values in net.state_dict().items()}
    with pytest.raises(InputError, match=f"^model: .*{cause}"):
        otaflsim.run(fedavg(3), None, net, make_clients())
    torch.testing.assert_close(net.state_dict(), before)


def test_gradient_hooks_are_neither_lost_on_the_way_to_workers_nor_in_the_identity(
    make_clients, fedavg, tmp_path
):
    net, clients = nn.Linear(4, 3), make_clients()
    otaflsim.run(fedavg(1), tmp_path / "run", net, clients)
    net.bias.register_hook(torch.sign)
    with pytest.raises(InputError, match="different experiment"):
        otaflsim.run(fedavg(2), tmp_path / "run", net, clients)
    with pytest.raises(InputError, match="hooks on its gradients"):
        config = fedavg(1) | {"sweep.seed": [0, 1]}
        otaflsim.sweep(config, tmp_path / "sweep", model=net, clients=clients, workers=2)
