"""The loop over clients that a researcher would write for speed, in torch alone."""

import copy
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

ALPHA, BETA, BATCH, EVAL_EVERY, SNR_DB = 0.01, 0.03, 32, 10, 20
Client = tuple[Tensor, Tensor]


def batch(client: Client, size: int = BATCH) -> Client:
    x, y = client
    if len(y) <= size:
        return client
    rows = torch.randperm(len(y), device=y.device)[:size]
    return x.index_select(0, rows), y.index_select(0, rows)


def channels_last(model: nn.Module) -> nn.Module:
    """A copy in the memory layout that torch's convolution and pooling prefer."""
    return copy.deepcopy(model).to(memory_format=torch.channels_last)


@dataclass
class Loop:
    """FOMAML or MAML, which trains ``model`` in place. Float targets mean regression.

    The adapted weights are written into a second module, which is faster than `functional_call`.
    """

    model: nn.Module
    train: Sequence[Client]
    beta: float = BETA
    batch_size: int = BATCH
    second_order: bool = False
    clients_per_round: int | None = None
    fading: bool = True
    """Send over Rayleigh fading of mean gain 1, at symbol level. Otherwise the link is ideal."""
    sigma_g: float | None = None
    """The noise on each entry. By default the largest upload is received at `SNR_DB`."""

    def __post_init__(self) -> None:
        self.twin = copy.deepcopy(self.model)
        self.weights, self.adapted = (list(m.parameters()) for m in (self.model, self.twin))
        self.moments, self.twin_moments = (
            [each for each in m.buffers() if each.is_floating_point()]
            for m in (self.model, self.twin)
        )
        self.is_regression = self.train[0][1].is_floating_point()
        self.loss = mse_loss if self.is_regression else cross_entropy

    def step(self) -> None:
        """Train for one round."""
        clients = self.train
        if self.clients_per_round:
            chosen = torch.randperm(len(clients))[: self.clients_per_round]
            clients = [clients[index] for index in chosen.tolist()]
        share, mean_to_rms = 1 / len(clients), math.sqrt(4 / math.pi)
        gains = torch.randn(len(clients), 2).norm(dim=1) * mean_to_rms / math.sqrt(2)
        total, norms = [torch.zeros_like(each) for each in self.weights], []
        start = [each.clone() for each in self.moments]
        mean = [torch.zeros_like(each) for each in start]
        for client, gain in zip(clients, gains.tolist(), strict=True):
            upload = self._upload(client)
            torch._foreach_add_(total, upload, alpha=share * (gain if self.fading else 1))
            if self.fading and self.sigma_g is None:
                norms += torch._foreach_norm(upload)
            if start:
                torch._foreach_add_(mean, self.moments, alpha=share)
                torch._foreach_copy_(self.moments, start)
        if self.fading:
            sigma = self.sigma_g
            if sigma is None:
                largest = float(torch.stack(norms).view(len(clients), -1).norm(dim=1).max())
                rms = largest / math.sqrt(sum(each.numel() for each in total))
                sigma = share * mean_to_rms * rms * 10 ** (-SNR_DB / 20)
            torch._foreach_add_(total, [torch.randn_like(each) for each in total], alpha=sigma)
        with torch.no_grad():
            torch._foreach_add_(self.weights, total, alpha=-self.beta)
        if start:
            torch._foreach_copy_(self.moments, mean)

    def evaluate(self, test: Sequence[Client]) -> tuple[float, float]:
        """Return the mean score over clients, before and after a step on all their training data.

        The score is the accuracy, or the NMSE of a regression.
        """
        self.model.eval()
        before = self._score(self.model, test)
        self.model.train()
        self.twin.eval()
        start, after = [each.clone() for each in self.moments], []
        for own, held_out in zip(self.train, test, strict=True):
            self._adapt(own)
            if start:
                torch._foreach_copy_(self.moments, start)
                torch._foreach_copy_(self.twin_moments, start)
            after.append(self._score(self.twin, [held_out]))
        self.twin.train()
        return before, statistics.fmean(after)

    def run(self, test: Sequence[Client], rounds: int) -> float:
        """Train and evaluate on otaflsim's timetable, and return the last personalised score."""
        for round in range(rounds):
            if round % EVAL_EVERY == 0:
                self.evaluate(test)
            self.step()
        return self.evaluate(test)[1]

    def _adapt(self, data: Client, keep_graph: bool = False) -> tuple[Tensor, ...]:
        loss = self.loss(self.model(data[0]), data[1])
        inner = torch.autograd.grad(loss, self.weights, create_graph=keep_graph)
        with torch.no_grad():
            for weight, gradient, adapted in zip(self.weights, inner, self.adapted, strict=True):
                torch.add(weight, gradient, alpha=-ALPHA, out=adapted)
        return inner

    def _upload(self, client: Client) -> tuple[Tensor, ...]:
        inner = self._adapt(batch(client, self.batch_size), self.second_order)
        x, y = batch(client, self.batch_size)
        outer = torch.autograd.grad(self.loss(self.twin(x), y), self.adapted)
        if self.second_order:
            curvature = torch.autograd.grad(inner, self.weights, outer)
            torch._foreach_add_(outer, curvature, alpha=-ALPHA)
        return outer

    @torch.no_grad()
    def _score(self, model: nn.Module, test: Sequence[Client]) -> float:
        inputs, targets = zip(*test, strict=True)
        outputs = model(torch.cat(inputs)).split([len(y) for y in targets])
        return statistics.fmean(
            float((z - y).square().sum() / y.square().sum())
            if self.is_regression
            else int((z.argmax(1) == y).sum()) / len(y)
            for z, y in zip(outputs, targets, strict=True)
        )
