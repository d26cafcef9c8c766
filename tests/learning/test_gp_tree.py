import numpy as np
import pytest
import torch
from scipy.special import expit

import otaflsim
from otaflsim.learning import gp_tree


@pytest.mark.parametrize("c", [0.01, 1.0, 6.0])
def test_polya_gamma_has_its_laplace_transform(c):
    omega = gp_tree.polya_gamma(torch.full((20_000,), c).double(), np.random.default_rng(0))
    values = np.exp(-3 * omega.numpy())
    expected = np.cosh(c / 2) / np.cosh(np.sqrt((c**2 / 2 + 3) / 2))
    assert values.mean() == pytest.approx(expected, abs=4 * values.std() / len(values) ** 0.5)


def test_the_posterior_mean_equals_importance_sampling():
    rng = np.random.default_rng(0)
    z = torch.from_numpy(rng.standard_normal((4, 3)))
    joint = gp_tree.kernel(z, z) + 1e-3 * torch.eye(4)
    kappa = torch.tensor([0.5, -0.5, 0.5]).double()
    omega = gp_tree.gibbs(joint[:3, :3], kappa, rng, chains=3000, sweeps=20)
    means, variances = gp_tree.predictive(joint[:3, :3], joint[:3, 3:], kappa, omega)

    prior = rng.multivariate_normal(np.zeros(4), joint.numpy(), 400_000)
    likelihood = expit(2 * kappa.numpy() * prior[:, :3]).prod(1)
    for ours, power in ((means.numpy(), 1), ((variances + means**2).numpy(), 2)):
        values = prior[:, 3] ** power
        expected = np.average(values, weights=likelihood)
        error = np.linalg.norm(likelihood * (values - expected)) / likelihood.sum()
        assert ours.mean() == pytest.approx(
            expected, abs=4 * np.hypot(error, ours.std() / 3000**0.5)
        )


def test_the_tree_parts_distant_classes_first_and_gives_probabilities():
    centres = torch.tensor([[9.0, 0, 2], [0, 9, 2], [9, 0, -2], [0, 9, -2]])
    y = torch.arange(4).repeat(15)
    z = centres[y] + 0.1 * torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
    tree = gp_tree.GpTree(z, y + 1, np.random.default_rng(0), chains=5, sweeps=5)
    assert [side.tolist() for side in tree.nodes[0]] == [[1, 3], [2, 4]]
    probabilities = tree.predict(z, y + 1, centres, classes=6)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(4))
    assert probabilities.argmax(1).tolist() == [1, 2, 3, 4]


def test_pfedgp_learns_an_embedding(tiny):
    config = tiny(
        rounds=8,
        eval_every=4,
        algorithm={"name": "pfedgp", "chains": 3, "local_steps": 3},
        data__partition="iid",
    )
    loss = otaflsim.run(config | {"link.scheme": "ideal", "data.clients": 5}).metrics["loss"]
    assert loss[2] < 0.9 * loss[1]


def test_chains_that_take_turns_predict_the_same(monkeypatch):
    z, y = torch.from_numpy(np.random.default_rng(0).normal(size=(12, 3))), torch.arange(12) % 3

    def predicted():
        tree = gp_tree.GpTree(z, y, np.random.default_rng(1), chains=5, sweeps=2)
        return tree.predict(z, y, z[:4], 3)

    together = predicted()
    monkeypatch.setattr(gp_tree, "_FACTORED_VALUES", 2 * 12**2)
    torch.testing.assert_close(predicted(), together, rtol=1e-12, atol=0)
