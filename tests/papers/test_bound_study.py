import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

from otaflsim.core.errors import InputError
from otaflsim.figures import plot
from otaflsim.links import make_link
from otaflsim.papers.bound_study import DIMENSION, START, Point, measure, run_study


def losses(point, w):
    """f_n at w [N, d], for every client."""
    a, c = (torch.tensor(kind).repeat(point.clients // 2, 1) for kind in point.kinds())
    return (a * (1 - torch.cos(w - c))).sum(dim=1)


def meta(point, w):
    """F, ∇F and the uploads at w [d], by autograd."""
    copies = w.expand(point.clients, -1).clone().requires_grad_()
    (inner,) = torch.autograd.grad(losses(point, copies).sum(), copies, create_graph=True)
    adapted = copies - point.alpha * inner
    total = losses(point, adapted).sum()
    exact, uploads = torch.autograd.grad(total, [copies, adapted])
    return total.item() / point.clients, exact.mean(dim=0), uploads


def through_the_link(point, seed, fidelity):
    channel = {"name": "nakagami", "mu_h": point.mu_h, "sigma_h": point.sigma_h}
    link = make_link({"sigma_g": point.sigma_g, "channel": channel, "fidelity": fidelity})
    w, total = torch.full((DIMENSION,), START, dtype=torch.float64), 0.0
    for round_ in range(point.rounds):
        _, gradient, uploads = meta(point, w)
        total += gradient.square().sum().item()
        w = w - point.beta * link.aggregate(uploads, seed=seed, round=round_).estimate
    return total / point.rounds


def test_without_randomness_it_equals_autograd_through_the_waveform_link():
    point = Point(mu_h=0.7, sigma_h=0, sigma_g=0, clients=4, rounds=30)
    assert measure(point, 1)[0] == pytest.approx(through_the_link(point, 0, "waveform"), rel=1e-10)


@pytest.mark.parametrize("channel", [{"sigma_h": 0.5, "mu_h": 1.5}, {"sigma_h": 0, "sigma_g": 0.1}])
def test_with_fading_or_noise_it_agrees_with_the_link(channel):
    point = Point(clients=4, alpha=0.1, beta=2, heterogeneity=0.6, rounds=100, **channel)
    fast = measure(point, 400)
    slow = np.array([through_the_link(point, seed, "symbol") for seed in range(8)])
    error = fast.std() * np.sqrt(1 / len(slow) + 1 / len(fast))
    assert abs(slow.mean() - fast.mean()) < 3.5 * error
    # The channel's share stands well clear of that tolerance.
    quiet = measure(Point(**vars(point) | {"sigma_h": 0, "sigma_g": 0}), 1)[0]
    assert fast.mean() - quiet > 7 * error


@pytest.mark.parametrize("heterogeneity", [0.0, 0.4, 1.0])
def test_the_constants_hold(heterogeneity):
    point = Point(heterogeneity=heterogeneity, alpha=0.5, clients=2)
    theorem = point.theorem()
    for w in torch.tensor(np.random.default_rng(0).uniform(-4, 4, (60, DIMENSION))):
        _, gradient, uploads = meta(point, w)
        assert uploads.norm(dim=1).max() <= theorem.G
        change = (meta(point, w + 1e-4)[1] - gradient).norm() / (1e-4 * DIMENSION**0.5)
        assert change <= theorem.meta_smoothness
        values = losses(point, w.expand(2, -1))
        assert (values - values.mean()).square().max() <= theorem.sigma

    def objective(entry):
        return meta(point, torch.full((DIMENSION,), entry, dtype=torch.float64))[0]

    best = minimize_scalar(objective, bounds=(-1, 2)).fun
    assert theorem.gap == pytest.approx(objective(START) - best, abs=1e-6)


@given(
    st.builds(
        Point,
        mu_h=st.floats(0.1, 3),
        sigma_h=st.floats(0.01, 3),
        sigma_g=st.floats(0, 2),
        clients=st.sampled_from([2, 10, 10**6]),
        alpha=st.floats(0, 1),
        beta=st.floats(1e-3, 5),
        heterogeneity=st.floats(0, 1),
        rounds=st.integers(1, 200),
    )
)
def test_the_corrected_bound_holds_for_any_step_size(point):
    assert measure(point, 8).mean() <= point.theorem().corrected()


def test_the_study_refutes_the_printed_bound():
    point = Point(clients=10**6, rounds=5000)
    assert measure(point, 2).min() > point.theorem().printed()


def test_the_figure_redraws_from_its_csv(tmp_path):
    table = run_study(tmp_path, quick=True, axes={"alpha": [0, 0.3], "clients": [2, 100]})
    assert list(table["key"]) == ["alpha", "alpha", "clients", "clients"]
    assert (table["measured"] < table["corrected"]).all()
    plot(tmp_path / "theorem1.csv", out=tmp_path / "again.pdf")
    assert (tmp_path / "again.pdf").read_bytes() == (tmp_path / "theorem1.pdf").read_bytes()


@pytest.mark.parametrize("axes", [{"clients": [3]}, {"sigma_g": [-1]}, {"mu": [1]}])
def test_bad_settings_are_refused(tmp_path, axes):
    with pytest.raises(InputError, match=next(iter(axes))):
        run_study(tmp_path, axes=axes)
