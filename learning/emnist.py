"""The data of the studies on EMNIST."""

import numpy as np

from otaflsim import data
from otaflsim.data.readers.idx import read_idx


def load() -> tuple[np.ndarray, np.ndarray]:
    """The test file of EMNIST ByMerge: 116,323 upright images [n, 1, 28, 28] and their labels."""
    archive = data.download("emnist") / "gzip.zip"
    test = read_idx(archive, data.DataConfig(), "emnist-bymerge-test-")["test"]
    return test.x, test.y
