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
from otaflsim.learning.optimizers import Optimizer, preferring

# Arrays with an entry for each pair of an episode's samples, at the peak of the triplet loss.

_optimizer = preferring("adam")


class MetaVers(Scheduled):
    """A shared embedding, trained on episodes with a prototype loss and a triplet loss."""

    embeds: ClassVar[bool] = True
    uses_prototypes: ClassVar[bool] = True
    scores_are: ClassVar[Scores] = "logits"
    participants: ClassVar[int | None] = 5

    gamma: float = Field(0.5, ge=0, le=1)
    """The loss is γ·L_S + (1−γ)·L_T, so 1 and 0 give the single losses."""
    shots: PositiveInt = 20
    """K, support samples per class."""
    queries: PositiveInt = 30
    """Q, query samples per class."""
    ways: Annotated[int, Field(ge=2)] | Literal["all", "random"] = "all"
    """Classes per episode, at most the client's own. With ``random`` each client fixes a number."""
    margin: NonNegativeFloat | Literal["adaptive"] = "adaptive"
    """A fixed triplet margin, or the larger of the local and the global one."""
    margin_window: PositiveInt = 50
    """The global margin is the mean of the local margins of this many rounds."""
    margin_uplink: Literal["exact", "air"] = "exact"
    """Local margins travel as exact side values, or over the link with a scale of their own."""
    warmup_rounds: NonNegativeInt = 51
    """Rounds that use L_S alone, at weight 1."""
    learning_rate: PositiveFloat = 1e-3
    """The server's step size."""
    halve_every: PositiveInt | None = None
    """Halve the learning rate after each so many rounds."""
    weight_decay: NonNegativeFloat = 0.0
    """L2 coefficient, added to the gradient at the server."""
    optimizer: Annotated[Optimizer, BeforeValidator(_optimizer)] = Field(
        default_factory=lambda: _optimizer({})
    )
    """The server's rule: ``adam``, ``sgd`` or ``adota``."""
    centralised: bool = False
    """Draw each episode from all clients' data, with as many ways as the client would have."""
    fine_tune_rate: PositiveFloat | None = None
    """Before a client is tested, it takes one gradient step of this size on one episode."""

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
                f"algorithm.ways: no client has more than {most} classes; ask for no more, or deal "
                "more to each"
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
        """Gradients [n, d], losses [n] and local margins [n]; all zero for a one-class client."""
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
    """Each episode's embeddings for L_S and for L_T.

    They differ only under BatchNorm, which sees the support and the queries apart for L_S.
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
