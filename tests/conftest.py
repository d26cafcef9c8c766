import re
import sys
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

try:
    from hypothesis import settings
except ModuleNotFoundError:
    # A GPU host may lack it, and some CUDA tests share a module with property tests.
    stand_in = MagicMock(given=lambda *_, **__: pytest.mark.skip(reason="needs hypothesis"))
    stand_in.settings.return_value = lambda test: test
    sys.modules["hypothesis"], settings = stand_in, stand_in.settings

# Test processes run side by side, one to a core.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
CURVES = {}


@pytest.fixture(scope="session")
def real_data():
    """The folder of genuine data files beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the genuine data files are not beside this checkout")
    return folder


def pytest_ignore_collect(collection_path, config):
    """Under ``-m cuda``, import no module without CUDA tests, as it may need a missing package."""
    if config.option.markexpr == "cuda" and collection_path.match("test_*.py"):
        return not re.search(r"\bcuda\b", collection_path.read_text(encoding="utf-8")) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker("cuda")


@pytest.fixture(autouse=version("sionna-no-rt") < "2.1")
def only_version_of_tr_38_901(monkeypatch):
    """An older Sionna refuses the default version, so its tests run on the one that it has."""
    monkeypatch.setattr("otaflsim.channels.backend.specification", lambda model, version: {})


@pytest.fixture(autouse=True)
def saving_at_every_evaluation(monkeypatch):
    """These runs end within the second that two saves are apart."""
    monkeypatch.setattr("otaflsim.experiments.record.LEAST_SECONDS", 0)


@pytest.fixture(autouse=True)
def one_curve_of_each_kind(monkeypatch):
    """Drawing takes longer than a tiny run, so tables of the same form share a learning curve."""
    from otaflsim.figures import run_summary

    def draw(metrics, path):
        kind = tuple(metrics), min(len(metrics), 2), np.isfinite(metrics.to_numpy(float)).all()
        if kind in CURVES:
            path.write_bytes(CURVES[kind])
        else:
            run_summary(metrics, path)
            CURVES[kind] = path.read_bytes()

    monkeypatch.setattr("otaflsim.figures.run_summary", draw)


@pytest.fixture(scope="session")
def rough_caches():
    names = [f"channels.base.{name}" for name in ("_calibrate", "_client_scales", "_covariance")]
    names += ["links.schemes.inversion._truncation", "links.schemes.biased_inversion._rising_yield"]
    return {name: cache(resolve_name(f"otaflsim.{name}").__wrapped__) for name in names}


@pytest.fixture
def rough(monkeypatch, rough_caches):
    """A channel's statistics are measured from few draws, for tests that do not check them."""
    sizes = {
        "channels.multipath.Multipath._calibration_draws": 256,
        "channels.link_level.TDL._calibration_draws": 256,
        "channels.multipath._VISITS": 2,
        "links.schemes.inversion._TRIAL_BATCHES": 1,
    }
    # The caches are swapped too, so that no other test is given these values.
    for name, value in (sizes | rough_caches).items():
        monkeypatch.setattr(f"otaflsim.{name}", value)


@pytest.fixture
def host_draws():
    """Every draw is the CPU's, however large, so that a device's values can be compared."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("otaflsim.core.draws.LARGE", 2**62)
        yield patch


@pytest.fixture
def cuda(host_draws):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda")


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """An .npz file of four Gaussian classes in six dimensions."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=600)
    x = 1.5 * rng.standard_normal((4, 6))[y] + rng.standard_normal((600, 6))
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, x_train=x[:400], y_train=y[:400], x_test=x[400:], y_test=y[400:])
    return path


@pytest.fixture
def tiny(blobs):
    """Makes a config that trains in a blink, with changes by dotted key."""

    def config(**changes):
        base = {"rounds": 6, "eval_every": 2, "device": "cpu", "data.path": str(blobs)}
        base |= {"data.clients": 6, "model.name": "mlp", "model.hidden": [8]}
        return base | {key.replace("__", "."): value for key, value in changes.items()}

    return config


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process and a scratch folder: (status, stdout, stderr)."""
    from otaflsim.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["otaflsim", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
