"""What only MATLAB stores: a cell for each client, struct arrays, sparse matrices and objects."""

import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from otaflsim.core.arrays import open_variables
from otaflsim.data import limits

pytestmark = pytest.mark.filterwarnings("error")

VERSIONS = ["v5.mat", "v73.mat"]
# One client has as many samples as features, one has a single sample, and 10 sorts after 9.
SIZES = [6, 5, 1, *[7] * 8]
OWNERS = np.repeat(np.arange(len(SIZES)), SIZES)
X = np.random.default_rng(0).normal(size=(len(OWNERS), 5))
Y = np.arange(len(OWNERS)) % 3


def cells(array, form=lambda own: own):
    return [form(array[client == OWNERS]) for client in range(len(SIZES))]


@pytest.mark.parametrize("file", VERSIONS)
@pytest.mark.parametrize("form", [np.asarray, np.transpose, scipy.sparse.csc_matrix])
@pytest.mark.parametrize(
    "y",
    [
        cells(Y),
        cells(Y[:, None] + 1.0),
        cells(np.eye(3)[Y]),
        cells(np.eye(3)[Y], np.transpose),
        cells(np.array(["am", "fm", "qam"])[Y]),
    ],
)
def test_a_cell_for_each_client(source, stored, file, form, y):
    read = source(stored(file, X=cells(X, form), Y=y), partition="natural")
    assert np.array_equal(read.x, X) and np.array_equal(read.y, Y)
    assert np.array_equal(read.client, OWNERS) and read.client_names[9] == "10"


@pytest.mark.parametrize("file", VERSIONS)
def test_cells_are_the_same_data_as_arrays_with_ids(source, stored, npz, file):
    path = stored(file, XTrain=cells(X), YTrain=cells(Y), XTest=cells(-X), YTest=cells(Y))
    plain = npz(x=X, y=Y, client=OWNERS, x_test=-X, y_test=Y, client_test=OWNERS)
    assert source(path, partition="natural").checksum == source(plain, partition="natural").checksum


@pytest.mark.parametrize("file", VERSIONS)
def test_cells_of_images_with_complex_targets(source, stored, file):
    images, targets = X[:, :, None] * np.arange(6), X[:, :2] + 1j * X[:, 2:4]
    # MATLAB drops the last axis of the client that has one image.
    x = cells(images, lambda own: np.moveaxis(own, 0, -1).squeeze())
    path = stored(file, x=x, y=cells(targets, np.transpose))
    read = source(path, classes=False, partition="natural")
    assert np.array_equal(read.x[:, 0], images) and np.array_equal(read.values, targets)


@pytest.mark.parametrize("file", VERSIONS)
def test_cells_take_ids_and_snrs(source, stored, file):
    ids = np.array(list("bbaaaaaaaaa"))
    path = stored(file, x=cells(X), y=cells(Y), client=ids, snr=cells(X[:, 0]))
    read, kept = source(path, partition="natural", min_snr_db=0), X[:, 0] >= 0
    assert np.array_equal(read.x, X[kept]) and np.array_equal(read.client, OWNERS[kept] < 2)


@pytest.mark.parametrize("file", VERSIONS)
def test_a_struct_for_each_client(source, stored, file):
    path = stored(file, x=cells(X), y=cells(Y))
    if file == "v5.mat":
        users = np.array(list(zip(cells(X), cells(Y), strict=True)), [("x", "O"), ("y", "O")])
        scipy.io.savemat(path, {"users": users})
    else:
        with h5py.File(path, "r+") as opened:
            opened.create_group("users").attrs["MATLAB_class"] = np.bytes_("struct")
            for name in "xy":
                opened[name].attrs.clear()
                opened.move(name, f"users/{name}")
    read = source(path, partition="natural", x_key="users.x", y_key="users.y")
    assert np.array_equal(read.x, X) and np.array_equal(read.client, OWNERS)


def replaced(items, at, item):
    return [*items[:at], item, *items[at + 1 :]]


@pytest.mark.parametrize("file", VERSIONS)
@pytest.mark.parametrize(
    ("arrays", "table", "message"),
    [
        ({}, {"partition": "iid"}, 'samples, set data.partition = "natural", and otherwise'),
        ({"y": cells(Y)[1:]}, {}, "x has [1, 11] cells and y [1, 10]"),
        ({"x": replaced(cells(X), 3, np.empty((0, 0)))}, {}, "x{4} is empty"),
        ({"x": replaced(cells(X), 4, np.ones((7, 4)))}, {}, "x{5} is [7, 4], y{5} is [1, 7]"),
        ({"y": replaced(cells(Y), 4, Y[:6])}, {}, "x{5} is [7, 5], y{5} is [1, 6]"),
        ({"y": replaced(cells(Y), 2, np.array(["am"]))}, {}, "y{3} and y{1} mix text and numbers"),
        ({"x": [X[:5]] * 2, "y": [Y[:5]] * 2}, {}, "data.sample_axis to 0 or 1"),
        ({}, {"sample_axis": 1}, "do not fit along axis 1"),
        ({"client": OWNERS}, {}, "give an id for each cell"),
        ({"y": Y[:11], "client": Y[:11]}, {}, "join them in MATLAB with cat"),
        ({"x": X[:2], "y": np.array(["am", ""])}, {"partition": "iid"}, "y{2} is empty"),
    ],
)
def test_refusals(refusal, stored, file, arrays, table, message):
    path = stored(file, **{"x": cells(X), "y": cells(Y)} | arrays)
    assert message in refusal(path, **{"partition": "natural"} | table)


def test_cells_meet_the_size_limit_together(refusal, stored, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", X.size - 1)
    path = stored("v73.mat", x=cells(X), y=cells(Y))
    assert "over the limit" in refusal(path, partition="natural")


@pytest.mark.parametrize("file", VERSIONS)
def test_a_sparse_matrix(source, stored, file):
    x = X * (X > 0)
    assert np.array_equal(source(stored(file, x=scipy.sparse.csc_matrix(x), y=Y)).x, x)


def element(kind, content):
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)


def with_strings(path, *names):
    """Appends what MATLAB writes for each string, and the nameless array that holds their text."""

    def array(kind, *parts):
        return element(14, element(6, struct.pack("<II", kind, 0)) + b"".join(parts))

    size, nameless = element(5, struct.pack("<ii", 1, 1)), element(1, b"")
    handle = array(13, size, nameless, element(6, struct.pack("<I", 0xDD000000)))
    with path.open("ab") as file:
        for name in names:
            file.write(
                array(17, *(element(1, word) for word in (name, b"MCOS", b"string")), handle)
            )
        file.write(array(9, size, nameless, element(2, b"\0")))
    return path


def test_strings_spoil_no_other_variable(source, refusal, stored, monkeypatch):
    path = with_strings(stored("v5.mat", x=X, y=Y), b"note", b"site")
    assert np.array_equal(source(path).x, X) and np.array_equal(source(path).y, Y)
    assert "note is a MATLAB object" in refusal(path, y_key="note")
    assert "site is a MATLAB object" in refusal(path, x_key="site")
    monkeypatch.setattr(limits, "MAX_VALUES", X.size - 1)
    assert "over the limit" in refusal(path)


def test_version_4(source, tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"x": X, "y": Y}, format="4")
    assert np.array_equal(source(tmp_path / "a.mat").x, X)


@pytest.fixture
def genuine():
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    if not (folder / "testcell_7.4_GLNX86.mat").exists():
        pytest.skip("this scipy was installed without its test files")
    return folder


def test_cells_that_matlab_wrote(genuine):
    with open_variables(genuine / "testcell_7.4_GLNX86.mat", limits.check_size) as (variable,):
        found = [cell.whole(limits.check_size).tolist() for cell in variable.cells()[1:]]
    assert found == [[[1]], [[1, 2]], [[1, 2, 3]]]


def test_function_handles_that_matlab_wrote_spoil_no_other_variable(genuine):
    with open_variables(genuine / "some_functions.mat", limits.check_size) as variables:
        found = {v.name: v.whole(limits.check_size).item() for v in variables if len(v.name) == 1}
    assert found == {"a": -3.9, "b": 52, "c": 0}
