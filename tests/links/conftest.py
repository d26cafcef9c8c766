from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[2]
collect_ignore = ["test_flower.py"]  # `make test-flower` names it, and installs Flower


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def echoes():
    """A cheap multipath channel: five Rayleigh taps."""
    return {"name": f"{ROOT}/channels/custom_channel.py:Exponential", "taps": 5}


@pytest.fixture(scope="session")
def updates():
    """Makes seeded updates [clients, d] that share a mean and differ in size."""

    def make(clients=4, d=75, dtype=torch.float64):
        rng = np.random.default_rng(clients + d)
        rows = rng.normal(size=d) + rng.normal(size=(clients, d))
        return torch.from_numpy(rows * np.linspace(1, 0.5, clients)[:, None]).to(dtype)

    return make


@pytest.fixture(scope="session")
def assert_mean():
    """Checks that independent samples have the expected mean, within four standard errors."""

    def check(samples, expected):
        samples = np.asarray(samples, dtype=float)
        error = samples.std() / np.sqrt(samples.size)
        assert samples.mean() == pytest.approx(expected, abs=4 * error)
        assert error <= 0.08 * abs(expected) or expected == 0, "too few samples to tell"

    return check
