import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otaflsim.core.errors import InputError
from otaflsim.data import DATASETS, DataConfig, data_keys

SOURCES = [
    {},
    {"name": "EMNIST"},
    {"name": "cinic10"},
    {"name": "miniimagenet", "path": "mini"},
    {"name": "cifar10", "path": "cifar.npz"},
    {"path": "a.npz"},
    {"path": "a.CSV"},
    {"path": "a.xlsx"},
    {"path": "leaf.json"},
    {"path": "images"},
    {"loader": "mine.py:load"},
]
VALUES = {
    "split": "letters",
    "clients": 7,
    "concentration": 0.5,
    "min_samples": 3,
    "classes_per_client": 4,
    "shards_per_client": 3,
    "test_fraction": 0.1,
    "validation_fraction": 0.3,
    "scaling": "none",
    "samples_per_client": 4,
    "train_samples": 5,
    "modulation": "4pam",
    "ways": 3,
    "x_key": ["a", "b"],
    "y_key": -1,
    "x_test_key": "c",
    "y_test_key": "d",
    "client_key": "e",
    "client_test_key": "f",
    "sample_axis": 0,
    "channel_axis": -1,
    "shape": [2, 8],
    "max_samples": 9,
    "min_snr_db": 0.0,
    "decimal": ",",
    "sheet": "May",
    "image_size": 8,
}


def test_defaults():
    assert DataConfig().to_table() == {
        "name": "mnist5k",
        "clients": 50,
        "partition": "dirichlet",
        "concentration": 0.1,
        "novel_classes": False,
        "scaling": "standard",
    }


def test_a_path_alone_names_no_data_set():
    assert "name" not in DataConfig.parse({"path": "x.npz"}).to_table()


@pytest.mark.parametrize("name", ["CIFAR-10", "Fashion_MNIST", "miniImageNet"])
def test_names_match_however_spelt(name):
    assert DataConfig.parse({"name": name, "path": "copy"}).name in DATASETS


@given(
    st.sampled_from(SOURCES),
    st.sampled_from(["dirichlet", "IID", "classes", "shards"]),
    st.booleans(),
)
def test_each_key_round_trips_where_it_applies_and_is_refused_elsewhere(source, partition, novel):
    base = {**source, "partition": partition, "novel_classes": novel}
    assert DataConfig.parse(base).to_table().keys() <= data_keys(base)
    for key, value in VALUES.items():
        if key in data_keys(base):
            config = DataConfig.parse({**base, key: value})
            assert config.to_table()[key] == value
            assert DataConfig.parse(config.to_table()) == config
        else:
            with pytest.raises(InputError, match=f"^data.{key}: not used"):
                DataConfig.parse({**base, key: value}, "data")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"name": "cifar11"}, "data.name: unknown data set 'cifar11'; did you mean"),
        ({"name": "mine.npz"}, "give a file as path"),
        ({"name": "mnist5k", "path": "a.npz"}, "remove name"),
        ({"name": "miniimagenet"}, "data.path: miniimagenet is not downloaded"),
        ({"path": ""}, "data.path: is empty"),
        ({"loader": "mine.py"}, "data.loader: expected a function"),
        ({"loader": "mine.py:load", "path": "a.npz"}, "data.path: not used with mine.py:load"),
        ({"partition": "natural"}, "data.partition: mnist5k has no client ids"),
        ({"partition": "natural", "path": "a.npz", "clients": 3}, "by the natural partition"),
        ({"novel_classes": True, "test_fraction": 0.1}, "with novel_classes"),
        ({"path": "glass.data", "y_key": -1}, "glass.data, whose suffix is none of .npz, "),
        ({"path": "a.dat", "decimal": ","}, "suffix is none of .csv, "),
        ({"path": "a.csv", "sheet": "May"}, "data.sheet: not used with a.csv"),
        ({"path": "a.npz", "decimal": ","}, "data.decimal: not used with a.npz; remove it"),
        ({"path": "a.csv", "y_key": []}, "data.y_key: list one or more columns"),
        ({"path": "a.csv", "y_key": ["a", 1]}, "all by name or all by number"),
        ({"clients": 10**9}, "data.clients"),
        ({"concentration": 0}, "data.concentration"),
        ({"concentration": float("nan")}, "data.concentration"),
    ],
)
def test_refusals(refusal, table, message):
    assert message in refusal(**table)


def test_validating_imports_nothing_heavy():
    script = (
        "import sys; from otaflsim.data import DataConfig; DataConfig(path='a.mat');"
        "assert not {'numpy', 'torch', 'scipy', 'pandas', 'pooch', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
