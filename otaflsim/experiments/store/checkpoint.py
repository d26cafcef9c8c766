"""A run's whole state in one safetensors file."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch
import torch

from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.experiments.store.folder import CHECKPOINT
from otaflsim.experiments.store.history import History
from otaflsim.learning.cohort import State


@dataclass
class Checkpoint:
    server: State
    history: History
    selected: State
    """Weights and buffers at the regular evaluation with the best validation accuracy."""

    def save(self, path: Path) -> None:
        groups = {"server": self.server, "selected": self.selected}
        tensors = {f"{group}/{k}": v for group, state in groups.items() for k, v in state.items()}
        save_tensors(path, tensors, json.dumps(asdict(self.history)))

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "Checkpoint":
        tensors, history = load_tensors(path, device)
        groups: dict[str, State] = {"server": {}, "selected": {}}
        for name, tensor in tensors.items():
            group, _, entry = name.partition("/")
            groups[group][entry] = tensor
        return cls(history=History(**json.loads(history)), **groups)


def save_tensors(path: Path, tensors: State, history: str = "") -> None:
    """Write ``tensors`` and a text atomically, with their checksum."""
    tensors = {k: v.detach().to("cpu", copy=True).contiguous() for k, v in tensors.items()}
    metadata = {"history": history, "sha256": checksum(tensors, history)}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def load_tensors(path: Path, device: torch.device) -> tuple[State, str]:
    """What `save_tensors` wrote, if it is intact."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        intact = metadata["sha256"] == checksum(tensors, metadata["history"])
    except (safetensors.SafetensorError, FileNotFoundError, KeyError):
        intact = False
    if not intact:
        raise InputError(
            f"{path} is damaged or missing; restore a copy, or delete the run's {CHECKPOINT} to "
            "train afresh"
        )
    return {k: v.to(device, copy=True) for k, v in tensors.items()}, metadata["history"]


def checksum(tensors: State, text: str) -> str:
    """The SHA-256 of named tensors and a text."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
