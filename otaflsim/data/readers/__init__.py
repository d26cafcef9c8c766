"""Reads files into a `Source`. The last source is cached until its files or settings change."""

from pathlib import Path

from otaflsim.core.errors import InputError, reading
from otaflsim.data.config import DataConfig, format_of
from otaflsim.data.downloads import cache_folder, download, mnist5k_file
from otaflsim.data.readers.files import fingerprint
from otaflsim.data.readers.idx import read_idx
from otaflsim.data.readers.images import read_images
from otaflsim.data.readers.leaf import read_leaf
from otaflsim.data.readers.loader import call_loader
from otaflsim.data.readers.named import check_named, read_named
from otaflsim.data.readers.table import read_table
from otaflsim.data.readers.variables import read_variables, seeks_test_set
from otaflsim.data.source import Parts, Source

_APPLIED_AFTER_READING = {
    "clients",
    "new_clients",
    "partition",
    "concentration",
    "min_samples",
    "classes_per_client",
    "shards_per_client",
    "samples_per_client",
    "test_fraction",
    "validation_fraction",
    "allow_copies",
    "allow_odd_labels",
    "novel_classes",
    "scaling",
}
_last: dict[tuple[object, ...], Source] = {}


def read(config: DataConfig, *, classes: bool = True) -> Source:
    """Read the samples that ``config`` names. Callers must not change the result.

    With ``classes=False`` the targets are continuous values.
    """
    if config.loader is not None:
        # A loader's result is never cached, because the files that it reads are unknown.
        try:
            return Source.join(call_loader(config.loader, config, classes=classes), classes=classes)
        except InputError as error:
            raise InputError(f"data.loader: {error}") from error.__cause__
    path = _locate(config, classes)
    identity = _identity(path, config, classes)
    if identity not in _last:
        _last.clear()
        with reading(path):
            source = Source.join(_read_parts(path, config, classes), classes=classes)
            if config.name is not None and classes:
                check_named(config.name, config.split, source)
        _last[identity] = source
    return _last[identity]


def _locate(config: DataConfig, classes: bool) -> Path:
    if config.path is not None:
        path = config.path.expanduser()
        if not path.exists():
            raise InputError(f"data.path: {path} does not exist; correct the path")
        return path
    assert config.name is not None
    if config.name == "mnist5k":
        return mnist5k_file()
    folder = cache_folder(config.name)
    return folder if _identity(folder, config, classes) in _last else download(config.name)


def _identity(path: Path, config: DataConfig, classes: bool) -> tuple[object, ...]:
    settings = config.model_dump_json(exclude=_APPLIED_AFTER_READING)
    return (
        settings,
        config.partition == "natural",
        seeks_test_set(config),
        classes,
        fingerprint(path),
    )


def _read_parts(path: Path, config: DataConfig, classes: bool) -> Parts:
    kind = format_of(path)
    if kind == "variables":
        return read_variables(path, config, classes=classes)
    if config.name is not None:
        return read_named(config.name, path, config)
    if kind == "table":
        return read_table(path, config, classes=classes)
    if parts := read_leaf(path, config, classes=classes) or read_idx(path, config, classes=classes):
        if config.image_size is not None:
            raise InputError("only image files are resized; remove data.image_size")
    elif not (parts := read_images(path, config.image_size)):
        raise InputError(
            "holds no class folders of images, IDX files or LEAF's JSON; correct data.path, which "
            "for a table, a file of arrays or LEAF's data names the unpacked file or folder"
        )
    elif config.channel_axis is not None or config.shape is not None:
        raise InputError("image files know their layout; remove data.channel_axis and data.shape")
    elif not classes:
        raise InputError(
            'class folders give no values to predict; use objective = "classification", or '
            "give the images with their targets in an .npz file or by data.loader"
        )
    if config.partition == "natural" and any(own.client is None for own in parts.values()):
        raise InputError("has no client ids, which natural needs; choose another data.partition")
    return parts
