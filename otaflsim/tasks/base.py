"""Draws each client's tensors from a distribution of tasks."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.data import DataConfig, Federation, Samples
from otaflsim.data.catalog import CATALOG
from otaflsim.data.dealing import hold_out
from otaflsim.data.encoding import Encoding
from otaflsim.data.limits import check_size
from otaflsim.data.scaling import Scaling
from otaflsim.data.source import Source


class Client(NamedTuple):
    """Identifies a client.

    New clients are numbered from 0 too, so that the draws of one group do not depend on the size of
    the other.
    """

    is_new: bool
    number: int


@dataclass(frozen=True)
class Tasks(ABC):
    """The tasks that a ``[data]`` table and a seed's ``key`` describe."""

    config: DataConfig
    key: Key

    @abstractmethod
    def draw(self, client: Client) -> tuple[np.ndarray, np.ndarray]:
        """Draw a client's inputs and targets: its ordered training samples, then its test set."""

    @property
    def classes(self) -> int:
        return 0

    @property
    def sizes(self) -> tuple[int, int]:
        """How many training and test samples `draw` gives."""
        assert self.config.train_samples and self.config.test_samples
        return self.config.train_samples, self.config.test_samples

    @property
    def checksum(self) -> str:
        """A checksum of what the tasks are drawn from. The seed and the config decide the rest."""
        return hashlib.sha256(str(self.config.name).encode()).hexdigest()

    @property
    def validation_size(self) -> int:
        """How many of the last training samples are held out."""
        return self._held_out(self.sizes[0], "train_samples")

    @property
    def clients(self) -> list[Client]:
        assert self.config.clients
        groups = hold_out(self.config.clients, self.config.new_clients, None)
        return [Client(bool(new), i) for new, own in enumerate(groups) for i in range(len(own))]

    def stream(self, client: Client, purpose: str) -> np.random.Generator:
        return self.key.child("tasks", int(client.is_new), client.number, purpose).numpy()

    def federation(self) -> Federation:
        config, clients, (train, test) = self.config, self.clients, self.sizes
        shape = len(clients) * (train + test), *CATALOG[str(config.name)].shape
        check_size(shape, "lower data.clients, or the samples of each")
        left = train - self.validation_size
        x, y = map(np.concatenate, zip(*map(self.draw, clients), strict=True))
        source = Source(x, y, {}, [], None, [])
        rows = np.arange(len(x)).reshape(len(clients), -1)
        old, new = np.split(rows, [len(clients) - (config.new_clients or 0)])
        kept = min(left, config.samples_per_client or left)
        scaling = Scaling.none(tokens=config.scaling == "tokens")
        if config.scaling == "standard":
            scaling = Scaling.standard(source, old[:, :kept].ravel())

        def take(groups: np.ndarray) -> list[Samples]:
            return [replace(own, ordered=True) for own in scaling.take(source, list(groups))]

        trained, names = take(old[:, :kept]), list(map(str, range(len(clients))))
        return Federation(
            train=trained,
            test=take(old[:, train:]),
            classes=self.classes,
            checksum=self.checksum,
            validation=take(old[:, left:train]) if left < train else None,
            new_train=take(new[:, :kept]),
            new_test=take(new[:, train:]),
            encoding=Encoding.of(
                trained[0].x,
                trained[0].y,
                class_names=list(map(str, range(self.classes))),
                clients=names[: len(old)],
                new_clients=names[len(old) :],
                mean=scaling.mean.tolist(),
                deviation=scaling.deviation.tolist(),
            ),
        )

    def _held_out(self, count: int, key: str) -> int:
        """Return how many of ``count`` samples are held out for validation.

        At least one sample stays on each side. ``key`` is the config key that sets ``count``.
        """
        if not (fraction := self.config.validation_fraction):
            return 0
        if count == 1:
            raise InputError(
                f"data.{key}: 1 leaves nothing to hold out for validation; raise it, and set "
                "data.samples_per_client to train on fewer"
            )
        return min(max(round(fraction * count), 1), count - 1)
