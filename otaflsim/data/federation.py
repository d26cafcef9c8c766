"""Data as the learning layer sees it: each client's own samples, as tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import to_device_of


@dataclass(frozen=True)
class Samples:
    """Inputs ``x`` [m, ...] (images: [m, channels, height, width]) and int64 labels ``y`` [m]."""

    x: torch.Tensor
    y: torch.Tensor

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def labels(self) -> np.ndarray:
        """``y`` on the host, where reading it makes no GPU wait."""
        return self.y.cpu().numpy()

    @cached_property
    def classes(self) -> np.ndarray:
        """The labels that occur, in ascending order."""
        return np.unique(self.labels)

    def take(self, rows: np.ndarray) -> Samples:
        """The samples at ``rows``, in that order."""
        index = to_device_of(self.y, rows, torch.int64)
        return Samples(self.x.index_select(0, index), self.y.index_select(0, index))

    def to(self, device: torch.device, dtype: torch.dtype) -> Samples:
        """On ``device``. Integer inputs, such as token ids, keep their type."""
        x = self.x.to(device, dtype if self.x.is_floating_point() else None)
        moved = Samples(x, self.y.to(device))
        vars(moved)["labels"] = self.labels
        return moved


@dataclass(frozen=True)
class Federation:
    """Every client's samples. Each list has one entry per client."""

    train: list[Samples]
    test: list[Samples]
    """Empty under the novel-class protocol, which tests on `novel_test`."""
    classes: int
    """Labels run from 0 to ``classes - 1``."""
    checksum: str
    """Identifies the source's content, wherever it is stored."""
    validation: list[Samples] | None = None
    novel_validation: Samples | None = None
    """Pooled samples of classes that no client trains on."""
    novel_test: Samples | None = None

    def describe(self) -> str:
        """One line by which a user can tell whether the data was read as they meant."""
        test = sum(map(len, self.test)) + len(self.novel_test or ())
        return (
            f"{sum(map(len, self.train)):,} training and {test:,} test samples of shape "
            f"{list(self.train[0].x.shape[1:])}, {self.classes} classes, {len(self.train)} clients"
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> Federation:
        """All samples on ``device``, as `Samples.to` moves them."""

        def move(held: Samples | None) -> Samples | None:
            return None if held is None else held.to(device, dtype)

        return replace(
            self,
            train=[samples.to(device, dtype) for samples in self.train],
            test=[samples.to(device, dtype) for samples in self.test],
            validation=self.validation and [s.to(device, dtype) for s in self.validation],
            novel_validation=move(self.novel_validation),
            novel_test=move(self.novel_test),
        )
