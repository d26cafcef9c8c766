"""Turns a ``[data]`` table into each client's tensors."""

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.data.config import DataConfig
from otaflsim.data.encoding import Encoding
from otaflsim.data.federation import Federation
from otaflsim.data.samples import Samples


def load(config: DataConfig, key: Key, *, classes: bool = True) -> Federation:
    """Read, split, partition and scale the data, and return it as tensors on the CPU.

    With ``classes=False`` the targets are continuous values. The last source stays in memory, so
    that loading it with another seed or partition is quick.
    """
    from otaflsim.data.dealing import deal, hold_out, kept_rows
    from otaflsim.data.readers import read
    from otaflsim.data.scaling import Scaling
    from otaflsim.data.source import Part
    from otaflsim.data.splits import (
        OR_ALLOW_COPIES,
        refuse_unclear_repeats,
        split_classes,
        split_samples,
        without_copies,
    )
    from otaflsim.data.strays import refuse_odd_labels

    assert not config.has_tasks, "otaflsim.tasks makes these"
    source = read(config, classes=classes)
    class_names = source.class_names if classes else []
    if config.name is None and not config.allow_odd_labels:
        refuse_odd_labels(source)
    if config.name is None and config.allow_copies is None:
        refuse_unclear_repeats(source)
    stored = split_classes(source) if config.novel_classes else source.rows
    rows = without_copies(source, stored, config)
    copies = sum(len(stored[part]) - len(rows[part]) for part in rows)
    novel = {}
    if config.novel_classes:
        rows, novel = {"train": rows.pop("train")}, rows
    else:
        rows = split_samples(source, rows, config, key.child("split"))
    try:
        dealt = deal(source, rows, config, key.child("partition"))
    except InputError as error:
        note = f" ({copies:,} samples are left out as copies; {OR_ALLOW_COPIES})"
        raise InputError(f"{error}{note * bool(copies)}") from None
    most = config.samples_per_client
    dealt["train"] = [
        own[kept_rows(len(own), most, key, i)] for i, own in enumerate(dealt["train"])
    ]
    # Natural ids often follow a site or a date, so the last clients would not be a fair sample.
    is_natural, count = config.partition == "natural", len(dealt["train"])
    training, new = hold_out(count, config.new_clients, key.child("new") if is_natural else None)

    scaling = Scaling.none(tokens=config.scaling == "tokens")
    if config.scaling == "standard":
        scaling = Scaling.standard(source, np.concatenate([dealt["train"][i] for i in training]))

    def take(part: Part, clients: list[int]) -> list[Samples]:
        return scaling.take(source, [dealt[part][i] for i in clients] if part in dealt else [])

    train = take("train", training)
    pooled = {part: scaling.take(source, [group])[0] for part, group in novel.items()}
    names = source.client_names if is_natural else list(map(str, range(count)))
    return Federation(
        train=train,
        test=take("test", training),
        classes=len(class_names),
        checksum=source.checksum,
        validation=take("validation", training) or None,
        novel_validation=pooled.get("validation"),
        novel_test=pooled.get("test"),
        new_train=take("train", new),
        new_test=take("test", new),
        copies=copies,
        encoding=Encoding.of(
            train[0].x,
            train[0].y,
            class_names=class_names,
            clients=[names[i] for i in training],
            new_clients=[names[i] for i in new],
            input_names=source.input_names,
            mean=scaling.mean.tolist(),
            deviation=scaling.deviation.tolist(),
        ),
    )


def has_validation_set(config: DataConfig, *, classes: bool = True) -> bool:
    """Return whether the data comes with validation samples or classes, so that none are drawn."""
    from otaflsim.data.readers import read

    if config.has_tasks:
        return False
    return config.novel_classes or "validation" in read(config, classes=classes).rows
