"""pFedHN: a hypernetwork on the server makes each client's model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from otaflsim.core.errors import InputError
from otaflsim.core.lazy import torch
from otaflsim.core.transfer import to_device_of
from otaflsim.learning import parts
from otaflsim.learning.algorithms.base import Received
from otaflsim.learning.algorithms.fedavg import FedAvg
from otaflsim.learning.cohort import State, Task
from otaflsim.learning.optimizers import Optimizer, builder_with_default, clip

MAX_PARAMETERS = 500_000_000
_HIDDEN_LAYERS = 4
_SERVER_CLIP = 50.0

_optimizer = builder_with_default("sgd", momentum=0.9)


class PFedHn(FedAvg):
    """pFedHN: a hypernetwork on the server generates each client's weights from a learned code.

    The client trains those weights locally. The server back-propagates their change through the
    hypernetwork.
    """

    needs_each_upload: ClassVar[bool] = True
    serves_new_clients: ClassVar[bool] = False
    shares_whole_model: ClassVar[bool] = False
    shares_buffers: ClassVar[bool] = False
    participants: ClassVar[int | None] = 1

    local_steps: PositiveInt = 50
    """The number of SGD steps that a client takes in a round."""
    learning_rate: PositiveFloat = 0.005
    """The clients' step size."""
    weight_decay: NonNegativeFloat = 5e-5
    """The weight decay (L2 coefficient) of the clients' SGD."""
    clip_norm: PositiveFloat | None = 50.0
    """The norm to which a local gradient is clipped if it is longer."""
    width: PositiveInt = 100
    """The width of the hypernetwork's hidden layers."""
    server_rate: PositiveFloat = 0.01
    """The hypernetwork's step size."""
    server_weight_decay: NonNegativeFloat = 1e-3
    """The weight decay (L2 coefficient) of the hypernetwork."""
    optimizer: Annotated[Optimizer, BeforeValidator(_optimizer)] = Field(
        default_factory=lambda: _optimizer({})
    )
    """The server's optimiser. The default is SGD with momentum 0.9."""
    private_head: bool = False
    """Whether each client keeps its own last layer."""

    def start(self, task: Task) -> State:
        server, shapes = super().start(task), self._shapes(task)
        if sum(map(math.prod, shapes)) > MAX_PARAMETERS:
            raise InputError(
                f"algorithm.width: the hypernetwork would pass {MAX_PARAMETERS:,} parameters; "
                "narrow it, or choose a smaller model"
            )
        rng = task.key.child("hypernetwork").numpy()
        # Initialise as torch does an embedding and dense layers. A layer's last column is its bias.
        draws = [rng.standard_normal(shapes[0])]
        draws += [rng.uniform(-1, 1, shape) / math.sqrt(shape[1] - 1) for shape in shapes[1:]]
        pieces = [torch.from_numpy(draw).flatten().to(server["weights"]) for draw in draws]
        del draws  # in double precision, they would double the peak
        return {**server, "weights": torch.cat(pieces)}

    def shared(self, task: Task, round: int) -> torch.Tensor | None:
        return ~parts.top(task.engine, 1, "algorithm.private_head") if self.private_head else None

    def broadcast(self, server: State, task: Task, clients: Sequence[int]) -> torch.Tensor:
        shapes = self._shapes(task)
        pieces = server["weights"].split([math.prod(shape) for shape in shapes])
        codes, *layers = (piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True))
        values = codes[to_device_of(codes, list(clients), torch.int64)]
        for depth, layer in enumerate(layers):
            values = values.relu() if 0 < depth < _HIDDEN_LAYERS else values
            values = torch.nn.functional.pad(values, (0, 1), value=1) @ layer.T
        return values

    def update(self, server: State, received: Received) -> State:
        assert received.each is not None
        changes = self.spread(received.each, received)
        weights = server["weights"].detach().requires_grad_()
        generated = self.broadcast({"weights": weights}, received.task, received.clients)
        (gradient,) = torch.autograd.grad(generated, weights, -changes / len(changes))
        gradient = clip(gradient, _SERVER_CLIP).add_(
            server["weights"], alpha=self.server_weight_decay
        )
        return self.optimizer.step(server, gradient, self.server_rate, received.step)

    def model(self, server: State, task: Task) -> torch.nn.Module:
        generated = self.broadcast(server, task, range(len(task.train)))
        return task.engine.modules_with(generated, [server["buffers"]] * len(generated))

    def has_usable_model(self, task: Task) -> bool:
        return not (self.private_head or task.engine.buffer_layout)

    def ineffective_keys(self, task: Task, rounds: int) -> dict[str, str]:
        return super().ineffective_keys(task, rounds) | self.optimizer.ineffective_keys(rounds)

    def _shapes(self, task: Task) -> list[tuple[int, int]]:
        """Return the shape of the clients' codes, then that of each dense layer with its bias."""
        clients = len(task.train)
        widths = [1 + clients // 4, *[self.width] * _HIDDEN_LAYERS, task.engine.size]
        return [(clients, widths[0]), *((out, inputs + 1) for inputs, out in pairwise(widths))]
