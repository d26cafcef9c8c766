"""The data as the learning layer sees it: each client's own samples, as tensors."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from otaflsim.core.lazy import torch
from otaflsim.data.encoding import Encoding
from otaflsim.data.samples import Samples


@dataclass(frozen=True)
class Federation:
    """The samples of all clients.

    Each list has one entry per training client, except that the ``new_`` lists have one per new
    client.
    """

    train: list[Samples]
    test: list[Samples]
    """Each client's test samples. The list is empty under the novel-class protocol, which tests on
    `novel_test`."""
    classes: int
    """The number of classes, or 0 if the targets are continuous values. Labels run from 0."""
    checksum: str
    """A checksum of the source's content, which does not depend on where it is stored."""
    validation: list[Samples] | None = None
    novel_validation: Samples | None = None
    """Pooled samples of classes that no client trains on."""
    novel_test: Samples | None = None
    new_train: list[Samples] = field(default_factory=list)
    """The samples on which the new clients, who are held out of training, adapt."""
    new_test: list[Samples] = field(default_factory=list)
    encoding: Encoding | None = None
    copies: int = 0
    """The number of samples that were left out because another set has copies of them."""

    def describe(self) -> str:
        """Return a one-line summary, by which a user can check how the data was read."""
        test = sum(map(len, self.test)) + len(self.novel_test or ())
        x, y = self.train[0].x, self.train[0].y
        values = f"{'complex ' * y.is_complex()}targets of shape {list(y.shape[1:])}"
        return (
            f"{sum(map(len, self.train)):,} training and {test:,} test samples of shape "
            f"{list(x.shape[1:])}, {f'{self.classes} classes' if self.classes else values}, "
            f"{len(self.train)} clients"
            + (f", and {len(self.new_train)} new ones" if self.new_train else "")
            + (f"; {self.copies:,} samples are left out as copies" if self.copies else "")
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> Federation:
        """Move all samples to ``device``, as `Samples.to` does.

        The copy is cached for later runs.
        """
        if (device, dtype) not in self._moved:
            self._moved[device, dtype] = self._copy_to(device, dtype)
        return self._moved[device, dtype]

    @cached_property
    def _moved(self) -> dict[tuple[torch.device, torch.dtype], Federation]:
        return {}

    def _copy_to(self, device: torch.device, dtype: torch.dtype) -> Federation:
        def move(held: Samples | None) -> Samples | None:
            return None if held is None else held.to(device, dtype)

        return replace(
            self,
            train=[samples.to(device, dtype) for samples in self.train],
            test=[samples.to(device, dtype) for samples in self.test],
            validation=self.validation and [s.to(device, dtype) for s in self.validation],
            novel_validation=move(self.novel_validation),
            novel_test=move(self.novel_test),
            new_train=[samples.to(device, dtype) for samples in self.new_train],
            new_test=[samples.to(device, dtype) for samples in self.new_test],
        )
