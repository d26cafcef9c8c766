"""The few differences between Sionna 2 (PyTorch) and Sionna 1 (TensorFlow)."""

from __future__ import annotations

import importlib
import inspect
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec, module_from_spec
from typing import Any

from otaflsim.channels.multipath import Paths, Request
from otaflsim.core.devices import gpus
from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np, torch

_GENERATOR_IN_USE = threading.RLock()


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Undo any use or reseeding of Python's and torch's global generators."""
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=range(gpus())):
            yield
    finally:
        random.setstate(state)


@cache
def phy() -> Any:
    """Import ``sionna.phy`` without disturbing the global random generators.

    A plain import reseeds torch or, on TensorFlow, draws from ``random``.
    """
    with global_generators_kept():
        try:
            importlib.import_module("sionna")
        except ImportError:
            # Installed second, sionna-rt replaces sionna/__init__.py with one that starts the ray
            # tracer, which fails without a GPU or LLVM. No other channel needs that file to run.
            if spec := find_spec("sionna"):
                sys.modules["sionna"] = module_from_spec(spec)
        return importlib.import_module("sionna.phy")


def _on_tensorflow() -> bool:
    return hasattr(type(phy().config), "tf_rng")


def options() -> dict[str, str]:
    """Return the keywords that make a Sionna object independent of its global configuration."""
    return {"precision": "double"} | ({} if _on_tensorflow() else {"device": "cpu"})


def specification(model: type, version: str) -> dict[str, str]:
    """Return the keywords that make a model follow this ``version`` of TR 38.901.

    Before Sionna 2.1, all models follow V16.1.
    """
    if "spec_version" in inspect.signature(model).parameters:
        return {"spec_version": version}
    if version != "16.1":
        raise InputError(
            f"channel.spec_version: the installed Sionna has only V16.1 of TR 38.901; "
            f'set "16.1", or install sionna-no-rt>=2.1 for V{version}'
        )
    return {}


def tensor(values: list[Any]) -> Any:
    """Convert ``values`` to an array that can be multiplied with Sionna's own tensors."""
    return np.array(values) if _on_tensorflow() else torch.from_numpy(np.array(values))


def line_array(antennas: int, carrier_hz: float) -> Any:
    """Build a horizontal line of isotropic, vertically polarised antennas, spaced by λ/2."""
    panel = phy().channel.tr38901.PanelArray
    return panel(1, antennas, "single", "V", "omni", carrier_hz, **options())


@contextmanager
def seeded(key: Key) -> Iterator[None]:
    """Seed the generators that all Sionna objects share, and restore them afterwards.

    Every device's generator is seeded, because a user's objects are on Sionna's default device.
    That is a GPU if there is one.
    """
    with _GENERATOR_IN_USE, ExitStack() as restore:
        config, seed = phy().config, key.integer()
        if _on_tensorflow():
            restore.callback(config.tf_rng.reset, config.tf_rng.state.numpy())
            config.tf_rng.reset_from_seed(seed)
        else:
            for generator in map(config.torch_rng, config.available_devices):
                restore.callback(generator.set_state, generator.get_state())
                generator.set_state(key.torch(generator.device).get_state())
        restore.callback(config.py_rng.setstate, config.py_rng.getstate())
        config.py_rng.seed(seed)
        bits = config.np_rng.bit_generator
        restore.callback(setattr, bits, "state", bits.state)
        bits.state = key.child("sionna").numpy().bit_generator.state
        yield


def call(model: Any, batch: int, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """Call a Sionna model, and return its path gains and its delays as numpy arrays.

    The gains are [batch, rx, rx antennas, tx, tx antennas, paths, steps].
    """
    steps, rate_hz, skipped = request.steps, request.rate_hz, 0
    if request.seconds is not None:
        # Sionna puts step k at k / rate. A rate for each step then reaches any time, but for k = 0.
        with np.errstate(divide="ignore"):
            rates = np.arange(1, len(request.seconds) + 1) / request.seconds
        steps, rate_hz, skipped = len(rates) + 1, tensor([1.0, *rates]), 1
    with seeded(request.fading):
        gains, delays = model(batch, steps, rate_hz)
    return array(gains)[..., skipped:].astype(complex), array(delays).astype(float)


def one_link_each(model: Any, request: Request) -> Paths:
    """Draw paths from a model with one transmitter, with one member of its batch per client."""
    gains, delays = call(model, len(request.clients), request)
    pairs = gains[:, 0, :, 0].reshape(len(gains), -1, *gains.shape[-2:])
    return Paths(pairs, delays[:, 0, 0])


def array(tensor: Any) -> np.ndarray:
    """Convert one of Sionna's tensors to a numpy array."""
    return tensor.numpy(force=True) if isinstance(tensor, torch.Tensor) else np.asarray(tensor)
