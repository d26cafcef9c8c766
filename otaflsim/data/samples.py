"""One client's inputs and targets, as tensors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from otaflsim.core.lazy import np, torch
from otaflsim.core.transfer import in_precision, to_device_of


@dataclass(frozen=True)
class Samples:
    """A set of inputs ``x`` [m, ...] and their targets ``y``.

    Images have the shape [m, channels, height, width]. ``y`` holds int64 labels [m] or, for an
    objective without classes, continuous values [m, ...].
    """

    x: torch.Tensor
    y: torch.Tensor
    ordered: bool = False
    """Whether the order matters, as in a sequence of pilots. A client that adapts on a few samples
    then takes the first ones."""

    def __len__(self) -> int:
        return self.y.shape[0]

    @cached_property
    def labels(self) -> np.ndarray:
        """``y`` as a numpy array on the CPU, which can be read without waiting for a GPU."""
        return self.y.cpu().numpy()

    @cached_property
    def classes(self) -> np.ndarray:
        """The labels that occur, in ascending order."""
        return np.unique(self.labels)

    def take(self, rows: np.ndarray) -> Samples:
        """Return the samples at ``rows``, in that order."""
        index = to_device_of(self.y, rows, torch.int64)
        return Samples(self.x.index_select(0, index), self.y.index_select(0, index))

    def to(self, device: torch.device, dtype: torch.dtype) -> Samples:
        """Return the samples on ``device``, in the precision of ``dtype``.

        Integers, such as token ids, stay integers, and complex values stay complex.
        """
        y = in_precision(self.y, dtype)
        moved = Samples(in_precision(self.x, dtype).to(device), y.to(device), self.ordered)
        vars(moved)["labels"] = self.labels if y is self.y else y.cpu().numpy()
        return moved
