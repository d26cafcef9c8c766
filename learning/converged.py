"""The data and the control that converged.toml names."""

import gzip
import zipfile
from typing import ClassVar

import numpy as np

from otaflsim import data
from otaflsim.learning.algorithms import local


class Local(local.Local):
    """Scored as the other cases are: by the mean over clients, and not over all test samples."""

    pools_accuracy: ClassVar[bool] = False


def load() -> tuple[np.ndarray, np.ndarray]:
    """The test file of EMNIST ByMerge: 116,323 upright images [n, 1, 28, 28] and their labels."""
    with zipfile.ZipFile(data.download("emnist") / "gzip.zip") as archive:
        images, labels = (
            gzip.decompress(archive.read(f"gzip/emnist-bymerge-test-{part}-ubyte.gz"))
            for part in ("images-idx3", "labels-idx1")
        )
    # An IDX file begins with four bytes of its own, and four for each axis.
    transposed = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return transposed.swapaxes(2, 3).copy(), np.frombuffer(labels, np.uint8, offset=8).copy()
