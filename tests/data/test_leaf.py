"""The JSON files of the LEAF benchmark."""

import json

import numpy as np
import pytest
from PIL import Image


def leaf(**users):
    return {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
    }


ANN, BO = ([[0.5, 1], [2, 3]], [3, 7]), ([[4, 5]], [7])


@pytest.fixture
def saved(tmp_path):
    def save(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(
                content if isinstance(content, str) else json.dumps(content)
            )
        return tmp_path

    return save


def test_each_user_is_a_client_with_its_stored_sets(federation, saved):
    folder = saved(
        {
            "train/all_data_0.json": leaf(bo=BO),
            "train/all_data_1.json": leaf(ann=ANN),
            "test/all_data_0.json": leaf(bo=([[6, 7]], [3]), ann=([[8, 9]], [7])),
            "all_data/all_data_0.json": leaf(cy=ANN),
            "info.json": {"year": 2020},
            "train/.ipynb_checkpoints/a.json": leaf(cy=ANN),
        }
    )
    data = federation(folder, partition="natural", scaling="none")
    assert (data.encoding.clients, data.encoding.class_names) == (("ann", "bo"), ("3", "7"))
    held = [sorted(zip(s.x.tolist(), s.y.tolist(), strict=True)) for s in data.train + data.test]
    assert held == [[([0.5, 1], 0), ([2, 3], 1)], [([4, 5], 1)], [([8, 9], 1)], [([6, 7], 0)]]


def test_one_file_or_a_folder_of_them_is_the_training_set(source, saved):
    folder = saved({"a.json": leaf(bo=BO, nobody=([], []), ann=ANN)})
    for path in (folder, folder / "a.json"):
        read = source(path, shape=[1, 2], channel_axis=0, classes=False)
        assert read.x.tolist() == [[[0.5, 1]], [[2, 3]], [[4, 5]]]
        assert (read.values.tolist(), list(read.rows)) == ([[3], [7], [7]], ["train"])


def test_other_json_beside_images_is_skipped(source, refusal, saved):
    folder = saved({"info.json": {"year": 2020}, "a/1.json": {}, "b/1.json": {}})
    for level, name in enumerate("ab"):
        Image.fromarray(np.full((5, 5), level, np.uint8)).save(folder / name / "1.png")
    assert source(folder).class_names == ["a", "b"]
    assert "data.partition" in refusal(folder, partition="natural")
    assert "data.shape" in refusal(folder, shape=[25])


@pytest.mark.parametrize("first", ["train/a.json", "a.json"])
@pytest.mark.parametrize(
    "other", ["test.json", "eval/b.json", "more/b.json", "test/1/b.json", "test/b.json.gz"]
)
def test_no_samples_are_passed_over(refusal, saved, first, other):
    content = "packed" if other.endswith(".gz") else leaf(a=BO)
    assert f"{other} may" in refusal(saved({first: leaf(a=ANN), other: content}))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train.json": leaf(a=ANN), "mytest.json": leaf(b=BO)}, "mytest.json may be held-out"),
        ({"train/a.json": leaf(a=ANN), "train/test.json": leaf(b=BO)}, "test.json may be held-out"),
        ({"train/a.json": leaf(a=ANN), "test/a.json": leaf(b=BO)}, "data.new_clients"),
        ({"a.json": leaf(a=ANN), "b.json": leaf(a=ANN)}, "b.json has user 'a' again"),
        ({"a.json": leaf(a=ANN), "b.json": {"x": [1]}}, "b.json: is not in LEAF's form"),
        ({"a.json": leaf(a=ANN) | {"users": ["a", "b"]}}, "user 'b'"),
        ({"a.json": json.dumps(leaf(a=ANN))[:-1]}, "not valid JSON"),
        ({"a.json": leaf(a=(ANN[0], [1]), b=(BO[0], [1, 2]))}, "'a' has 2 x but 1 y"),
        ({"a.json": leaf(a=([[1], [2, 3]], [1, 2]))}, "differ in size"),
        ({"a.json": leaf(a=ANN, b=([[1]], [1]))}, "differ in size"),
        ({"a.json": leaf(a=(["to be", "or no"], [" ", "t"]))}, "data.loader"),
        ({"a.json": leaf(a=(ANN[0], [1, None]))}, "has no label"),
    ],
)
def test_refusals(refusal, saved, files, cause):
    assert cause in refusal(saved(files), partition="natural")
