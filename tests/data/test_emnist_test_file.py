import gzip
import struct
import zipfile

import numpy as np


def test_the_test_file_of_bymerge_is_read_upright_and_alone(source, tmp_path):
    count = 47
    images = np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype=np.uint8)
    labels = np.arange(count, dtype=np.uint8)[::-1]
    files = {
        "images-idx3": struct.pack(">4i", 0x803, count, 28, 28) + images.swapaxes(1, 2).tobytes(),
        "labels-idx1": struct.pack(">2i", 0x801, count) + labels.tobytes(),
    }
    with zipfile.ZipFile(tmp_path / "gzip.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(f"gzip/emnist-bymerge-test-{name}-ubyte.gz", gzip.compress(content))
            archive.writestr(f"gzip/emnist-bymerge-train-{name}-ubyte.gz", b"never read")
    read = source(tmp_path / "gzip.zip", name="emnist", split="bymerge-test")
    assert np.array_equal(read.x[:, 0], images) and read.y.tolist() == labels.tolist()
    assert list(read.rows) == ["train"]  # so the seed splits it
