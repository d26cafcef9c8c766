"""Targets that are read as values, for regression."""

import numpy as np
import pytest

pytestmark = pytest.mark.filterwarnings("error")

FILES = ["a.npz", "a.h5", "v5.mat", "v73.mat"]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(11, 6))
TARGETS = {
    "numbers": RNG.normal(size=11),
    "a column": RNG.normal(size=(11, 1)),
    "vectors": RNG.normal(size=(11, 3)),
    "matrices": RNG.normal(size=(11, 2, 3)),
    "complex": RNG.normal(size=(11, 8)).view(complex),
    "as if one-hot": np.eye(3)[np.arange(11) % 3],
    "whole numbers": np.arange(11) * 10 - 30,
    "square": RNG.normal(size=(11, 11)),
}


def shaped(y):
    return y[:, None] if y.ndim == 1 else y


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("axis", [0, -1])
def test_targets_come_back(source, stored, file, kind, axis):
    path = stored(file, x=np.moveaxis(X, 0, axis), y=np.moveaxis(TARGETS[kind], 0, axis))
    given = None if file.endswith(".mat") or axis == 0 else axis
    read = source(path, classes=False, sample_axis=given)
    assert np.array_equal(read.x, X) and np.array_equal(read.values, shaped(TARGETS[kind]))


@pytest.mark.parametrize("file", FILES)
def test_only_matlab_leaves_the_sample_axis_in_doubt(source, refusal, stored, file):
    path = stored(file, x=X, y=2 * X)
    if file.endswith(".mat"):
        assert "data.sample_axis to 0 or 1" in refusal(path, classes=False)
    else:
        assert np.array_equal(source(path, classes=False).values, 2 * X)
    assert np.array_equal(source(path, classes=False, sample_axis=0).values, 2 * X)
    assert np.array_equal(source(path, classes=False, sample_axis=1).values, 2 * X.T)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("y", [X[1:], X[1:, 0], X[1:, :2]])
def test_a_missing_target_does_not_turn_features_into_samples(refusal, stored, file, y):
    assert "give one target for each sample" in refusal(stored(file, x=X, y=y), classes=False)


@pytest.mark.parametrize("file", FILES)
def test_a_subset_keeps_inputs_with_their_targets_and_clients(source, stored, file):
    path = stored(file, x=X, y=1j * X[:, :2], client=1 * (X[:, 0] > 0), snr=X[:, 1])
    read = source(path, classes=False, partition="natural", min_snr_db=-1, max_samples=7)
    assert len(read.x) == 7 and read.x[:, 1].min() >= -1
    assert np.array_equal(read.values, 1j * read.x[:, :2])
    assert np.array_equal(read.client, read.x[:, 0] > 0)


def test_a_loader_with_a_test_set(source, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\nx = torch.eye(5)\ndef load(): return x, 1j * x, x[:1], 2j * x[:1]\n"
    )
    read = source(loader=f"{tmp_path / 'mine.py'}:load", classes=False)
    assert np.array_equal(read.values, np.r_[1j * np.eye(5), 2j * np.eye(1, 5)])


TABLE = "a,re,b,im\n1,0.25,2,-3\n4,1e-3,5,6\n7,007,8,9.5\n"


@pytest.mark.parametrize(
    ("text", "y_key"),
    [
        (TABLE, ["im", "re"]),
        ("Run 3, roof\n\n" + TABLE.upper(), ["im", "re"]),
        (TABLE.replace(",", ";").replace(".", ","), ["im", "re"]),
        (TABLE.partition("\n")[2], [-1, 1]),
    ],
)
def test_several_columns_of_a_table(source, tmp_path, text, y_key):
    (tmp_path / "a.csv").write_text(text)
    read = source(tmp_path / "a.csv", classes=False, y_key=y_key)
    assert read.x.tolist() == [[1, 2], [4, 5], [7, 8]]
    assert read.values.tolist() == [[-3, 0.25], [6, 0.001], [9.5, 7]]


def test_whole_numbers_in_a_table_are_values(source, tmp_path):
    (tmp_path / "a.csv").write_text("a,target\n1,10\n2,01\n3,1\n")
    assert source(tmp_path / "a.csv", classes=False).values.tolist() == [[10], [1], [1]]


@pytest.mark.parametrize(
    ("text", "table", "message"),
    [
        (
            "a,y\n1,2\n2,fm\n",
            {},
            "line 3: 'fm' in column 'y' is no number; correct it, or for class",
        ),
        ("a,y\n1,2\n2,NA\n", {}, "line 3: 'NA' in column 'y' is no number; fill in the missing"),
        ("a;y\n1;1.500\n", {}, "line 2: '1.500' may be a fraction or thousands"),
        ("site,a,y\nA,1,2\nB,3,4\nTotal,4,6\n", {"x_key": "a"}, "line 4: 'Total'"),
        (TABLE, {"y_key": ["re", "imag"]}, "has nothing named 'imag', for data.y_key"),
        (TABLE, {"y_key": ["re", "RE"]}, "column 're' has two roles"),
    ],
)
def test_refusals_of_tables(refusal, tmp_path, text, table, message):
    (tmp_path / "a.csv").write_text(text)
    assert message in refusal(tmp_path / "a.csv", classes=False, **table)
