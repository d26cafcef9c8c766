"""Folders and archives: class folders, IDX and the named data sets' official layouts."""

import gzip
import io
import os
import pickle
import shutil
import struct
import tarfile
import zipfile
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from otaflsim.data import limits
from otaflsim.data.readers.pickles import unpickle


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def encoded(array, kind="PNG"):
    Image.fromarray(array).save(content := io.BytesIO(), kind)
    return content.getvalue()


def idx(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def write(folder, files, name="mes données"):
    """Writes files, given by name, as a folder or as an archive."""
    path = folder / name
    if name.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, content in files.items():
                archive.writestr(member, content)
    elif name.endswith(".tar.gz"):
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for member, content in files.items():
                info = tarfile.TarInfo(member)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    else:
        for member, content in files.items():
            (path / member).parent.mkdir(parents=True, exist_ok=True)
            (path / member).write_bytes(content)
    return path


@pytest.fixture
def pack(tmp_path):
    return partial(write, tmp_path)


DOT = encoded(pixels(5, 5))


@pytest.mark.parametrize("name", ["folder", "a.zip", "a.tar.gz"])
def test_class_folders(source, pack, name):
    x = pixels(4, 5, 6, 3)
    x[1] = x[1, ..., :1]
    files = {
        "top/Test/dog/a.png": encoded(x[3]),
        "top/train/dog/a.BMP": encoded(x[2], "BMP"),
        "top/train/cat/b.png": encoded(x[1, ..., 0]),
        "top/train/cat/a.png": encoded(x[0]),
        "top/train/cat/._a.png": b"Finder",
        "__MACOSX/top/a.png": b"Finder",
        "top/train/cat/Thumbs.db": b"Explorer",
    }
    read = source(pack(files, name))
    assert np.array_equal(read.x, x.transpose(0, 3, 1, 2))
    assert (read.y.tolist(), read.rows["test"].tolist()) == ([0, 0, 1, 1], [3])


packings = st.sampled_from(["mes données", "a.zip", "a.tar.gz"])
sides = st.integers(5, 9)


@given(packings, st.sampled_from(["PNG", "BMP", "TIFF", "PPM"]), sides, sides, st.booleans())
def test_images_come_back(source, tmp_path_factory, packing, kind, height, width, grey):
    x, names = pixels(3, 1 if grey else 3, height, width), ["a é", "a é", "b"]
    files = {
        f"{name}/{number}.{kind}": encoded(image.transpose(1, 2, 0).squeeze(), kind)
        for number, (name, image) in enumerate(zip(names, x, strict=True))
    }
    read = source(write(tmp_path_factory.mktemp("images"), files, packing))
    assert np.array_equal(read.x, x) and [read.class_names[y] for y in read.y] == names


@given(packings, st.sampled_from([(8, "u1"), (11, ">i2"), (14, ">f8")]), sides, st.integers(0, 99))
def test_idx_comes_back_or_is_refused_if_cut(
    source, refusal, tmp_path_factory, packing, kind, side, kept
):
    x = pixels(2, side, 10).astype(kind[1])
    files = {"images-idx3-x": idx(x, kind[0]), "labels-idx1-x": idx(np.array([4, 1], "u1"))}
    read = source(write(tmp_path_factory.mktemp("idx"), files, packing))
    assert np.array_equal(read.x[:, 0], x) and read.y.tolist() == [1, 0]
    files["images-idx3-x"] = files["images-idx3-x"][:kept]
    assert "images-idx3-x" in refusal(write(tmp_path_factory.mktemp("idx"), files, packing))


def test_a_class_may_be_called_train(source, pack):
    assert source(pack({"train/a.png": DOT, "bus/a.png": DOT})).class_names == ["bus", "train"]


def test_deep_grey_images_keep_their_values(source, pack):
    deep = pixels(5, 5).astype(np.uint16) * 200
    read = source(pack({"a/1.png": encoded(deep), "b/1.tif": encoded(deep, "TIFF")}))
    assert np.array_equal(read.x, [[deep], [deep]])


def test_image_size_crops_the_centre(source, pack):
    wide = np.repeat([0, 200, 0], [10, 40, 10]).astype(np.uint8) * np.ones((20, 1), np.uint8)
    read = source(pack({"a/1.png": encoded(wide), "b/1.png": DOT}), image_size=10)
    assert read.x.shape == (2, 1, 10, 10) and (read.x[0] == 200).all()


def test_a_folder_is_read_again_when_an_image_changes(source, pack):
    path = pack({"a/1.png": DOT, "b/1.png": DOT})
    assert source(path) is source(path)
    pack({"b/1.png": encoded(np.zeros((5, 5), np.uint8))})
    assert not source(path).x[1].any()


def test_links_in_folders(source, refusal, pack):
    path = pack({"a/1.png": DOT})
    (path / "b").symlink_to(path / "a")
    (path / "loop").symlink_to(path)
    assert source(path).class_names == ["a", "b"]
    (path / "a" / "2.png").symlink_to(path / "gone")
    assert "2.png" in refusal(path)


def test_idx_of_any_type(source, pack):
    x = np.linspace(-1, 1, 12).reshape(2, 6).astype(">f4")
    files = {
        "images.idx2-float": idx(x, 0x0D),
        "labels.idx1-int": idx(np.array([9, 300], ">i4"), 12),
    }
    read = source(pack(files))
    assert np.array_equal(read.x, x) and read.class_names == ["9", "300"]


def test_genuine_mnist(source, pack, real_data):
    folder = real_data / "official" / "mnist"
    files = {
        f"{part}-{kind}-ubyte.gz": (folder / f"t10k-{kind}-ubyte.gz").read_bytes()
        for part in ("train", "t10k")
        for kind in ("images-idx3", "labels-idx1")
    }
    read = source(pack(files), name="mnist")
    assert read.x.shape == (20_000, 1, 28, 28) and read.y[:5].tolist() == [7, 2, 1, 0, 4]
    ones = read.x[read.y == 1].mean((0, 1))
    assert ones[:, 14].sum() > 2 * ones[14].sum()  # upright


def test_genuine_emnist_labels(source, pack, real_data):
    name = "emnist-balanced-{}-{}-ubyte"
    labels = (real_data / "official" / "emnist" / name.format("test", "labels-idx1")).read_bytes()
    images = idx(np.zeros((18_800, 28, 28), np.uint8))
    files = {name.format(part, "labels-idx1"): labels for part in ("train", "test")}
    files |= {name.format(part, "images-idx3"): images for part in ("train", "test")}
    assert np.bincount(source(pack(files), name="emnist").y).tolist() == [800] * 47


@pytest.mark.parametrize(("split", "classes"), [(None, 47), ("letters", 26)])
def test_emnist_is_turned_upright(source, pack, split, classes):
    files = {}
    for name, labels in [("balanced", np.arange(47)), ("letters", np.arange(1, 27))]:
        stored = {"images-idx3": pixels(len(labels), 28, 28), "labels-idx1": labels.astype("u1")}
        for part in ("train", "test"):
            for kind, array in stored.items():
                files[f"gzip/emnist-{name}-{part}-{kind}-ubyte.gz"] = gzip.compress(idx(array))
    read = source(pack(files, "gzip.zip").parent, name="emnist", split=split)
    assert np.array_equal(read.x[:classes, 0], pixels(classes, 28, 28).transpose(0, 2, 1))
    assert read.y[:classes].tolist() == list(range(classes))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(source, pack, classes, binary):
    stems = [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]
    stems = stems if classes == 10 else ["train", "test"]
    x, y = pixels(len(stems), classes, 3, 32, 32), np.arange(classes, dtype=np.uint8)[::-1]
    files = {}
    for stem, rows in zip(stems, x.reshape(len(stems), classes, -1), strict=True):
        labels = {"labels": y} if classes == 10 else {"coarse_labels": y // 5, "fine_labels": y}
        if binary:
            files[f"cifar/{stem}.bin"] = np.column_stack([*labels.values(), rows]).tobytes()
        else:
            batch = {"data": rows} | {key: value.tolist() for key, value in labels.items()}
            files[f"cifar/{stem}"] = pickle.dumps(batch, protocol=2)
    read = source(pack(files, "cifar.tar.gz"), name=f"cifar{classes}")
    assert np.array_equal(read.x, np.concatenate(x)) and (read.y == np.tile(y, len(stems))).all()
    assert len(read.rows["test"]) == classes


def test_a_pickle_as_python_2_wrote_it():
    content = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfatbs."
    )
    assert unpickle(content)["data"].tolist() == [7, 250]


def test_cifar100_class_folders_sort_into_the_official_order(real_data):
    meta = unpickle((real_data / "official" / "cifar-100-python" / "meta").read_bytes())
    assert np.unique(meta["fine_label_names"]).tolist() == meta["fine_label_names"]


def test_cinic_validates_on_its_own_set(federation, pack):
    files = {
        f"{part}/class{label}/{n}.png": encoded(np.full((32, 32, 3), shade, np.uint8))
        for shade, part in enumerate(["train", "valid", "test"])
        for label in range(10)
        for n in range(2)
    }
    dealt = federation(pack(files, "CINIC-10.tar.gz"), name="cinic10", clients=2, scaling="none")
    parts = dealt.train, dealt.validation, dealt.test
    assert [part[0].x.unique().item() for part in parts] == [0, 1, 2]


@pytest.mark.parametrize("cached", [True, False])
def test_miniimagenet_keeps_its_class_split(federation, pack, cached):
    files = {}
    for shade, (part, classes) in enumerate([("train", 64), ("val", 16), ("test", 20)]):
        names = [f"n{label:03}{shade}" for label in range(classes)]
        if cached:
            cache = {"image_data": np.full((classes, 84, 84, 3), shade, np.uint8)}
            cache["class_dict"] = {name: [row] for row, name in enumerate(names)}
            files[f"mini-imagenet-cache-{part}.pkl"] = pickle.dumps(cache)
        else:
            image = encoded(np.full((90, 120, 3), shade, np.uint8))
            files |= {f"{part}/{name}/1.png": image for name in names}
    table = {"novel_classes": True, "partition": "shards", "clients": 4, "scaling": "none"}
    dealt = federation(pack(files), name="miniimagenet", **table)
    parts = dealt.train[0], dealt.novel_validation, dealt.novel_test
    assert [part.x.unique().item() for part in parts] == [0, 1, 2]
    assert dealt.novel_test.x.shape == (20, 3, 84, 84)


IMAGES, LABELS = idx(pixels(2, 5, 5)), idx(np.array([0, 1], np.uint8))


@pytest.mark.parametrize(
    ("files", "table", "message"),
    [
        ({"notes.md": b""}, {}, "holds no class folders"),
        ({"a/1.png": DOT, "logo.png": DOT}, {}, "logo.png is in no class folder"),
        ({"train/1.png": DOT, "test/1.png": DOT}, {}, "is in no class folder"),
        ({"ann/a/1.png": DOT, "bo/b/1.png": DOT}, {}, "laid out differently"),
        ({"test/a/1.png": DOT, "test/b/1.png": DOT}, {}, "has no training set"),
        ({"a/1.png": DOT, "b/1.png": DOT[:50]}, {}, "b/1.png is damaged"),
        ({"a/1.png": DOT, "b/1.png": encoded(pixels(5, 6))}, {}, "6×5 but a/1.png 5×5"),
        ({"a/1.png": DOT, "b/1.png": DOT}, {"channel_axis": 0}, "remove data.channel_axis"),
        ({"train-images-idx3-ubyte": IMAGES}, {}, "no IDX file of train labels"),
        ({"images-idx3-ubyte": IMAGES[:-1], "labels-idx1-ubyte": LABELS}, {}, "instead of 66"),
        ({"images-idx3-ubyte": b"<html>404", "labels-idx1-ubyte": LABELS}, {}, "not an IDX"),
        ({"a/labels-idx1-ubyte": LABELS, "b/labels-idx1-ubyte": IMAGES}, {}, "holds both"),
        ({"data_batch_1.bin": bytes(3073)}, {"name": "cifar10"}, "lacks the file data_batch_2"),
        ({"train/a/1.png": DOT}, {"name": "cifar10"}, "lacks the test set"),
        ({"train/a/1.png": DOT}, {"name": "miniimagenet"}, "has 1 train classes"),
        ({"notes.md": b""}, {"name": "emnist"}, "neither the official files"),
    ],
)
def test_refusals(refusal, pack, files, table, message):
    assert message in refusal(pack(files), **table)


def test_idx_files_give_values_and_class_folders_do_not(source, refusal, pack):
    values = np.array([[0, 1], [1, 0], [0, 1]], ">f4")
    files = {"images-idx3-ubyte": idx(pixels(3, 5, 5)), "labels-idx2-float": idx(values, 0x0D)}
    assert np.array_equal(source(pack(files), classes=False).values, values)
    folders = pack({f"{age}/a.png": encoded(pixels(5, 5)) for age in (18, 19)}, "ages.zip")
    assert "class folders give no values" in refusal(folders, classes=False)


def test_an_unknown_format(refusal, pack):
    assert "of no known format" in refusal(pack({"a.sav": b""}) / "a.sav")


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_a_truncated_archive_is_refused(refusal, pack, name):
    path = pack({f"{n % 2}/{n}.png": encoded(pixels(30 + n, 30)[:30]) for n in range(9)}, name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cannot be read" in refusal(path)


def test_a_pickle_cannot_run_code(refusal, pack, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "not allowed" in refusal(pack({"train": pickle.dumps(Planted())}), name="cifar100")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_an_archive_writes_nothing(source, pack, tmp_path, name):
    (tmp_path / "inner").mkdir()
    path = shutil.move(pack({"../a/1.png": DOT, "../b/1.png": DOT}, name), tmp_path / "inner")
    assert len(source(path).y) == 2
    assert sorted(file.name for file in tmp_path.rglob("*")) == [name, "inner"]


def test_a_link_in_an_archive_is_not_followed(refusal, pack, tmp_path):
    link = tarfile.TarInfo("a/1.png")
    link.type, link.linkname = tarfile.SYMTYPE, str(pack({"1.png": DOT}) / "1.png")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
    assert "a/1.png is a link" in refusal(tmp_path / "a.tar")


@pytest.mark.parametrize(
    ("limit", "value", "files"),
    [
        ("MAX_FILE_BYTES", 5000, {"labels-idx1-ubyte.gz": gzip.compress(bytes(10**6))}),
        ("MAX_FILE_BYTES", 5000, {"a/1.png": bytes(10**6)}),
        ("MAX_ARCHIVE_BYTES", 5000, {"padding": bytes(10**6)}),
        ("MAX_FILES", 2, {"a": b"", "b": b"", "c": b""}),
    ],
)
def test_archive_limits(refusal, pack, monkeypatch, limit, value, files):
    monkeypatch.setattr(limits, limit, value)
    assert "expands" in refusal(pack(files, "a.zip"))


def test_a_zip_with_backslashes(source, pack):
    assert source(pack({"a\\1.png": DOT, "b\\1.png": DOT}, "a.zip")).class_names == ["a", "b"]


def test_no_image_or_frame_is_left_out_silently(refusal, pack):
    first, second = map(Image.fromarray, pixels(2, 5, 5))
    first.save(bands := io.BytesIO(), "TIFF", save_all=True, append_images=[second])
    assert "several frames" in refusal(pack({"a/1.tif": bands.getvalue(), "b/1.png": DOT}))
    assert "save it as PNG" in refusal(pack({"a/1.HEIC": b"", "b/1.png": DOT}, "phone"))
