"""Manages torch's process-wide state: the usable GPUs, and the switches for its arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch

NO_APPLE_GPU = "Apple's GPU (mps) has no float64, which otaflsim needs"


def gpus() -> int:
    """Count the usable CUDA devices.

    ``device_count`` alone also counts those whose driver is too old.
    """
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def refuse_apple_gpu(name: str, *values: object) -> None:
    """Refuse the argument ``name`` if any of its ``values`` is a tensor on Apple's GPU."""
    if any(isinstance(value, torch.Tensor) and value.is_mps for value in values):
        raise InputError(f"{name}: {NO_APPLE_GPU}; use .cpu() first")


@contextmanager
def cudnn_set(**switches: bool) -> Iterator[None]:
    """Set only these cuDNN switches within the context.

    torch's ``cudnn.flags`` would reset the others, and raises under ``fp32_precision``.
    """
    with ExitStack() as stack:
        for name, value in switches.items():
            stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 as float32, never as TF32 or bfloat16, whatever the user has chosen."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    levels = [backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    levels += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with ExitStack() as stack:
        stack.callback(_set_precisions, levels, [level.fp32_precision for level in levels])
        # Reading one of torch's older switches raises an error while it disagrees with the newer
        # ones. So both are set, for a model that reads the older, unless the user has already made
        # them disagree.
        with suppress(RuntimeError):
            stack.enter_context(cudnn_set(allow_tf32=False))
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        _set_precisions(levels, ["ieee"] * len(levels))
        yield


@contextmanager
def repeatable() -> Iterator[None]:
    """Use a run's arithmetic within the context: `full_precision`, and deterministic cuDNN."""
    with cudnn_set(enabled=True, benchmark=False, deterministic=True), full_precision():
        yield


@contextmanager
def as_typed() -> Iterator[None]:
    """Compute matrix products in their operands' precision, even within a user's autocast."""
    backends: Any = torch.backends
    chosen = {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
    with ExitStack() as stack:
        # Switching takes as long as sending a small chunk, so it is done only where needed.
        if not chosen <= {"none", "ieee"}:
            stack.enter_context(full_precision())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _set_precisions(levels: list[Any], precisions: list[str]) -> None:
    """Set each level's precision, parents first.

    A level that already inherits the right value is left to inherit it.
    """
    for level, precision in zip(levels, precisions, strict=True):
        if level.fp32_precision != precision:
            level.fp32_precision = precision
