"""The ``[data]`` table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from otaflsim.core import suffixes
from otaflsim.core.settings import BadKey, Settings, suggest
from otaflsim.data.catalog import CATALOG, TASKS, canonical
from otaflsim.data.limits import MAX_CLIENTS

Format = Literal["variables", "table", "leaf", "files"]

_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "variables": suffixes.ARRAYS,
    "table": suffixes.TABLES,
    "leaf": (".json",),
}
_LAYOUT_KEYS = {"channel_axis", "shape"}
_OWN_DATA_KEYS = {"allow_odd_labels", "allow_sorted_inputs"}
_FORMAT_KEYS: dict[Format, set[str]] = {
    "variables": _LAYOUT_KEYS
    | {"x_key", "y_key", "x_test_key", "y_test_key", "group_key"}
    | {"sample_axis", "max_samples", "min_snr_db"},
    "table": _LAYOUT_KEYS | {"x_key", "y_key", "client_key", "group_key", "decimal"},
    "leaf": _LAYOUT_KEYS,
    "files": _LAYOUT_KEYS | {"image_size"},
}
_PARTITION_KEYS = {
    "dirichlet": {"clients", "concentration", "min_samples"},
    "iid": {"clients"},
    "classes": {"clients", "classes_per_client"},
    "shards": {"clients", "shards_per_client"},
    "natural": set(),
}
_DEFAULTS = {
    "name": "mnist5k",
    "split": "balanced",
    "clients": 50,
    "partition": "dirichlet",
    "concentration": 0.1,
    "classes_per_client": 2,
    "shards_per_client": 2,
    "train_samples": 160,
    "test_samples": 200,
    "modulation": "16qam",
    "symbol_snr_db": 20.0,
    "iq_imbalance": True,
    "ways": 5,
    "shots": 10,
}
_DEFAULTS_OF_PAM = {"symbol_snr_db": 18.0}


class DataConfig(Settings):
    """Chooses the data set, and how its samples are partitioned among the clients."""

    name: str | None = None
    """The name of a data set that ``otaflsim list`` shows. Default: mnist5k, unless `path` or
    `loader` is given."""
    path: Path | None = None
    """The path of your own file, folder or archive. Together with `name`, it is the path of a local
    copy of that data set."""
    loader: str | None = None
    """Your own function that loads the data, written as ``"mine.py:load"``. It takes no arguments.
    It returns ``(x, y)``, ``(x_train, y_train, x_test, y_test)``, or a dict of arrays that are
    named as in an .npz file."""
    split: (
        Literal["balanced", "byclass", "bymerge", "bymerge-test", "digits", "letters", "mnist"]
        | None
    ) = None
    """The variant of EMNIST to use. ``bymerge-test`` takes only the 116,323 images of ByMerge's
    test file, and splits them into training and test samples by the seed. Default: balanced."""

    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    """The number of clients. The natural partition does not use this key, because it takes the
    clients from the data. Default: 50."""
    new_clients: Annotated[int, Field(ge=0)] | None = None
    """The number of clients that take no part in training and are only tested. They are the last
    clients. Under the natural partition they are drawn at random by the seed."""
    partition: Literal["dirichlet", "iid", "classes", "shards", "natural"] | None = None
    """How the training samples are divided among the clients. A client's test samples have the same
    mix of classes as its training samples. Default: dirichlet."""
    concentration: Annotated[float, Field(ge=1e-6, le=1e9)] | None = None
    """The concentration of the symmetric Dirichlet distribution that divides each class among the
    clients. A smaller value makes the clients' data more skewed. Default: 0.1."""
    min_samples: PositiveInt | None = None
    """The smallest number of training samples that a client has under the Dirichlet partition. A
    client with fewer receives samples from the others. Default: 10, or half of an even share if
    that is less."""
    classes_per_client: PositiveInt | None = None
    """The number of classes that each client holds under the ``classes`` partition. Default: 2."""
    shards_per_client: PositiveInt | None = None
    """The number of shards that each client holds under the ``shards`` partition. Default: 2."""
    samples_per_client: PositiveInt | None = None
    """The largest number of training samples that a client keeps. It applies to new clients too,
    but not to the test and validation sets. The samples kept at a larger value include those kept
    at a smaller one. Default: all samples."""

    train_samples: PositiveInt | None = None
    """How many training samples are generated for each client. Default: 160."""
    test_samples: PositiveInt | None = None
    """How many test samples are generated for each client. Default: 200."""
    modulation: Literal["16qam", "4pam"] | None = None
    """The modulation of the ``demodulation`` data set: 16-QAM through Rayleigh fading, or 4-PAM
    through a gain of +1 or −1. Default: 16qam."""
    symbol_snr_db: Annotated[float, Field(ge=-100, le=200)] | None = None
    """The SNR of the ``demodulation`` data set in dB: the mean power of a received symbol divided
    by the noise power. It is separate from the SNR of the uplink. Default: 20, or 18 for 4pam."""
    iq_imbalance: bool | None = None
    """Whether each device has its own IQ imbalance, which distorts its symbols. It applies to 16qam
    only. Default: true."""
    ways: Annotated[int, Field(ge=2)] | None = None
    """The number of characters that each client classifies in ``omniglot``. Default: 5."""
    shots: Annotated[int, Field(ge=1, le=19)] | None = None
    """The number of training drawings that a client has of each character in ``omniglot``. The rest
    of a character's 20 drawings are for testing. Default: 10."""

    test_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The fraction of the samples that is held out for testing, if the data has no test set.
    Default: 0.2."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction of the training samples that is held out for validation, if the data has no
    validation set. Default: none."""
    group_key: str | int | None = None
    """The variable or column that gives each sample's group, such as its subject or recording. A
    random split never puts samples of one group into different sets. Default: no groups."""
    allow_copies: bool | None = None
    """How samples with identical inputs are treated. With ``true`` they count as independent
    samples. With ``false`` a random split keeps them in the same set, and your own test samples are
    not scored if they copy a training sample. The default acts as ``false``, but raises an error if
    the inputs may repeat by nature, as categories do, so that you choose."""
    allow_odd_labels: bool | None = None
    """Whether to accept labels and ids that look like typing errors, such as ``walk.`` beside
    ``walk``, and labels that look like rounded measurements. By default they raise an error."""
    allow_sorted_inputs: bool | None = None
    """Whether to accept an input feature that follows the order of the rows, as in a file that is
    sorted by a real feature. By default such a feature raises an error if it could leak the
    targets."""
    novel_classes: bool = False
    """Whether to hold out whole classes instead of samples. The first 64% of the classes are then
    for training, the next 20% for testing and the last 16% for validation."""
    scaling: Literal["standard", "none", "tokens"] = "standard"
    """How the inputs are scaled. ``standard`` gives each channel of the training samples mean 0 and
    variance 1. ``none`` keeps the stored values, such as pixels from 0 to 255. ``tokens`` keeps
    them as integers, for an embedding layer."""

    x_key: str | tuple[str | int, ...] | None = None
    """The variable that holds the inputs, or the input columns of a table. Default: a variable with
    a common name, such as ``x`` or ``x_train``. In a table, the default is every column that has no
    other role."""
    y_key: str | int | tuple[str | int, ...] | None = None
    """The variable or column that holds the labels or targets. For regression it may also be a list
    of a table's columns. If a table has no header, give the column's number: 0 is the first and -1
    the last. For an autoencoder, name the inputs here too. Default: a common name, such as ``y``.
    """
    x_test_key: str | None = None
    """The variable that holds the test inputs. Default: a common name, such as ``x_test``."""
    y_test_key: str | None = None
    """The variable that holds the test labels. Default: a common name, such as ``y_test``."""
    client_key: str | int | None = None
    """The variable or column that holds the client id of each sample. Default: ``client``."""
    client_test_key: str | None = None
    """The variable that holds the client id of each test sample. Default: ``client_test``."""
    sample_axis: int | None = None
    """The axis of the stored inputs that runs over the samples: 0 is the first and -1 the last.
    Default: the one axis that is as long as the labels. For regression the default is the first
    axis, except in a .mat file."""
    channel_axis: int | None = None
    """The axis of one sample that runs over the channels: 0 is the first and -1 the last. Default:
    the first or the last axis, whichever has at most 4 entries."""
    shape: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=4)] | None = None
    """The shape that each sample is given, in row-major order. For example, ``[28, 28]`` turns 784
    columns into an image."""
    max_samples: PositiveInt | None = None
    """The largest number of samples to read from each set in the file. Every seed reads the same
    samples."""
    min_snr_db: float | None = None
    """The lowest SNR, in dB, of the samples to read. The SNR is taken from RadioML's variable
    ``Z``."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a table. Default: the mark of the table's first unambiguous number."""
    sheet: str | None = None
    """The name of the sheet to read from a workbook. Default: the one visible sheet that holds a
    table."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The side, in pixels, of the square to which image files are scaled and centre-cropped. By
    default they keep their stored size."""

    @property
    def has_tasks(self) -> bool:
        """Whether each client is a separate task. The training samples of a task are ordered."""
        return self.name in TASKS

    @field_validator("name")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name is not None and canonical(name) not in CATALOG:
            remedy = "give a file as path" if Path(name).suffix else suggest(name, CATALOG)
            raise ValueError(f"unknown data set {name!r}; {remedy}")
        return name and canonical(name)

    @field_validator("new_clients", "allow_odd_labels", "allow_sorted_inputs")
    @classmethod
    def _none_if_off(cls, value: int | None) -> int | None:
        return value or None

    @field_validator("path", mode="before")
    @classmethod
    def _not_empty(cls, path: object) -> object:
        if path == "":
            raise ValueError("is empty; name a file or folder, or remove the key")
        return path

    @field_validator("y_key")
    @classmethod
    def _names_or_numbers(cls, columns: object) -> object:
        if isinstance(columns, tuple) and len(set(map(type, columns))) != 1:
            raise ValueError("list one or more columns, all by name or all by number")
        return columns

    @field_validator("loader")
    @classmethod
    def _is_reference(cls, loader: str | None) -> str | None:
        if loader is not None and not all(loader.rpartition(":")):
            raise ValueError(f"expected a function, as in 'mine.py:load', got {loader!r}")
        return loader

    @model_validator(mode="after")
    def _keep_what_applies(self) -> Self:
        given = self.to_table()
        applicable = data_keys(given)
        source = self.loader or self.name or self.path or _DEFAULTS["name"]
        if self.name == "mnist5k" and self.path is not None:
            raise BadKey("name", "mnist5k has no local copy; remove name to read data.path")
        if self.has_tasks and self.novel_classes:
            raise BadKey("novel_classes", f"not used with {source}; set data.new_clients instead")
        for key in given:
            if key not in applicable:
                remedy = self._other_suffix(key) or "; remove it"
                raise BadKey(key, f"not used {self._unused_because(key, source)}{remedy}")
        if self.partition == "natural" and not self.loader and (self.name or not self.path):
            raise BadKey(
                "partition",
                f"{source} has no client ids, which natural needs; choose another partition",
            )
        if self.name == "miniimagenet" and self.path is None:
            raise BadKey("path", "miniimagenet is not downloaded; give the path of your own copy")
        defaults = _DEFAULTS | (_DEFAULTS_OF_PAM if self.modulation == "4pam" else {})
        for key in applicable & defaults.keys() - given.keys():
            if key != "name" or self.path is None:
                vars(self)[key] = defaults[key]
        return self

    def _other_suffix(self, key: str) -> str:
        """Return the cause and remedy if ``key`` is unused only because the suffix is unknown.

        Otherwise return an empty string.
        """
        if self.path is None or self.name or self.loader or format_of(self.path) != "files":
            return ""
        fitting = [
            suffix
            for own in _SUFFIXES.values()
            for suffix in own
            if key in data_keys({**self.to_table(), "path": f"a{suffix}"})
        ]
        if not fitting:
            return ""
        return (
            f", whose suffix is none of {', '.join(fitting)}; give the file the suffix of its "
            "format, save it in one of these or, for images or IDX files, remove the key"
        )

    def _unused_because(self, key: str, source: object) -> str:
        if self.has_tasks:
            is_of_qam = key in data_keys({**self.to_table(), "modulation": "16qam"})
            return "with 4pam" if is_of_qam else f"with {self.name}, whose clients are tasks"
        partition = self.partition or _DEFAULTS["partition"]
        if any(key in keys for keys in _PARTITION_KEYS.values()):
            return f"by the {partition} partition"
        if key in data_keys({**self.to_table(), "novel_classes": False}):
            return "with novel_classes"
        if key in data_keys({**self.to_table(), "partition": "natural"}):
            return f"by the {partition} partition"
        return f"with {source}"


def format_of(path: Path) -> Format:
    """Return the format of a path: named arrays, a table, LEAF's JSON, or a folder or archive."""
    name = path.name.lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), "files")


def data_keys(table: Mapping[str, Any]) -> set[str]:
    """Return the keys that apply to the source and the partition of a raw ``[data]`` table."""
    given = {str(key).lower(): value for key, value in table.items() if value is not None}
    name = canonical(str(given.get("name", _DEFAULTS["name"])))
    partition = str(given.get("partition", _DEFAULTS["partition"])).lower()
    keys = {"novel_classes", "scaling", "validation_fraction", "new_clients", "samples_per_client"}
    if name in TASKS:
        keys |= {"name", "clients", *CATALOG[name].task_keys}
        return keys - {"iq_imbalance"} if str(given.get("modulation")).lower() == "4pam" else keys
    keys |= {"partition", "test_fraction", "allow_copies", *_PARTITION_KEYS.get(partition, ())}
    if "loader" in given:
        keys |= {"loader", "sample_axis", "group_key", *_OWN_DATA_KEYS, *_LAYOUT_KEYS}
    elif "path" in given and "name" not in given:
        kind = format_of(Path(str(given["path"])))
        keys |= {"name", "path", *_OWN_DATA_KEYS, *_FORMAT_KEYS[kind]}
        if str(given["path"]).lower().endswith(suffixes.WORKBOOKS):
            keys.add("sheet")
        if kind == "variables" and partition == "natural":
            keys |= {"client_key", "client_test_key"}
    else:
        keys |= {"name"} if name == "mnist5k" else {"name", "path"}
        if name == "emnist":
            keys.add("split")
        if name == "cinic10":
            keys.remove("validation_fraction")
        if name not in ("mnist5k", "miniimagenet") and given.get("split") != "bymerge-test":
            keys.remove("test_fraction")
    if given.get("novel_classes") is True:
        keys -= {"test_fraction", "validation_fraction", "new_clients", "group_key"}
    return keys
