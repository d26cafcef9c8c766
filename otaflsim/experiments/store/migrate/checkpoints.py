"""Reads the checkpoints of formats 1 and 2."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import safetensors
import torch

from otaflsim.core.formats import FORMAT
from otaflsim.core.settings import Table
from otaflsim.experiments.store.checkpoint import Checkpoint, load_tensors
from otaflsim.experiments.store.migrate import scores
from otaflsim.learning.algorithms import Algorithm
from otaflsim.learning.cohort import State, Task


def checkpoint(path: Path, manifest: Table, device: torch.device) -> Checkpoint:
    """Load the checkpoint at ``path``, in the format that ``manifest`` states."""
    if manifest.get("format", FORMAT) == FORMAT:
        return Checkpoint.load(path, device)
    if text := _history_in_header(path):
        state = Checkpoint.of(load_tensors(path, device, text), text)
    else:
        state = Checkpoint.load(path, device)
    history = state.history
    rows = scores.rows([*history.rows, *filter(None, [history.closing])], manifest)
    closing = rows.pop() if history.closing else None
    return replace(state, history=replace(history, rows=rows, closing=closing))


def with_all_buffers(server: State, manifest: Table, algorithm: Algorithm, task: Task) -> State:
    """Return ``server``, with initial values for any buffers that an old format did not store."""
    if manifest["format"] == FORMAT:
        return server
    now, then = algorithm.start(task)["buffers"], server["buffers"]
    if len(then) >= len(now):
        return server
    models = len(now) // len(task.engine.buffers())
    padded = now.clone().view(models, -1)
    padded[:, : len(then) // models] = then.view(models, len(then) // models)
    return server | {"buffers": padded.flatten()}


def _history_in_header(path: Path) -> str:
    """Return the history that format 1 kept in the file's header, under its checksum.

    A damaged file gives an empty string here, and is reported when it is loaded.
    """
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "pt") as file:
        return str((file.metadata() or {}).get("history", ""))
    return ""
