"""Saves and loads a run's whole state as one safetensors file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from otaflsim.core.content import checksum
from otaflsim.core.errors import InputError
from otaflsim.core.files import replacing
from otaflsim.experiments.store import in_flight
from otaflsim.experiments.store.history import History
from otaflsim.learning.cohort import State
from otaflsim.protocols.state import RunState

CHECKPOINT = "checkpoint.safetensors"
_HISTORY = "history"
_AS_PAIRS = " as real pairs"  # safetensors has no complex128
# The file keeps these beside the algorithm's tensors, and leaves out those that are empty.
_VISITS = "last_visits"
_LINK = "otaflsim/link/"
_LINK_VISITS = "otaflsim/link_visits"
_ROUNDS_SENT = "otaflsim/rounds_sent"
_CHUNK_SIZES = "otaflsim/chunk_sizes"
_CHANGED_MODEL = "otaflsim/changed_model"
_SCORED_MODEL = "otaflsim/scored_model"


@dataclass
class Checkpoint:
    """The whole state of a run. Only this class knows the names of the tensors in the file."""

    state: RunState
    history: History
    selected: State = field(default_factory=dict)
    """The weights and buffers at the regular evaluation with the best validation score."""
    chunk_sizes: tuple[int, ...] = ()
    """The sizes to which the chunks have shrunk, if the device ever ran out of memory."""
    changed_model: int | None = None
    """The hash of the user's model as the callbacks left it, or None if they never changed it."""
    scored_model: int | None = None
    """The hash of the settings that scored the latest row, once callbacks have changed them."""
    selected_model: int | None = None
    """The hash of the settings that scored the row of `selected`."""

    def select(self) -> None:
        """Keep the present model as the one with the best validation score."""
        self.selected = {name: self.state.server[name] for name in ("weights", "buffers")}
        self.selected_model = self.scored_model

    def save(self, path: Path) -> None:
        state = self.state
        numbers = {
            _VISITS: state.visits,
            _LINK_VISITS: state.link_visits,
            _ROUNDS_SENT: state.rounds_sent,
            _CHUNK_SIZES: self.chunk_sizes,
            _CHANGED_MODEL: self.changed_model,
            _SCORED_MODEL: self.scored_model,
        }
        for name in state.server:
            if name in numbers or name.startswith(_LINK):
                raise InputError(
                    f"algorithm: a checkpoint uses the name {name} itself; give that entry of the "
                    "server's state another name"
                )
        link = {_LINK + name: tensor for name, tensor in state.link.items()}
        groups = {
            "server": state.server | link | _as_tensors(numbers),
            "selected": self.selected | _as_tensors({_SCORED_MODEL: self.selected_model}),
            "protocol": in_flight.as_tensors(state),
        }
        tensors = {f"{group}/{k}": v for group, own in groups.items() for k, v in own.items()}
        # The history is stored as a tensor, because a safetensors header is limited to 100 MB.
        text = bytearray(self.history.to_json(), "utf-8")
        save_tensors(path, tensors | {_HISTORY: torch.frombuffer(text, dtype=torch.uint8)})

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "Checkpoint":
        tensors = load_tensors(path, torch.device("cpu"))
        history = tensors.pop(_HISTORY).numpy().tobytes().decode()
        return cls.of({name: tensor.to(device) for name, tensor in tensors.items()}, history)

    @classmethod
    def of(cls, tensors: State, history: str) -> "Checkpoint":
        """Build a checkpoint from the tensors, named as in the file, and the history as JSON."""
        groups: dict[str, State] = {"server": {}, "selected": {}, "protocol": {}}
        for name, tensor in tensors.items():
            group, _, entry = name.partition("/")
            groups[group][entry] = tensor
        server, selected = groups["server"], groups["selected"]
        past = History(**json.loads(history))
        visits, link_visits, rounds_sent, chunk_sizes = (
            tuple(server.pop(name).tolist()) if name in server else ()
            for name in (_VISITS, _LINK_VISITS, _ROUNDS_SENT, _CHUNK_SIZES)
        )
        changed, scored = (_pop_number(server, name) for name in (_CHANGED_MODEL, _SCORED_MODEL))
        of_link = [name for name in server if name.startswith(_LINK)]
        link = {name.removeprefix(_LINK): server.pop(name).cpu() for name in of_link}
        state = RunState(server, past.round, visits, link, link_visits, rounds_sent)
        state = in_flight.restored(state, groups["protocol"])
        selected_model = _pop_number(selected, _SCORED_MODEL)
        return cls(state, past, selected, chunk_sizes, changed, scored, selected_model)

    @property
    def chosen(self) -> State:
        """The server's tensors, with the weights and buffers of the best round if one is known."""
        return self.state.server if self._is_current else self.state.server | self.selected

    @property
    def chosen_model(self) -> int | None:
        """The hash of the settings that scored `chosen`, once callbacks have changed them."""
        is_latest = self._is_current or self.selected_model is None
        return self.scored_model if is_latest else self.selected_model

    @property
    def _is_current(self) -> bool:
        return self.history.selected_round in (None, self.history.round)


def _as_tensors(numbers: dict[str, Any]) -> State:
    return {name: torch.tensor(value) for name, value in numbers.items() if value not in (None, ())}


def _pop_number(tensors: State, name: str) -> int | None:
    return int(tensors.pop(name)) if name in tensors else None


def save_tensors(path: Path, tensors: State) -> None:
    """Write ``tensors`` atomically, with their checksum."""
    tensors = {k: v.detach().to("cpu", copy=True).contiguous() for k, v in tensors.items()}
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.complex128]:
        tensors[name + _AS_PAIRS] = torch.view_as_real(tensors.pop(name).resolve_conj())
    metadata = {"sha256": checksum(tensors, "")}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def load_tensors(path: Path, device: torch.device, text: str = "") -> State:
    """Read a file that `save_tensors` wrote, and raise `InputError` if it is damaged.

    ``text`` is any further text that the file's checksum covers.
    """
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
    for name in [name for name in tensors if name.endswith(_AS_PAIRS)]:
        tensors[name.removesuffix(_AS_PAIRS)] = torch.view_as_complex(tensors.pop(name).clone())
    return {k: v.to(device, copy=True) for k, v in tensors.items()}
