"""Reads the named data sets from their official files or from class folders."""

import re
from pathlib import Path

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.data.catalog import CATALOG, EMNIST_CLASSES
from otaflsim.data.config import DataConfig
from otaflsim.data.downloads import published_files
from otaflsim.data.readers.files import by_name, read_files
from otaflsim.data.readers.idx import read_idx
from otaflsim.data.readers.images import read_images
from otaflsim.data.readers.pickles import unpickle
from otaflsim.data.source import Part, Parts, Source, Stored

_CIFAR_BATCHES: dict[str, dict[Part, list[str]]] = {
    "cifar10": {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]},
    "cifar100": {"train": ["train"], "test": ["test"]},
}
_MINI_CACHE = re.compile(r"mini-imagenet-cache-(train|val|validation|test)\.pkl")
# In the order of their labels, which `split_classes` relies on.
_MINI_CLASSES: dict[Part, int] = {"train": 64, "test": 20, "validation": 16}


def read_named(name: str, path: Path, config: DataConfig) -> Parts:
    """Read a named data set from its archive, the archive's folder, or the unpacked folder."""
    if len(files := published_files(name)) == 1 and (path / files[0]).is_file():
        path /= files[0]
    parts = _read_official(name, path, config)
    if not parts:
        parts = read_images(path, CATALOG[name].shape[-1] if name == "miniimagenet" else None)
    if not parts:
        raise InputError(
            f"holds neither the official files of {name} nor class folders; correct data.path"
        )
    if name == "miniimagenet":
        return {"train": _pool_classes(parts)}
    if config.split == "bymerge-test" and parts.keys() == {"test"}:
        return {"train": parts["test"]}
    expected = {"mnist5k": {"train"}, "cinic10": {"train", "validation", "test"}}
    if missing := expected.get(name, {"train", "test"}) - parts.keys():
        raise InputError(f"lacks the {min(missing)} set of {name}; give the whole data set")
    return parts


def check_named(name: str, split: str | None, source: Source) -> None:
    """Refuse a local copy that cannot be the data set it is said to be."""
    dataset = CATALOG[name]
    expected = EMNIST_CLASSES[split] if split else dataset.classes, list(dataset.shape)
    found = len(source.class_names), list(source.x.shape[1:])
    if found != expected:
        raise InputError(
            f"has {found[0]} classes of shape {found[1]}, but {name} has {expected[0]} of shape "
            f"{expected[1]}; remove data.name to read it as your own data"
        )


def _read_official(name: str, path: Path, config: DataConfig) -> Parts:
    if name == "mnist5k":
        table = np.loadtxt(path, delimiter=",", dtype=np.uint8)
        return {"train": Stored(table[:, :-1].reshape(-1, 1, 28, 28), table[:, -1])}
    if name == "emnist":
        return read_idx(path, config, f"emnist-{config.split}-")
    if name in ("mnist", "fashion-mnist"):
        return read_idx(path, config, ("train-", "t10k-"))
    if name in _CIFAR_BATCHES:
        return _read_cifar(name, path)
    return _read_mini_caches(path) if name == "miniimagenet" else {}


def _read_cifar(name: str, path: Path) -> Parts:
    stems = [stem for batches in _CIFAR_BATCHES[name].values() for stem in batches]
    files = by_name(read_files(path, lambda file: file.removesuffix(".bin") in stems))
    if not files:
        return {}
    parts: Parts = {}
    for part, batches in _CIFAR_BATCHES[name].items():
        x, y = zip(*(_cifar_batch(name, files, stem) for stem in batches), strict=True)
        parts[part] = Stored(np.concatenate(x).reshape(-1, 3, 32, 32), np.concatenate(y))
    return parts


def _cifar_batch(name: str, files: dict[str, bytes], stem: str) -> tuple[np.ndarray, np.ndarray]:
    if stem in files:
        batch = unpickle(files[stem])
        return batch["data"], np.array(batch["labels" if name == "cifar10" else "fine_labels"])
    if f"{stem}.bin" not in files:
        raise InputError(f"lacks the file {stem} of {name}; give the whole data set")
    # A record is the label, after a coarse one in CIFAR-100, and then 3,072 pixels.
    labels = 1 if name == "cifar10" else 2
    records = np.frombuffer(files[f"{stem}.bin"], np.uint8).reshape(-1, labels + 3072)
    return records[:, labels:], records[:, labels - 1]


def _read_mini_caches(path: Path) -> Parts:
    parts: Parts = {}
    for name, content in by_name(read_files(path, _MINI_CACHE.fullmatch)).items():
        cache = unpickle(content)
        labels = [label for label, rows in cache["class_dict"].items() for _ in rows]
        x = cache["image_data"][np.concatenate(list(cache["class_dict"].values()))]
        part: Part = "train" if "train" in name else "test" if "test" in name else "validation"
        parts[part] = Stored(x.transpose(0, 3, 1, 2), np.array(labels))
    return parts


def _pool_classes(parts: Parts) -> Stored:
    """Pool miniImageNet's training, validation and test classes into one set of samples."""
    found = {part: len(np.unique(stored.y)) for part, stored in parts.items()}
    if found != _MINI_CLASSES:
        counts = ", ".join(f"{count} {part}" for part, count in found.items())
        raise InputError(
            f"has {counts} classes, but miniimagenet has 64 train, 16 validation and 20 test; "
            "give the whole data set"
        )
    labels, first = [], 0
    for part, count in _MINI_CLASSES.items():
        labels.append(first + np.unique(parts[part].y, return_inverse=True)[1])
        first += count
    return Stored(np.concatenate([parts[part].x for part in _MINI_CLASSES]), np.concatenate(labels))
