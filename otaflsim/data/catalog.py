"""The named data sets. ``registry.txt`` says where their publishers keep them."""

from dataclasses import dataclass

from otaflsim.core.spelling import plain


@dataclass(frozen=True)
class Dataset:
    """A data set that is known by name.

    ``shape`` is the shape of one sample, such as [channels, height, width].
    """

    description: str
    shape: tuple[int, ...]
    classes: int
    """The number of classes, or 0 if the targets are continuous values."""
    task_keys: tuple[str, ...] = ()
    """If each client is a task of its own, the keys of ``[data]`` that describe the tasks."""


CATALOG = {
    "mnist5k": Dataset("5,000 MNIST digits, 10 classes; needs no download", (1, 28, 28), 10),
    "mnist": Dataset("70,000 handwritten digits, 10 classes; 12 MB", (1, 28, 28), 10),
    "fashion-mnist": Dataset("70,000 pictures of clothes, 10 classes; 31 MB", (1, 28, 28), 10),
    "emnist": Dataset(
        "Handwritten digits and letters, 47 classes when balanced; 562 MB", (1, 28, 28), 47
    ),
    "cifar10": Dataset("60,000 colour images, 10 classes; 170 MB", (3, 32, 32), 10),
    "cifar100": Dataset("60,000 colour images, 100 classes; 169 MB", (3, 32, 32), 100),
    "cinic10": Dataset("270,000 colour images, 10 classes; 688 MB", (3, 32, 32), 10),
    "miniimagenet": Dataset(
        "60,000 colour images, 100 classes; from your own copy, through data.path", (3, 84, 84), 100
    ),
    "sinusoids": Dataset(
        "Each client fits a sine of its own amplitude and phase; generated",
        (1,),
        0,
        task_keys=("train_samples", "test_samples"),
    ),
    "demodulation": Dataset(
        "Each client's symbols have their own fading and IQ imbalance; generated",
        (2,),
        16,
        task_keys=("train_samples", "test_samples", "modulation", "symbol_snr_db", "iq_imbalance"),
    ),
    "omniglot": Dataset(
        "Each client classifies a few of 1,623 handwritten characters",
        (1, 28, 28),
        1623,
        task_keys=("path", "ways", "shots"),
    ),
}

TASKS = tuple(name for name, dataset in CATALOG.items() if dataset.task_keys)
"""The data sets in which each client is a separate task. `otaflsim.tasks` generates them."""
GENERATED = tuple(name for name in TASKS if "path" not in CATALOG[name].task_keys)

DATASETS = {name: dataset.description for name, dataset in CATALOG.items()}
"""Each named data set, with a one-line description."""

EMNIST_CLASSES = {
    "balanced": 47,
    "byclass": 62,
    "bymerge": 47,
    "bymerge-test": 47,
    "digits": 10,
    "letters": 26,
    "mnist": 10,
}


def canonical(name: str) -> str:
    """Return the catalogue's spelling of a name such as ``CIFAR-10``.

    An unknown name is returned unchanged.
    """
    return next((known for known in CATALOG if plain(known) == plain(name)), name)
