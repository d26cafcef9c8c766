"""The seam between an algorithm and the round loop."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from otaflsim.core.family import Component
from otaflsim.core.lazy import torch
from otaflsim.learning.cohort import Cohort, State, Task

Scores = Literal["logits", "probabilities"] | None


@dataclass(frozen=True)
class Upload:
    """What a cohort of n clients sends in one round."""

    update: torch.Tensor
    """[n, d]: gradients or differences, never weights."""
    side: State = field(default_factory=dict)
    """Small values [n, ...] that arrive exactly, if the update does. Each is charged as 32 bits,
    or as one if it is a bool."""
    streams: State = field(default_factory=dict)
    """Further values [n, k] that go over the link, each with a power scale of its own."""
    logs: State = field(default_factory=dict)
    """Values [n] to average into the metrics. They are not transmitted."""
    private: State = field(default_factory=dict)
    """All that the clients keep [n, ...] for `Cohort.recall` at their next visit."""
    by_size: bool = False
    """Whether the means of `update` and `side` weight each client by its training samples."""


@dataclass(frozen=True)
class Received:
    """What the server has after the zero-based ``round``: means over the uploads that arrived."""

    task: Task
    """What stays fixed through the run."""
    round: int
    clients: Sequence[int]
    """The ids of all who took part, heard or not, in the order of the rows of `each`."""
    update: torch.Tensor
    """The link's estimate [d] of the mean update."""
    side: State
    """The mean of each side value, and the link's estimate of the mean of each stream."""
    each: torch.Tensor | None = None
    """Each client's update [clients, d], for an algorithm that `needs_each_upload`."""
    extra_steps: int = 0
    """The steps that edge servers have taken so far beyond one in each round."""
    heard: Sequence[int] = ()
    """The ids of those whose uploads are in the means, which leaves out packets in outage."""

    @property
    def step(self) -> int:
        """The zero-based count for a server optimiser: `round`, unless there are edge rounds."""
        return self.round + self.extra_steps


class Algorithm(Component):
    """A federated method. Its fields are the keys of ``[algorithm]``.

    All its state is tensors, the server's or the clients', so it resumes with no code of its own.
    ``server["weights"]`` [d] is what it trains. ``server["buffers"]`` holds the BatchNorm
    statistics, which the round loop averages exactly.
    """

    embeds: ClassVar[bool] = False
    """Whether the model is an embedding, with no classifier."""
    uses_prototypes: ClassVar[bool] = False
    """Whether it classifies by the nearest class mean, as the novel-class protocol does."""
    needs_class_labels: ClassVar[bool] = False
    """Whether its rule reads labels, which rules out an objective on values."""
    needs_second_derivatives: ClassVar[bool] = False
    """Whether it differentiates a gradient, which not every model allows."""
    scores_are: ClassVar[Scores] = None
    """What `predict` gives, where that is not what `Cohort.infer` returned. Unless it is known,
    a classifier has no ``test_loss``."""
    shares_whole_model: ClassVar[bool] = True
    """Whether the result of `model` is of use without a client's private part."""
    serves_new_clients: ClassVar[bool] = True
    """Whether a client that took no part in training can be given a model."""
    shares_buffers: ClassVar[bool] = True
    """Whether BatchNorm statistics are averaged. Otherwise each client keeps its own."""
    needs_each_upload: ClassVar[bool] = False
    """Whether the server must tell the clients' updates apart, which rules out superposition."""
    uploads_residuals: ClassVar[bool] = False
    """Whether an upload is what the server still lacks, so that it is its own error feedback."""
    uploads_add_up: ClassVar[bool] = True
    """Whether uploads are steps, which error feedback, a vote or a clip may reshape."""
    participants: ClassVar[int | None] = None
    """The default of ``clients_per_round``; None is every client."""
    sends_over_link: ClassVar[bool] = True
    """Whether anything is sent, up or down. If not, a run warns of a configured link."""
    runaway_advice: ClassVar[str] = (
        'Try smaller step sizes, and link.scheme = "ideal" before blaming the channel'
    )
    """The end of the warning about a runaway."""

    def start(self, task: Task) -> State:
        """The server's state before the first round."""
        return {"weights": task.engine.weights(), "buffers": task.engine.buffers()}

    def samples_per_pass(self, task: Task) -> int:
        """About how many samples a client puts through the model at once; it sizes the chunks."""
        return 32

    def samples_processed(self, task: Task, client: int) -> float | None:
        """The samples' gradients that a client computes in a round, for ``[devices]`` to time.

        A Hessian-vector product counts as two. With None, `local` runs once more to count them.
        """
        return None

    def why_not_stale(self) -> str:
        """Why an upload from an earlier round's model cannot be used; empty if it can."""
        return ""

    def needs_everyone(self, round: int) -> bool:
        """Whether all clients take part in this round, whatever ``clients_per_round`` is."""
        return False

    def broadcast(self, server: State, task: Task, clients: Sequence[int]) -> torch.Tensor:
        """What the downlink carries to ``clients``, [d] or [n, d]: their `Cohort.weights`."""
        return server["weights"]

    @abstractmethod
    def local(self, server: State, cohort: Cohort) -> Upload:
        """The clients' work in one round."""

    @abstractmethod
    def update(self, server: State, received: Received) -> State:
        """The server's next state. Leave the tensors of ``server`` unchanged."""

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        """Each client's class scores or outputs [m, ...] for its ``inputs``, by their metric.

        The entry ``accuracy`` is required, whatever the objective calls its score. The default
        uses the shared model.
        """
        return {"accuracy": cohort.infer(cohort.weights, inputs)}

    def model(self, server: State, task: Task) -> torch.nn.Module:
        """The module for a run's result, from the server's ``weights`` and ``buffers``."""
        return task.engine.module_with(server["weights"], server["buffers"])

    def has_usable_model(self, task: Task) -> bool:
        """Whether training reaches all of `model`. If not, a run's result has no model."""
        return self.shares_whole_model and (self.shares_buffers or not task.engine.buffer_layout)

    def report(self, server: State) -> dict[str, float]:
        """Further metrics of the server's state, for each row of the results."""
        return {}

    def check_run_settings(self, *, rounds: int, novel_classes: bool) -> None:
        """Raise `InputError` if a key of this table does not suit such a run."""

    def check_task(self, task: Task) -> None:
        """Raise `InputError` if the clients' data cannot honour a key of this table."""

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        """Return the keys that a run or a visit this short leaves idle, with reason and remedy.

        Those that are not at their defaults draw a warning. A table's name covers its keys.
        """
        return {}

    def upload_size(self, task: Task) -> int:
        """The length of a client's `Upload.update`, for a scheduler and the check of memory."""
        return task.engine.size
