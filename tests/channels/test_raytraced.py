import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from otaflsim.channels import raytraced
from otaflsim.channels.base import CHANNELS, Grid
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.links import make_link

INSTALLED = any(importlib.metadata.distributions(name="sionna-rt"))
needs_rt = pytest.mark.skipif(not INSTALLED, reason="needs the rt extra")
TABLE = {"name": "raytraced", "positions": 16}


@pytest.mark.skipif(INSTALLED, reason="the rt extra is installed")
def test_the_missing_extra_is_named():
    with pytest.raises(InputError, match=r"\.\[rt\]"):
        CHANNELS.build(TABLE).draw(Key(0), [0], Grid())


def test_each_client_needs_a_position():
    with pytest.raises(InputError, match=r"channel\.positions: .*raise it to 17"):
        CHANNELS.build(TABLE).draw(Key(0), [0], Grid(population=17))


@needs_rt
def test_direct_paths_obey_friis():
    channel = CHANNELS.build({**TABLE, "max_depth": 0})
    amplitudes, _, departures, arrivals = (part[:, 0] for part in channel._traced())
    np.testing.assert_allclose(departures, -arrivals, atol=1e-5)
    distance = (27 - 1.5) / departures[:, 2]
    np.testing.assert_allclose(amplitudes, 299_792_458 / 3.5e9 / (4 * np.pi * distance), rtol=0.03)


@needs_rt
@pytest.mark.parametrize("path_loss", [False, True])
def test_clients_fade_about_the_stated_mean(path_loss):
    channel = CHANNELS.build({**TABLE, "path_loss": path_loss, "speed_mps": 10})
    grids = (Grid(antennas=2, population=16, round=t, instants=(1e-3,)) for t in range(100))
    draws = [channel.draw(Key(0), range(16), grid) for grid in grids]
    gains = torch.stack([taps.gains for taps in draws])
    means = torch.fft.fft(gains, 256).abs().mean(dim=(1, 2, 3)).numpy()
    assert means.mean() == pytest.approx(1, abs=4 * means.std() / 10 + 0.01)
    assert not torch.allclose(draws[0].gains_at[0], draws[0].gains)


@needs_rt
def test_waveform_equals_symbol_without_noise():
    updates = torch.randn(4, 300, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    table = {"sigma_g": 0, "channel": TABLE}
    sampled = make_link(table).aggregate(updates, capture=True)
    on_bins = make_link(table | {"fidelity": "symbol"}).aggregate(updates)
    torch.testing.assert_close(sampled.estimate, on_bins.estimate, rtol=0, atol=1e-10)


@needs_rt
def test_tracing_repeats():
    channel = CHANNELS.build(TABLE)
    first = channel._traced()
    raytraced._trace.cache_clear()
    np.testing.assert_equal(channel._traced(), first)


def test_other_channels_work_where_the_ray_tracer_cannot_start(tmp_path):
    """Installed second, sionna-rt replaces the package's __init__.py with its own."""
    [installed] = importlib.util.find_spec("sionna").submodule_search_locations
    shutil.copytree(installed, tmp_path / "sionna", ignore=shutil.ignore_patterns("rt"))
    (tmp_path / "sionna" / "__init__.py").write_text("from . import rt")
    (tmp_path / "sionna" / "rt.py").write_text("raise ImportError('no LLVM')")
    script = f"""
import sys, numpy, otaflsim
sys.path.insert(0, {str(tmp_path)!r})
otaflsim.make_link({{"channel": "sionna-rayleigh"}}).aggregate(numpy.ones((2, 8)))
assert sys.modules["sionna.phy"].__file__.startswith(sys.path[0])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
