"""The few differences between Sionna 2 (PyTorch) and Sionna 1 (TensorFlow)."""

from __future__ import annotations

import importlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from otaflsim.channels.multipath import Paths, Request
from otaflsim.core.devices import gpus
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
    """``sionna.phy``, whose import reseeds torch, or on TensorFlow draws from ``random``."""
    with global_generators_kept():
        return importlib.import_module("sionna.phy")


def _on_tensorflow() -> bool:
    return hasattr(type(phy().config), "tf_rng")


def options() -> dict[str, str]:
    """Keywords for every Sionna object: the same numbers whatever its global configuration."""
    return {"precision": "double"} | ({} if _on_tensorflow() else {"device": "cpu"})


def tensor(values: list[float]) -> Any:
    """Values that can be multiplied with Sionna's own tensors."""
    array = np.array(values)
    return array if _on_tensorflow() else torch.from_numpy(array)


def line_array(antennas: int, carrier_hz: float) -> Any:
    """A horizontal line of isotropic, vertically polarised antennas, half a wavelength apart."""
    panel = phy().channel.tr38901.PanelArray
    return panel(1, antennas, "single", "V", "omni", carrier_hz, **options())


@contextmanager
def seeded(key: Key, device: str = "cpu") -> Iterator[None]:
    """Seed the generator that all Sionna objects share, and put it back afterwards."""
    with _GENERATOR_IN_USE:
        if _on_tensorflow():
            generator = phy().config.tf_rng
            state, restore = generator.state.numpy(), generator.reset
            generator.reset_from_seed(key.integer())
        else:
            generator = phy().config.torch_rng(device)
            state, restore = generator.get_state(), generator.set_state
            generator.manual_seed(key.integer())
        try:
            yield
        finally:
            restore(state)


def call(model: Any, batch: int, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """A model's gains [batch, rx, rx antennas, tx, tx antennas, paths, steps] and its delays."""
    with seeded(request.fading, getattr(model, "device", "cpu")):
        gains, delays = model(batch, request.steps, request.rate_hz)
    return _array(gains).astype(complex), _array(delays).astype(float)


def one_link_each(model: Any, request: Request) -> Paths:
    """Paths from a model with one transmitter, each client being one member of its batch."""
    gains, delays = call(model, len(request.clients), request)
    return Paths(gains[:, 0, :, 0, 0], delays[:, 0, 0])


def _array(tensor: Any) -> np.ndarray:
    return tensor.numpy(force=True) if isinstance(tensor, torch.Tensor) else np.asarray(tensor)
