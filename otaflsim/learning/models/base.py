"""What a model must provide, and the pieces that the built-in ones share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from otaflsim.core.errors import InputError
from otaflsim.core.family import Component
from otaflsim.core.keys import Key
from otaflsim.core.lazy import torch

Shape = tuple[int, ...]


class Model(Component):
    """A network architecture. Its fields are the keys of ``[model]``."""

    @abstractmethod
    def build(self, shape: Shape, classes: int | None) -> torch.nn.Module:
        """Build a network that maps samples of ``shape`` to ``classes`` logits.

        With ``classes=None`` the network has no classifier, and returns an embedding
        [batch, features]. Initialise the weights as usual, because the caller seeds torch.
        """

    def initialise(self, shape: Shape, classes: int | None, key: Key) -> torch.nn.Module:
        """Call `build` with torch seeded, so that the initial weights depend only on ``key``."""
        with seeded(key):
            try:
                return self.build(shape, classes)
            except RuntimeError as error:  # torch's error for a size that cannot be allocated
                problem = str(error).splitlines()[0]
                raise InputError(f"model: cannot be built ({problem}); check its sizes") from error

    def _image_channels(self, shape: Shape) -> int:
        if len(shape) != 3:
            others = '"cnn1d" or "mlp"' if len(shape) == 2 else '"mlp"'
            raise InputError(
                f"model.name: {self.name} takes images [channels, height, width], but the samples "
                f"have shape {list(shape)}; use model.name = {others}"
            )
        return shape[0]

    def _features(self, layers: Sequence[torch.nn.Module], shape: Shape) -> int:
        """Return how many values ``layers`` output for one sample."""
        probe = torch.nn.Sequential(*layers).eval()
        try:
            return probe(torch.zeros(1, *shape)).numel()
        except RuntimeError:
            raise InputError(
                f"model.name: samples of shape {list(shape)} are too small for {self.name}; "
                'use model.name = "mlp"'
            ) from None
        finally:
            probe.train()


@contextmanager
def seeded(key: Key) -> Iterator[None]:
    """Seed torch's CPU generator, which layers initialise from, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(key.integer())
        yield


def with_classifier(
    body: Sequence[torch.nn.Module], features: int, classes: int | None, *, relu: bool = True
) -> torch.nn.Sequential:
    """Return ``body`` with a ReLU and a dense classifier on its ``features`` outputs.

    With ``classes=None``, return the body alone.
    """
    if classes is None:
        return torch.nn.Sequential(*body)
    activation = [torch.nn.ReLU()] if relu else []
    return torch.nn.Sequential(*body, *activation, torch.nn.Linear(features, classes))
