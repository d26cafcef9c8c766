from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from otaflsim.core.arrays import open_variables
from otaflsim.data import limits

Y = np.arange(11) % 3
X = np.arange(11 * 6.0).reshape(11, 6)
WORDS = np.array(["bpsk", "fm", "qam é"])
LABELS = {
    "from zero": Y,
    "from one": Y + 1,
    "sparse": np.array([-5, 40, 900])[Y],
    "floats": np.array([0.5, 1.0, 2.5])[Y],
    "column": Y[:, None],
    "row": Y[None],
    "one-hot": np.eye(3)[Y],
    "one-hot by column": np.eye(3)[Y].T,
    "words": WORDS[Y],
    "digits as words": np.array(["2", "10", "100"])[Y],
}


FILES = ["a.npz", "a.h5", "v5.mat", "v73.mat"]
# A stored sample's shape, and how to get [channels, ...] from it.
LAYOUTS = [
    ((6,), lambda x: x),
    ((5, 7), lambda x: x[:, None]),
    ((2, 9), lambda x: x),
    ((9, 2), lambda x: x.transpose(0, 2, 1)),
    ((5, 7, 3), lambda x: x.transpose(0, 3, 1, 2)),
    ((3, 5, 7), lambda x: x),
]


@settings(max_examples=150)
@given(
    st.sampled_from(FILES),
    st.sampled_from(list(LABELS)),
    st.sampled_from(LAYOUTS),
    st.sampled_from([0, -1]),
    st.sampled_from([("x", "y"), ("XTrain", "YTrain"), ("train_images", "train_labels")]),
)
def test_every_format_gives_the_same(source, stored, file, labels, layout, axis, names):
    x = np.random.default_rng(0).normal(size=(11, *layout[0]))
    arrays = dict(zip(names, [np.moveaxis(x, 0, axis), LABELS[labels]], strict=True))
    read = source(stored(file, **arrays))
    assert np.array_equal(read.x, layout[1](x)) and np.array_equal(read.y, Y)


@pytest.mark.parametrize("file", FILES)
def test_complex_samples_become_i_and_q(source, stored, file):
    path = stored(file, x=X - 2j * X, y=Y)
    assert np.array_equal(source(path).x, np.stack([X, -2 * X], axis=1))


@pytest.mark.parametrize("file", FILES)
def test_max_samples_keeps_inputs_with_their_labels(source, stored, file):
    read = source(stored(file, x=X.T, y=Y), max_samples=7)
    rows = read.x[:, 0].astype(int) // 6
    assert len(set(rows)) == 7
    assert np.array_equal(read.x, X[rows]) and np.array_equal(read.y, Y[rows])


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("kept", [0, 0.1, 0.6, 0.9])
def test_a_truncated_file_is_refused(refusal, stored, file, kept):
    path = stored(file, x=X, y=Y)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert refusal(path).startswith(f"{path}: ")


def test_files_that_matlab_wrote():
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    if not (folder / "testhdf5_7.4_GLNX86.mat").exists():
        pytest.skip("this scipy was installed without its test files")
    for name in ("testhdf5_7.4_GLNX86.mat", "testdouble_7.4_GLNX86.mat"):
        with open_variables(folder / name, limits.check_size) as (variable,):
            values = variable.whole(limits.check_size)
        np.testing.assert_allclose(values, [np.arange(9) * np.pi / 4])


def test_matlab_structs_sparse_matrices_and_character_arrays(source, tmp_path):
    inner = {"sig": scipy.sparse.csc_matrix(X), "mod": WORDS[Y]}
    scipy.io.savemat(tmp_path / "a.mat", {"set": inner})
    read = source(tmp_path / "a.mat", x_key="set.sig", y_key="Set/Mod")
    assert np.array_equal(read.x, X) and np.array_equal(read.y, Y)
    assert read.class_names == WORDS.tolist()


def test_a_matlab_object_is_explained(refusal, stored):
    path = stored("v73.mat", x=X, y=np.arange(6))
    with h5py.File(path, "r+") as file:
        file["y"].attrs["MATLAB_object_decode"] = 3
    assert "cellstr" in refusal(path)


def test_radioml(federation, stored):
    label, snr = np.repeat(np.arange(24), 20), np.tile(np.arange(-20, 20, 2), 24)
    x = np.empty((480, 1024, 2), np.float32)
    x[..., 0], x[..., 1] = label[:, None], snr[:, None]
    path = stored(
        "GOLD_XYZ_OSC.0001_1024.hdf5", X=x, Y=np.eye(24, dtype=int)[label], Z=snr[:, None]
    )
    dealt = federation(path, min_snr_db=0, clients=1, scaling="none")
    (train,) = dealt.train
    assert (dealt.classes, train.x.shape) == (24, (192, 2, 1024))
    assert (train.x[:, 0, 0] == train.y).all() and train.x[:, 1].min() == 0


def test_a_huge_file_is_refused_unread_and_can_be_sampled(source, refusal, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", (2_555_904, 1024, 2), np.float32, chunks=(8, 1024, 2))
        file["Y"] = (np.arange(2_555_904) % 24).astype(np.uint8)
    assert "19.5 GiB as float32, over the limit of 8 GiB; set data.max" in refusal(
        tmp_path / "a.h5"
    )
    assert source(tmp_path / "a.h5", max_samples=50).x.shape == (50, 2, 1024)


@pytest.mark.parametrize("file", FILES)
def test_every_format_meets_the_size_limit(refusal, stored, monkeypatch, file):
    path = stored(file, x=X, y=Y)
    monkeypatch.setattr(limits, "MAX_VALUES", X.size - 1)
    assert "over the limit" in refusal(path)


def test_keys_settle_what_is_ambiguous(source, npz):
    x = np.arange(11 * 11 * 8).reshape(11, 11, 8)
    path = npz(a=x, b=Y, c=x, d=Y, who=Y, whom=Y)
    keys = {"x_key": "a", "y_key": "b", "x_test_key": "c", "y_test_key": "d"}
    keys |= {"partition": "natural", "client_key": "who", "client_test_key": "whom"}
    read = source(path, sample_axis=1, channel_axis=-1, **keys)
    assert np.array_equal(read.x[read.rows["test"]], x.transpose(1, 2, 0))
    assert np.array_equal(read.client, np.r_[Y, Y])
    assert np.array_equal(source(npz(x=X, y=Y), shape=[1, 6]).x, X[:, None])


@pytest.mark.parametrize(
    ("arrays", "table", "message"),
    [
        ({"a": X, "b": Y}, {}, "has no variable x, but a [11, 6], b [11]; set data.x_key"),
        ({"x": X, "data": X, "y": Y}, {}, "has both 'x' and 'data'; set data.x_key"),
        ({"x": X, "labels": Y}, {"y_key": "lables"}, "did you mean 'labels'"),
        ({"x": X, "y": Y, "x_test": X}, {}, "set data.y_test_key"),
        ({"x": X, "y": Y}, {"x_key": "y"}, "two roles"),
        ({"x": X, "y": Y}, {"y_key": -1}, "which only a table has; name one whole variable, of x"),
        ({"a": X, "b": X, "y": Y}, {"x_key": ["a", "b"]}, "data.x_key lists or numbers columns"),
        ({"x": X, "y": Y, "client": X}, {"partition": "natural"}, "one client id for each sample"),
        ({"x": X, "fine": Y, "x_test": X, "y_test": Y}, {"y_key": "fine"}, "set data.y_test_key"),
        ({"x": np.eye(11), "y": Y}, {}, "set data.sample_axis to 0 or 1 (axes count from 0)"),
        ({"x": X, "y": Y}, {"sample_axis": 1}, "data.sample_axis to 0 (axes count from 0)"),
        ({"x": X[1:], "y": Y}, {}, "there are 11 labels"),
        ({"x": X.reshape(11, 2, 3), "y": Y}, {}, "set data.channel_axis"),
        ({"x": X, "y": Y}, {"channel_axis": 2}, "correct data.channel_axis"),
        ({"x": X, "y": Y}, {"shape": [5]}, "data.shape = [5] does not fit"),
        ({"x": X, "y": np.ones((11, 3))}, {}, "not one-hot"),
        ({"x": X, "y": Y * 0}, {}, "at least two classes"),
        ({"x": X, "y": np.linspace(0, 1, 11)}, {}, "look like measurements"),
        ({"x": X, "y": np.where(Y == 2, np.nan, Y)}, {}, "sample 2 (from 0) has no label"),
        ({"x": X, "y": np.array(["fm", "FM", "am"])[Y]}, {}, "look alike"),
        ({"x": X, "y": np.array(["a b", "a\xa0 b", "c"])[Y]}, {}, "look alike"),
        ({"x": X, "y": np.array(["1", "1.0", "2"])[Y]}, {}, "look alike"),
        ({"x": X, "y": np.array(["am", "fm", "nan"])[Y]}, {}, "sample 2 (from 0) has no label"),
        ({"x": X, "y": np.array(["am", "<undefined>", "fm"])[Y]}, {}, "sample 1 (from 0) has no"),
        (
            {"x": X, "y": Y + 1, "client": Y, "x_test": -X, "y_test": Y, "client_test": Y},
            {"partition": "natural"},
            "class '0' has test samples but no training sample",
        ),
        ({"x": X, "y": WORDS[Y].astype(object)}, {}, "never unpickled"),
        ({"x": np.where(X == 20, np.nan, X), "y": Y}, {}, "train sample 3 (from 0) holds NaN"),
        ({"x": X * 1e300, "y": Y}, {}, "infinite as float32"),
        ({"x": X.astype(str), "y": Y}, {}, "one array of numbers"),
        ({"x": X, "y": Y, "x_test": X[:, :5], "y_test": Y}, {}, "test samples have shape [5]"),
        ({"x": X.astype("u1"), "y": Y, "x_test": X, "y_test": Y}, {}, "scales may differ"),
        ({"x": X, "y": Y, "x_test": X, "y_test": WORDS[Y]}, {}, "numbers in one set and text"),
        ({"x": X[:0], "y": Y[:0]}, {}, "the train set is empty"),
        ({"x": X, "y": Y}, {"partition": "natural"}, "set data.client_key"),
        ({"x": X, "y": Y}, {"min_snr_db": 0}, "remove data.min_snr_db"),
        ({"x": X, "y": Y, "Z": Y}, {"min_snr_db": 9}, "the highest SNR is 2 dB"),
        ({"x": X, "y": Y}, {"name": "cifar10"}, "but cifar10 has 10 of shape [3, 32, 32]"),
    ],
)
def test_refusals(refusal, npz, arrays, table, message):
    assert message in refusal(npz(**arrays), **table)


@pytest.mark.parametrize("names", [("rx_test", "mod_test"), ("Xte", "Yte")])
def test_a_test_set_that_is_not_found_is_refused(source, refusal, npz, names):
    path = npz(x=X, y=Y, **dict(zip(names, [X, Y], strict=True)))
    assert "test" not in source(path, test_fraction=0.2).rows
    assert names[0] in refusal(path) and "set data.x_test_key" in refusal(path)
    assert len(source(path, x_test_key=names[0], y_test_key=names[1]).rows["test"]) == 11


def test_rounded_measurements_are_refused(federation, refusal, npz):
    x = np.random.default_rng(0).uniform(-5, 5, (600, 1))
    y = np.sin(x).round(1)
    assert "regression" in refusal(npz(x=x, y=y), clients=2)
    assert federation(npz(x=x, y=y), clients=2, allow_odd_labels=True).classes == 21


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [np.arange(1, 11) / 2, np.arange(40.0)])
def test_a_few_fractions_or_many_whole_numbers_are_classes(federation, npz, names):
    y = np.tile(names, 10)
    assert federation(npz(x=np.arange(len(y)), y=y), clients=2).classes == len(names)


def test_a_missing_file(refusal, tmp_path):
    assert "does not exist" in refusal(tmp_path / "gone.npz")


@pytest.fixture
def loader(tmp_path):
    def write(result):
        header = "import torch\nx, y = torch.eye(8, 9), [1, 2] * 4\n"
        (tmp_path / "mine.py").write_text(f"{header}def load(): return {result}\n")
        return f"{tmp_path / 'mine.py'}:load"

    return write


@pytest.mark.parametrize(
    ("result", "table", "train"),
    [
        ("x.requires_grad_(), y", {"clients": 1}, [6]),
        ("x, y, x + 2, y", {"clients": 1}, [8]),
        ("dict(x=x, y=y, client=list('aaabbbbb'))", {"partition": "natural"}, [2, 4]),
    ],
)
def test_a_loader(federation, loader, result, table, train):
    assert [len(client) for client in federation(loader=loader(result), **table).train] == train


@pytest.mark.parametrize(
    ("result", "message"),
    [("1 / 0", "ZeroDivisionError"), ("None", "NoneType"), ("(x, y), (x, y)", "not one array")],
)
def test_a_bad_loader(refusal, loader, result, message):
    assert message in refusal(loader=loader(result)).partition("data.loader: ")[2]


@pytest.mark.parametrize(
    ("usual", "stray", "count"),
    [
        ("<=50K", "<=50K.", 30),
        ("sit", "'sit'", 1),
        ("walk_up", "Walk up", 3),
        ("run", "run\u200b", 2),
        ("-1", "\u22121", 5),
        ("sit", "**sit**", 1),
        ("standing", "stnading", 1),
    ],
)
def test_a_stray_label_is_refused(federation, refusal, npz, usual, stray, count):
    y = [usual, "other"] * 30 + [stray] * count
    path = npz(x=np.arange(len(y)), y=y)
    assert repr(stray) in refusal(path, clients=2)
    assert federation(path, clients=2, allow_odd_labels=True).classes == 3


def test_a_stray_group_is_refused(refusal, npz):
    path = npz(x=np.arange(40), y=[0, 1] * 20, who=["ann"] * 20 + ["bo"] * 19 + ["ann,"])
    assert "'ann,'" in refusal(path, clients=2, group_key="who")


def test_signs_and_digits_tell_labels_apart(federation, npz):
    y = ["A+", "A-", "C", "C++", "<=50K", ">50K", "1.5", "15", "16QAM", "a", "A"] * 20 + ["64QAM"]
    assert federation(npz(x=np.arange(len(y)), y=y), clients=2).classes == 12
