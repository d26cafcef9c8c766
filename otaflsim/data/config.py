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
    """Which samples to use, and how to deal them to clients."""

    name: str | None = None
    """A data set that ``otaflsim list`` shows. Default: mnist5k, unless `path` or `loader` is
    given."""
    path: Path | None = None
    """Your own file, folder or archive; or, with `name`, a local copy of that data set."""
    loader: str | None = None
    """``"mine.py:load"``: a function of no arguments that returns ``(x, y)``,
    ``(x_train, y_train, x_test, y_test)`` or a dict of arrays named as in an .npz file."""
    split: (
        Literal["balanced", "byclass", "bymerge", "bymerge-test", "digits", "letters", "mnist"]
        | None
    ) = None
    """Which EMNIST. ``bymerge-test`` is the 116,323 images of ByMerge's test file alone, which the
    seed splits into training and test samples. Default: balanced."""

    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    """Default: 50. The natural partition takes its clients from the data."""
    new_clients: Annotated[int, Field(ge=0)] | None = None
    """So many of the clients take no part in training, and are only tested: the last ones or,
    under the natural partition, a draw by the seed."""
    partition: Literal["dirichlet", "iid", "classes", "shards", "natural"] | None = None
    """How training samples are dealt. A client's test samples follow its training class mix.
    Default: dirichlet."""
    concentration: Annotated[float, Field(ge=1e-6, le=1e9)] | None = None
    """Of the symmetric Dirichlet that deals each class; smaller is more skewed. Default: 0.1."""
    min_samples: PositiveInt | None = None
    """The Dirichlet partition tops each client up to this many training samples. Default: 10, or
    half of an even share if that is less."""
    classes_per_client: PositiveInt | None = None
    """For the classes partition. Default: 2."""
    shards_per_client: PositiveInt | None = None
    """For the shards partition. Default: 2."""
    samples_per_client: PositiveInt | None = None
    """Keep at most so many training samples of each client, new ones included. Test and validation
    sets stay whole, and a larger value keeps the samples of a smaller one. Default: all."""

    train_samples: PositiveInt | None = None
    """How many training samples are generated for each client. Default: 160."""
    test_samples: PositiveInt | None = None
    """How many test samples are generated for each client. Default: 200."""
    modulation: Literal["16qam", "4pam"] | None = None
    """For demodulation: 16-QAM through Rayleigh fading, or 4-PAM through a gain of +1 or −1.
    Default: 16qam."""
    symbol_snr_db: Annotated[float, Field(ge=-100, le=200)] | None = None
    """For demodulation: a received symbol's mean power over the noise's. The uplink has its own
    SNR. Default: 20, or 18 for 4pam."""
    iq_imbalance: bool | None = None
    """For 16qam: whether each device distorts its symbols in its own way. Default: true."""
    ways: Annotated[int, Field(ge=2)] | None = None
    """For omniglot: the characters that a client tells apart. Default: 5."""
    shots: Annotated[int, Field(ge=1, le=19)] | None = None
    """For omniglot: a client's training drawings of each character. The rest of the 20 are for
    testing. Default: 10."""

    test_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share held out for testing, where the data has no test set. Default: 0.2."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of the training samples held out for validation, where the data has no validation
    set. Default: none."""
    group_key: str | int | None = None
    """The variable or column that gives each sample's group, such as its subject or recording.
    The samples of one group stay on one side of a drawn split. Default: no groups."""
    allow_copies: bool | None = None
    """``true`` treats samples with identical inputs as independent. ``false`` keeps them on one
    side of a drawn split, and leaves your own test samples that copy training samples out of the
    score. Default: as ``false``, but data whose inputs may repeat by nature is refused."""
    allow_odd_labels: bool | None = None
    """Accept labels and ids that look like slips, such as ``walk.`` beside ``walk``, and labels
    that look like rounded measurements. Default: they are refused."""
    allow_sorted_inputs: bool | None = None
    """Accept an input that follows the order of the rows, as in a file that is sorted by a real
    feature. Default: it is refused where it could give the targets away."""
    novel_classes: bool = False
    """Hold out classes instead of samples: the first 64% of the classes train, the next 20% test
    and the last 16% validate."""
    scaling: Literal["standard", "none", "tokens"] = "standard"
    """``standard`` gives each channel of the training samples mean 0 and variance 1; ``none``
    keeps the stored values, such as pixels from 0 to 255; ``tokens`` keeps them as integers, for
    an embedding layer."""

    x_key: str | tuple[str | int, ...] | None = None
    """The variable that holds the inputs, or a table's input columns. Default: a usual name, such
    as ``x`` or ``x_train``; in a table, all other columns."""
    y_key: str | int | tuple[str | int, ...] | None = None
    """The variable or column that holds the labels or targets; for regression, also a list of a
    table's columns. Default: a usual name, such as ``y``. A table with no header takes a column's
    number, from 0; -1 is the last. For an autoencoder, name the inputs here too."""
    x_test_key: str | None = None
    """The variable that holds the test inputs. Default: a usual name, such as ``x_test``."""
    y_test_key: str | None = None
    """The variable that holds the test labels. Default: a usual name, such as ``y_test``."""
    client_key: str | int | None = None
    """The variable or column that says whose each sample is. Default: ``client``."""
    client_test_key: str | None = None
    """The variable that says whose each test sample is. Default: ``client_test``."""
    sample_axis: int | None = None
    """The axis of the stored inputs that runs over samples, from 0; -1 is the last. Default: the
    one axis that is as long as the labels; for regression, except from a .mat file, the first."""
    channel_axis: int | None = None
    """The axis of one sample that runs over channels, from 0; -1 is the last. Default: the first
    or the last, whichever has at most 4 entries."""
    shape: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=4)] | None = None
    """Reshape each sample, row by row, such as 784 columns to ``[28, 28]``."""
    max_samples: PositiveInt | None = None
    """Read at most this many samples of each set in the file, the same ones for every seed."""
    min_snr_db: float | None = None
    """Read only the samples whose SNR, in RadioML's variable ``Z``, is at least this."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark. Default: that of its first number that has only one reading."""
    sheet: str | None = None
    """The name of a workbook's sheet. Default: the one sheet that has a column of labels."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Scale and centre-crop image files to a square of this side. Default: as stored."""

    @property
    def has_tasks(self) -> bool:
        """Whether each client is a task of its own, whose training samples have an order."""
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
            raise BadKey("partition", f"{source} does not say whose each sample is; choose another")
        if self.name == "miniimagenet" and self.path is None:
            raise BadKey("path", "miniimagenet is not downloaded; give the path of your own copy")
        defaults = _DEFAULTS | (_DEFAULTS_OF_PAM if self.modulation == "4pam" else {})
        for key in applicable & defaults.keys() - given.keys():
            if key != "name" or self.path is None:
                vars(self)[key] = defaults[key]
        return self

    def _other_suffix(self, key: str) -> str:
        """The cause and the remedy, if ``key`` is unused only for want of a known suffix."""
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
    """How a path is read: as named arrays, a table, LEAF's JSON, or a folder or archive."""
    name = path.name.lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), "files")


def data_keys(table: Mapping[str, Any]) -> set[str]:
    """The keys that apply to the source and the partition which a raw ``[data]`` table chooses."""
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
