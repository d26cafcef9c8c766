"""Lim et al., "MetaVers: Meta-Learned Versatile Representations for Personalized Federated
Learning" (WACV 2024), as its authors' release runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.settings import BadKey
from otaflsim.core.transfer import to_device_of
from otaflsim.data.episodes import Episode, draw_episode
from otaflsim.learning import prototypes
from otaflsim.learning.algorithms.base import Received, Scores, Upload
from otaflsim.learning.algorithms.scheduled import Scheduled
from otaflsim.learning.cohort import Batch, Cohort, State, Task
from otaflsim.learning.optimizers import Optimizer, builder_with_default

# This is the server's default optimiser.

_optimizer = builder_with_default("adam")


class MetaVers(Scheduled):
    """MetaVers: clients train a shared embedding on few-shot episodes.

    The loss combines a prototype loss L_S and a triplet loss L_T.
    """

    embeds: ClassVar[bool] = True
    uses_prototypes: ClassVar[bool] = True
    scores_are: ClassVar[Scores] = "logits"
    participants: ClassVar[int | None] = 5

    gamma: float = Field(0.5, ge=0, le=1)
    """The weight γ in the loss γ·L_S + (1−γ)·L_T. At 1 only the prototype loss is used, and at 0
    only the triplet loss."""
    shots: PositiveInt = 20
    """The number K of support samples per class in an episode."""
    queries: PositiveInt = 30
    """The number Q of query samples per class in an episode."""
    ways: Annotated[int, Field(ge=2)] | Literal["all", "random"] = "all"
    """The number of classes in an episode, limited to those that the client holds. With ``random``,
    each client draws its own number once."""
    margin: NonNegativeFloat | Literal["adaptive"] = "adaptive"
    """The margin of the triplet loss. A number fixes it. ``adaptive`` takes the larger of the
    client's local margin and the global margin."""
    margin_window: PositiveInt = 50
    """The number of rounds whose local margins are averaged into the global margin."""
    margin_uplink: Literal["exact", "air"] = "exact"
    """How the local margins reach the server. With ``exact`` they are side values, which arrive
    without error. With ``air`` they go over the link, with their own power scaling."""
    warmup_rounds: NonNegativeInt = 51
    """The number of initial rounds that use only the prototype loss L_S, with weight 1."""
    learning_rate: PositiveFloat = 1e-3
    """The server's step size."""
    halve_every: PositiveInt | None = None
    """The number of rounds between halvings of the learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay (L2 coefficient), which the server applies to the received gradient."""
    optimizer: Annotated[Optimizer, BeforeValidator(_optimizer)] = Field(
        default_factory=lambda: _optimizer({})
    )
    """The server's optimiser: ``adam``, ``sgd`` or ``adota``."""
    centralised: bool = False
    """Whether each episode is drawn from all clients' data, as a centralised baseline. It still has
    as many classes as the client's own episode would have."""
    fine_tune_rate: PositiveFloat | None = None
    """The size of one gradient step, on one episode, that a client takes before it is tested. By
    default it takes none."""

    @model_validator(mode="after")
    def _check_margin(self) -> Self:
        for key in ("margin_uplink", "margin_window"):
            if (
                self.margin != "adaptive"
                and getattr(self, key) != MetaVers.model_fields[key].default
            ):
                raise BadKey(
                    key, "a fixed margin is neither sent nor averaged; remove one of the two"
                )
        return self

    def start(self, task: Task) -> State:
        server = super().start(task)
        # For each round of the window: the participants' mean margin, and the share that had one.
        return {**server, "margins": server["weights"].new_zeros(self.margin_window, 2)}

    def samples_per_pass(self, task: Task) -> int:
        return (self.shots + self.queries) * len(task.train[0].classes)

    def local(self, server: State, cohort: Cohort) -> Upload:
        episodes = self._episodes(cohort, pooled=self.centralised)
        gradient, loss, margin = self._gradient(server, cohort, episodes)
        logs = {"loss": loss, "grad_norm": gradient.norm(dim=1)}
        if self.margin != "adaptive":
            return Upload(gradient, logs=logs)
        counted = {"has_margin": to_device_of(margin, [episode.ways > 1 for episode in episodes])}
        if self.margin_uplink == "air":
            return Upload(gradient, counted, streams={"margin": margin[:, None]}, logs=logs)
        return Upload(gradient, {**counted, "margin": margin}, logs=logs)

    def update(self, server: State, received: Received) -> State:
        halvings = received.round // self.halve_every if self.halve_every else 0
        gradient = received.update + self.weight_decay * server["weights"]
        rate = self.learning_rate * 0.5**halvings
        server = self.optimizer.step(server, gradient, rate, received.step)
        if self.margin != "adaptive":
            return server
        latest = torch.stack([received.side["margin"].squeeze(), received.side["has_margin"]])
        return {**server, "margins": torch.cat([server["margins"][1:], latest[None]])}

    def predict(
        self, server: State, cohort: Cohort, inputs: Sequence[torch.Tensor]
    ) -> dict[str, list[torch.Tensor]]:
        if self.fine_tune_rate is None:
            return {"accuracy": _classify(cohort, cohort.weights, inputs)}
        unadapted = _classify(cohort, cohort.weights, inputs)
        gradient, _, _ = self._gradient(server, cohort, self._episodes(cohort, pooled=False))
        tuned = _classify(cohort, cohort.weights - self.fine_tune_rate * gradient, inputs)
        return {"accuracy": tuned, "accuracy_unadapted": unadapted}

    def report(self, server: State) -> dict[str, float]:
        return {
            "margin": float(_global_margin(server) if self.margin == "adaptive" else self.margin)
        }

    def check_run_settings(self, *, rounds: int, novel_classes: bool) -> None:
        if novel_classes and self.fine_tune_rate:
            raise InputError("algorithm.fine_tune_rate: new clients do not fine-tune; remove it")

    def check_task(self, task: Task) -> None:
        most = max(len(data.classes) for data in task.train)
        if isinstance(self.ways, int) and self.ways > most:
            raise InputError(
                f"algorithm.ways: no client has more than {most} classes; lower it, or give each "
                "client more classes"
            )

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        keys = super().ineffective_keys(task, rounds) | self.optimizer.ineffective_keys(rounds)
        margins = ("margin", "margin_window", "margin_uplink")
        if rounds <= min(self.margin_window, MetaVers.model_fields["margin_window"].default):
            keys["margin_window"] = "the run ends before a margin leaves the window; raise rounds"
        if self.gamma < 1 and not self._reaches_triplets(rounds):
            reason = "the whole run is warm-up; raise rounds, or lower algorithm.warmup_rounds"
            keys |= dict.fromkeys(("gamma", *margins), reason)
        if self.halve_every and self.halve_every >= rounds:
            keys["halve_every"] = "the run ends before the first halving; lower it, or raise rounds"
        return keys

    def _reaches_triplets(self, rounds: int) -> bool:
        last = rounds if self.fine_tune_rate else rounds - 1  # the last test fine-tunes too
        return self.gamma < 1 and last >= self.warmup_rounds

    def _episodes(self, cohort: Cohort, *, pooled: bool) -> list[Episode]:
        episodes = []
        for client, data, key in zip(cohort.clients, cohort.train, cohort.keys, strict=True):
            ways = len(data.classes)
            if self.ways == "random":
                once = cohort.task.key.child("ways", client).numpy()
                ways = int(once.integers(min(2, ways), ways + 1))
            elif self.ways != "all":
                ways = min(self.ways, ways)
            source = cohort.task.pooled if pooled else data
            rng = key.child("episode").numpy()
            episodes.append(
                draw_episode(source, rng, shots=self.shots, queries=self.queries, ways=ways)
            )
        return episodes

    def _gradient(
        self, server: State, cohort: Cohort, episodes: Sequence[Episode]
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the gradients [n, d], losses [n] and local margins [n].

        All are zero for a client that has only one class.
        """
        gamma = 1.0 if cohort.round < self.warmup_rounds else self.gamma
        weights = cohort.weights.detach().requires_grad_()
        losses, margins = [], []
        for episode, (apart, together) in zip(
            episodes, _embed(cohort, weights, episodes, gamma), strict=True
        ):
            y = episode.samples.y
            loss = gamma * prototypes.prototype_loss(apart, y, episode.support_size, episode.ways)
            own_margin = loss.new_zeros(())
            if episode.ways > 1:
                centroids = prototypes.class_means(together, y, episode.ways)
                own_margin = prototypes.local_margin(centroids)
                if gamma < 1:
                    margin = self._margin(server, own_margin)
                    triplet = prototypes.triplet_loss(together, y, centroids, margin)
                    loss = loss + (1 - gamma) * triplet
            losses.append(loss)
            margins.append(own_margin.detach())
        loss = torch.stack(losses)
        return torch.autograd.grad(loss.sum(), weights)[0], loss.detach(), torch.stack(margins)

    def _margin(self, server: State, own: torch.Tensor) -> torch.Tensor | float:
        if self.margin != "adaptive":
            return self.margin
        shared = _global_margin(server)
        return torch.where(own >= shared, own, shared)


def _global_margin(server: State) -> torch.Tensor:
    total, count = server["margins"].sum(0)
    return torch.where(count > 0, total / count, 0.0)


def _embed(
    cohort: Cohort, weights: torch.Tensor, episodes: Sequence[Episode], gamma: float
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return each episode's embeddings for the prototype loss L_S and for the triplet loss L_T.

    They differ only under BatchNorm, which normalises the support and the queries separately for
    L_S.
    """

    def outputs(batch: Batch) -> Sequence[torch.Tensor]:
        return cohort.forward(weights, batch).split(batch.sizes)

    whole = Batch.of([episode.samples for episode in episodes])
    if gamma == 0 or not cohort.task.engine.buffer_layout:
        return [(z, z) for z in outputs(whole)]
    # BatchNorm needs two samples, so a shorter part is seen with the rest of its episode.
    short = [min(len(episode.support), len(episode.query)) < 2 for episode in episodes]
    pairs = list(zip(episodes, short, strict=True))
    support = outputs(Batch.of([e.samples if tiny else e.support for e, tiny in pairs]))
    query = outputs(Batch.of([e.samples if tiny else e.query for e, tiny in pairs]))
    apart = [
        s if tiny else torch.cat([s, q]) for s, q, tiny in zip(support, query, short, strict=True)
    ]
    return list(zip(apart, outputs(whole), strict=True))


def _classify(
    cohort: Cohort, weights: torch.Tensor, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    support = cohort.infer(weights, [data.x for data in cohort.train])
    return [
        prototypes.nearest_prototype(z, data.labels, query, cohort.task.classes)
        for z, data, query in zip(support, cohort.train, cohort.infer(weights, inputs), strict=True)
    ]
