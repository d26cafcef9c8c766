"""A run's whole state in one safetensors file."""

import json
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from otaflsim.core.content import checksum
from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.experiments.store.history import History
from otaflsim.learning.cohort import State

CHECKPOINT = "checkpoint.safetensors"
_HISTORY = "history"


@dataclass
class Checkpoint:
    server: State
    history: History
    selected: State
    """Weights and buffers at the regular evaluation with the best validation score."""

    def save(self, path: Path) -> None:
        groups = {"server": self.server, "selected": self.selected}
        tensors = {f"{group}/{k}": v for group, state in groups.items() for k, v in state.items()}
        # As a tensor, since the header of such a file is capped at 100 MB.
        text = bytearray(self.history.to_json(), "utf-8")
        save_tensors(path, tensors | {_HISTORY: torch.frombuffer(text, dtype=torch.uint8)})

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "Checkpoint":
        tensors = load_tensors(path, torch.device("cpu"))
        history = tensors.pop(_HISTORY).numpy().tobytes().decode()
        return cls.of({name: tensor.to(device) for name, tensor in tensors.items()}, history)

    @classmethod
    def of(cls, tensors: State, history: str) -> "Checkpoint":
        """From the tensors as a file names them, and the history as JSON."""
        groups: dict[str, State] = {"server": {}, "selected": {}}
        for name, tensor in tensors.items():
            group, _, entry = name.partition("/")
            groups[group][entry] = tensor
        return cls(history=History(**json.loads(history)), **groups)

    @property
    def chosen(self) -> State:
        """The server's state, with the weights and buffers of the best round if one is known."""
        is_current = self.history.selected_round in (None, self.history.round)
        return self.server if is_current else self.server | self.selected


def save_tensors(path: Path, tensors: State) -> None:
    """Write ``tensors`` atomically, with their checksum."""
    tensors = {k: v.detach().to("cpu", copy=True).contiguous() for k, v in tensors.items()}
    metadata = {"sha256": checksum(tensors, "")}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def load_tensors(path: Path, device: torch.device, text: str = "") -> State:
    """What `save_tensors` wrote, if it is intact. ``text`` is what else its checksum covers."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        intact = metadata["sha256"] == checksum(tensors, text)
    except (safetensors.SafetensorError, FileNotFoundError, KeyError):
        intact = False
    if not intact:
        raise InputError(
            f"{path} is damaged or missing; restore a copy, or delete the run's {CHECKPOINT} to "
            "train afresh"
        )
    return {k: v.to(device, copy=True) for k, v in tensors.items()}
