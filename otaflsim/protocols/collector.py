"""Carries the clients' uploads through one round of the link."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from otaflsim.core.errors import Diverged
from otaflsim.core.factored import Factored
from otaflsim.core.lazy import torch
from otaflsim.core.norms import norms
from otaflsim.core.transfer import to_device_of
from otaflsim.learning.algorithms import Upload
from otaflsim.learning.cohort import State, Task
from otaflsim.links import LinkState, Reception, costs
from otaflsim.links.open_round import OpenRound
from otaflsim.links.transport import MAIN_STREAM

_LINK_REMEDY = (
    'the clients\' updates were finite, so check the scheme in deep fades, or try dtype = "float64"'
)


@dataclass(frozen=True)
class Delivery:
    """What the server has received from one round of the link."""

    senders: list[int] = field(default_factory=list)
    """The ids of the clients that sent, whether or not their uploads arrived."""
    means: dict[str, torch.Tensor] | None = None
    """The mean of each side value, and the estimated mean of each stream. The model update is the
    stream ``update``. It is None if no upload arrived."""
    each: torch.Tensor | None = None
    """Each sender's update [senders, d], if the link was asked to keep them apart."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The losses, the link's errors and its costs."""
    snr_db: float | None = None
    """The mean SNR in dB, or None if nothing was sent."""
    exact: torch.Tensor | None = None
    """The exact mean update [d], which the link estimates."""
    wanted: float = 0.0
    """The weight of the exact mean when cells are averaged: the number of senders, or of their
    samples."""
    arrived: float = 0.0
    """The weight of the estimate when cells are averaged. It leaves out the lost uploads."""
    heard: list[int] = field(default_factory=list)
    """The ids of the senders whose uploads are in the means."""


class DenseUpload(NamedTuple):
    """What a chunk of clients sends on the dense route."""

    update: Factored
    logs: State
    reception: Reception | None = None
    """The round's reception, if its uploads were already sent in a batch with other runs."""


class Collector:
    """Adds each chunk of uploads to the link's running sum, so that only one chunk is in memory."""

    def __init__(
        self,
        opened: OpenRound,
        task: Task,
        like: torch.Tensor,
        separate: bool,
        damping: dict[int, float] | None,
    ) -> None:
        """Start collecting the uploads of the round ``opened``.

        The means take the device and type of ``like``. With ``separate``, each client's update is
        delivered too. Each client multiplies its update by its entry of ``damping``.
        """
        self._opened, self._task, self._like, self._separate = opened, task, like, separate
        self._damping, self._by_size = damping, False
        self._logs: State = {}
        self._side: State = {}
        self._side_words = 0
        self.with_private: list[int] = []
        """The senders who have new private tensors."""

    @property
    def link_state(self) -> LinkState:
        """The link's next state, once this is closed."""
        return self._opened.state

    @property
    def senders(self) -> list[int]:
        """The clients whom the scheduler chose. Read it only after all candidates have reported."""
        return self._opened.senders

    def report(self, chunk: Sequence[int], upload: Upload | DenseUpload) -> None:
        """Report the norms of these candidates' updates to the scheduler.

        The round's logs are then averaged over the candidates.
        """
        if isinstance(upload, DenseUpload):
            require_finite("a client's update", [lengths := upload.update.norms[0]])
        else:
            task = self._task
            shares = [len(task.train[c]) / task.mean_size if upload.by_size else 1 for c in chunk]
            lengths = norms(upload.update.detach()) * to_device_of(upload.update, shares)
        self._opened.report(chunk, lengths)
        self._add(self._logs, upload.logs, [1 / len(self._opened.candidates)] * len(chunk))

    def send(self, chunk: Sequence[int], upload: Upload | DenseUpload) -> None:
        """Transmit the update, the further streams and the side values of these senders."""
        opened = self._opened
        if not opened.needs_reports:
            self._add(self._logs, upload.logs, [1 / len(self.senders)] * len(chunk))
        if isinstance(upload, DenseUpload):
            if upload.reception:
                opened.adopt(upload.reception)
            else:
                require_finite("a client's update", [upload.update.norms])
                opened.add(chunk, upload.update, damping=self._factors)
            return
        self._by_size = upload.by_size
        if upload.update.numel():
            sizes, damping = self._sizes if upload.by_size else None, self._factors
            opened.add(
                chunk, upload.update, separate=self._separate, weights=sizes, damping=damping
            )
        for stream, values in upload.streams.items():
            if values.numel():
                opened.add(chunk, values, stream)
        self._add(self._side, upload.side, opened.weights(chunk))
        self._side_words = sum(map(_words, upload.side.values()))
        self.with_private += chunk if upload.private else []

    def close(self) -> Delivery:
        """End the transmission, once every sender has sent."""
        opened, senders = self._opened, self.senders
        require_finite("the loss or a side value", [*self._logs.values(), *self._side.values()])
        receptions = self.receptions
        metrics = {name: float(value) for name, value in self._logs.items()}
        metrics |= costs.total(receptions.values())
        heard = receptions if senders else {}
        means = self._side | {stream: reception.estimate for stream, reception in heard.items()}
        shares, main = opened.weights(senders) if senders else [], opened.main_uplink
        counts = self._sizes if self._by_size else [1] * len(senders)
        has_error_feedback = main is not None and main.slot.error_feedback
        return Delivery(
            senders,
            means if any(shares) else None,
            heard[MAIN_STREAM].individual if MAIN_STREAM in heard else None,
            metrics | _errors(heard),
            next(iter(heard.values())).snr_db if heard else None,
            exact=main.exact_mean[0] if main else None,
            wanted=sum(counts),
            arrived=sum(
                n for n, share in zip(counts, shares, strict=True) if share or has_error_feedback
            ),
            heard=[client for client, share in zip(senders, shares, strict=True) if share],
        )

    def spent(self, population: int) -> torch.Tensor:
        """Return the joules [population] that each client radiated, once this is closed."""
        return self._opened.per_client(range(population), self.receptions)["energy"]

    @cached_property
    def receptions(self) -> dict[str, Reception]:
        """The server's reception of each stream. Reading this property ends the transmission."""
        return self._opened.close(self._side_words)

    @cached_property
    def _factors(self) -> list[float] | None:
        return [self._damping[client] for client in self.senders] if self._damping else None

    @cached_property
    def _sizes(self) -> list[int]:
        return [len(self._task.train[client]) for client in self.senders]

    def _add(self, means: State, entries: State, shares: list[float]) -> None:
        """Add each of ``entries`` [n, ...], weighted by ``shares`` [n], to its running mean."""
        weights = to_device_of(self._like, shares)
        for name, values in entries.items():
            values = values.to(weights.dtype)
            # A dot product's rounding would depend on a run's position among the runs that are
            # batched with it.
            part = (
                (weights * values).sum()
                if values.ndim == 1
                else torch.tensordot(weights, values, 1)
            )
            means[name] = means[name] + part if name in means else part


def require_finite(what: str, tensors: Iterable[torch.Tensor], remedy: str = "") -> None:
    """Raise `Diverged` if any entry of ``tensors`` is NaN or infinite."""
    # A sum is finite only if every term is, and costs one pass with no temporary.
    if not math.isfinite(sum(tensor.sum() for tensor in tensors if tensor.numel())):
        raise Diverged(f"{what} is not finite", remedy)


def _words(values: torch.Tensor) -> int:
    """Count the words of 32 bits in one client's share of ``values`` [n, ...]."""
    count = math.prod(values.shape[1:])
    return math.ceil(count / 32) if values.dtype == torch.bool else count


def _errors(receptions: dict[str, Reception]) -> dict[str, float]:
    """Return the main stream's error and diagnostics, and the error of each other stream."""
    metrics: dict[str, float] = {}
    for stream, reception in receptions.items():
        if not math.isfinite(reception.mse):
            require_finite("the link's estimate", [reception.estimate], _LINK_REMEDY)
        if stream == MAIN_STREAM:
            extras = {k: v for k, v in reception.extras.items() if k not in costs.CUMULATIVE}
            metrics |= {"mse": reception.mse, "nmse": reception.nmse, **extras}
        else:
            metrics[f"{stream}_mse"] = reception.mse
    return metrics
