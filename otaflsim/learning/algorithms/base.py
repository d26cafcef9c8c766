"""The interface between an algorithm and the training loop."""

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
    """The clients' updates [n, d]. They are gradients or weight differences, never weights."""
    side: State = field(default_factory=dict)
    """Side values [n, ...]: small values that arrive without error whenever the update arrives.
    Each costs 32 bits on the link, or one bit if it is a bool."""
    streams: State = field(default_factory=dict)
    """Further values [n, k] that are sent over the link like the update. Each stream has its own
    power scaling."""
    logs: State = field(default_factory=dict)
    """Values [n] to average into the metrics. They are not transmitted."""
    private: State = field(default_factory=dict)
    """All the tensors [n, ...] that the clients keep. `Cohort.recall` returns them in the next
    round in which a client takes part."""
    by_size: bool = False
    """Whether the means of `update` and `side` weight each client by its training samples."""


@dataclass(frozen=True)
class Received:
    """What the server has received in the zero-based ``round``.

    Its values are means over the uploads that arrived.
    """

    task: Task
    """The parts of the run that stay fixed: the model, the training data and the objective."""
    round: int
    clients: Sequence[int]
    """The ids of all clients that sent, in the order of the rows of `each`. It includes those whose
    uploads were lost."""
    update: torch.Tensor
    """The link's estimate [d] of the mean update."""
    side: State
    """The mean of each side value, and the link's estimate of the mean of each stream."""
    each: torch.Tensor | None = None
    """Each client's update [clients, d], for an algorithm that `needs_each_upload`."""
    extra_steps: int = 0
    """The number of steps that edge servers have taken so far, beyond one step per round."""
    heard: Sequence[int] = ()
    """The ids of the clients whose uploads are in the means. It leaves out packets lost to outage.
    """

    @property
    def step(self) -> int:
        """The zero-based step count for a server optimiser.

        It equals `round` unless there are edge rounds.
        """
        return self.round + self.extra_steps


class Algorithm(Component):
    """A federated learning algorithm. Its fields are the keys of ``[algorithm]``.

    An algorithm keeps all its state in tensors, on the server or on the clients. So it needs no
    code of its own to resume a run. ``server["weights"]`` [d] holds the weights that it trains.
    ``server["buffers"]`` holds the BatchNorm statistics, which the training loop averages without
    error.
    """

    embeds: ClassVar[bool] = False
    """Whether the model is an embedding, with no classifier."""
    uses_prototypes: ClassVar[bool] = False
    """Whether it classifies by the nearest class mean, as the novel-class protocol does."""
    needs_class_labels: ClassVar[bool] = False
    """Whether the algorithm reads class labels, which rules out an objective on continuous targets.
    """
    needs_second_derivatives: ClassVar[bool] = False
    """Whether it differentiates a gradient, which not every model allows."""
    scores_are: ClassVar[Scores] = None
    """Whether the class scores of `predict` are logits or probabilities. Set it if they are not the
    unchanged result of `Cohort.infer`. A classifier whose scores are of unknown kind has no
    ``test_loss``."""
    shares_whole_model: ClassVar[bool] = True
    """Whether the result of `model` is usable without a client's private weights."""
    serves_new_clients: ClassVar[bool] = True
    """Whether a client that took no part in training can be given a model."""
    shares_buffers: ClassVar[bool] = True
    """Whether BatchNorm statistics are averaged. Otherwise each client keeps its own."""
    needs_each_upload: ClassVar[bool] = False
    """Whether the server must tell the clients' updates apart, which rules out superposition."""
    uploads_residuals: ClassVar[bool] = False
    """Whether an upload is the difference from what the server already has. Such an upload is its
    own error feedback."""
    uploads_add_up: ClassVar[bool] = True
    """Whether uploads are optimisation steps, which error feedback, a majority vote or clipping may
    alter."""
    participants: ClassVar[int | None] = None
    """The default of ``clients_per_round``. None means every client."""
    sends_over_link: ClassVar[bool] = True
    """Whether the algorithm uses the uplink or the downlink. If it does not, a run warns when a
    link is configured."""
    runaway_advice: ClassVar[str] = (
        'Try smaller step sizes, and link.scheme = "ideal" before blaming the channel'
    )
    """The advice that ends the warning about a runaway, in which the shared weights have become
    useful only after adaptation."""

    def start(self, task: Task) -> State:
        """Return the server's state before the first round."""
        return {"weights": task.engine.weights(), "buffers": task.engine.buffers()}

    def samples_per_pass(self, task: Task) -> int:
        """Return about how many samples a client puts through the model at once.

        The training loop uses this to decide how many clients compute together.
        """
        return 32

    def samples_processed(self, task: Task, client: int) -> float | None:
        """Return how many per-sample gradients a client computes in a round.

        ``[devices]`` turns this count into time and energy. A Hessian-vector product counts as two
        gradients. If the result is None, `local` is run once more to count them.
        """
        return None

    def why_not_stale(self) -> str:
        """Return the reason why the server cannot use an upload from an earlier round's model.

        The string is empty if it can.
        """
        return ""

    def needs_everyone(self, round: int) -> bool:
        """Return whether all clients take part in this round, whatever ``clients_per_round`` is."""
        return False

    def broadcast(self, server: State, task: Task, clients: Sequence[int]) -> torch.Tensor:
        """Return the values, [d] or [n, d], that the downlink sends to ``clients``.

        The clients receive them as `Cohort.weights`.
        """
        return server["weights"]

    @abstractmethod
    def local(self, server: State, cohort: Cohort) -> Upload:
        """Do one round's local training for the clients of ``cohort``, and return their upload."""

    @abstractmethod
    def update(self, server: State, received: Received) -> State:
        """Return the server's next state. Leave the tensors of ``server`` unchanged."""

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        """Return each client's class scores or outputs [m, ...] for its ``inputs``.

        The result maps the name of a metric to a list with one tensor per client. The entry
        ``accuracy`` is required, whatever the objective calls its score. The default implementation
        uses the shared model.
        """
        return {"accuracy": cohort.infer(cohort.weights, inputs)}

    def model(self, server: State, task: Task) -> torch.nn.Module:
        """Return the trained module for a run's result, built from the server's state."""
        return task.engine.module_with(server["weights"], server["buffers"])

    def has_usable_model(self, task: Task) -> bool:
        """Return whether training reaches all of `model`. If not, a run's result has no model."""
        return self.shares_whole_model and (self.shares_buffers or not task.engine.buffer_layout)

    def report(self, server: State) -> dict[str, float]:
        """Return further metrics of the server's state, for each row of the results."""
        return {}

    def check_run_settings(self, *, rounds: int, novel_classes: bool) -> None:
        """Raise `InputError` if a key of this table does not suit such a run."""

    def check_task(self, task: Task) -> None:
        """Raise `InputError` if a key of this table does not suit the clients' data."""

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        """Return the keys that have no effect with so few rounds or local steps.

        The result maps each key to a reason and a remedy. The run warns about those that are not at
        their defaults. The name of a table stands for all its keys.
        """
        return {}

    def upload_size(self, task: Task) -> int:
        """Return the length of a client's `Upload.update`, for scheduling and memory checks."""
        return task.engine.size
