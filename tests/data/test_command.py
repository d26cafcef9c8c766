"""A user's own files, from the command line to the metrics."""

import struct

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat

Y = np.repeat([0, 1, 2], 20)
X = (np.random.default_rng(0).integers(90, size=(60, 6, 6)) + 60 * Y[:, None, None]).astype("u1")
NAMES = np.array(["am", "fm é", "qam"])[Y]


@pytest.fixture
def train(cli, tmp_path):
    """Runs a config with these lines under [data], and returns its metrics."""

    def run(name, *lines, model="mlp", rounds=2):
        config = tmp_path / "mes données" / f"{name}.toml"
        head = [f"rounds = {rounds}", 'device = "cpu"', f'model = "{model}"', "[data]"]
        config.write_text("\n".join([*head, *lines]), encoding="utf-8")
        status, _, error = cli("run", config, "--out", f"essai é/{name}")
        assert status == 0, error
        return pd.read_csv(tmp_path / "essai é" / name / "metrics.csv")

    return run


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mes données").mkdir()
    return tmp_path / "mes données"


def test_every_format_trains_to_the_same_numbers(train, folder):
    np.savez(folder / "a.npz", x=X, y=Y)
    savemat(folder / "a.mat", {"rx": X.transpose(1, 2, 0), "mod": Y[:, None] + 1.0})
    with h5py.File(folder / "a.h5", "w") as file:
        file["train/images"], file["train/labels"] = X, np.eye(3)[Y]
    table = pd.DataFrame(X.reshape(60, -1) + 0.0).assign(Label=NAMES)
    table.to_csv(folder / "a.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    for number, (image, name) in enumerate(zip(X, NAMES, strict=True)):
        (folder / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "images" / name / f"{number:02}.png")
    (folder / "idx").mkdir()
    for name, array in [("images-idx3-ubyte", X), ("labels-idx1-ubyte", (7 * Y).astype("u1"))]:
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / "idx" / name).write_bytes(header + array.tobytes())
    (folder / "mine.py").write_text(
        f"import numpy\ndef load(): return numpy.load({str(folder / 'a.npz')!a})\n"
    )
    sources = [
        ['path = "a.npz"'],
        ['path = "a.mat"', 'x_key = "rx"', 'y_key = "mod"', "sample_axis = -1"],
        ['path = "a.h5"'],
        ['path = "a.csv"', "shape = [6, 6]"],
        ['path = "images"'],
        ['path = "idx"'],
        ['loader = "mine.py:load"'],
    ]
    first, *others = (
        train(str(number), *lines, "clients = 3", "test_fraction = 0.25")[["loss", "accuracy"]]
        for number, lines in enumerate(sources)
    )
    assert first["loss"].notna().any()
    for other in others:
        pd.testing.assert_frame_equal(other, first, rtol=1e-5)


def test_a_client_column_makes_the_clients(train, folder):
    table = pd.DataFrame({"gain": X[:, 0, 0], "class": NAMES, "phone": NAMES})
    table.to_csv(folder / "a.csv", index=False)
    metrics = train(
        "a",
        'path = "a.csv"',
        'partition = "natural"',
        'client_key = "phone"',
        "allow_copies = true",
    )
    assert (metrics["accuracy_majority"] == 1).all()  # each phone saw one class


def test_cnn1d_learns_radioml_samples(train, folder):
    y, snr = np.repeat([0, 1], 60), np.tile([-20, 10, 30], 40)
    rng = np.random.default_rng(0)
    phase = np.array([0.05, 1.5])[y, None] * np.arange(1024) + rng.uniform(0, 7, (120, 1))
    x = np.stack([np.cos(phase), np.sin(phase)], -1)
    x += rng.normal(size=x.shape) * 10 ** (-snr[:, None, None] / 20)
    with h5py.File(folder / "GOLD.hdf5", "w") as file:
        file["X"], file["Y"], file["Z"] = x.astype("f4"), np.eye(24, dtype=int)[y], snr[:, None]
    lines = ['path = "GOLD.hdf5"', "min_snr_db = 10", "clients = 2", 'partition = "iid"']
    assert train("a", *lines, model="cnn1d", rounds=15)["accuracy"].iloc[-1] > 0.9
