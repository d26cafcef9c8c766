"""Splits the rows of a data set into training, validation and test sets."""

from functools import partial

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.data.config import DataConfig
from otaflsim.data.copies import may_repeat_by_nature
from otaflsim.data.source import Part, Source

Rows = dict[Part, np.ndarray]

_TEST_FRACTION = 0.2
OR_ALLOW_COPIES = "if inputs repeat by nature, set data.allow_copies = true"


def refuse_unclear_repeats(source: Source) -> None:
    """Refuse data in which identical inputs may be copies as well as independent samples."""
    if may_repeat_by_nature(source.x, source.y, source.first_copy):
        raise InputError(
            f"data.allow_copies: {len(source.y):,} samples have only "
            f"{len(np.unique(source.first_copy)):,} distinct inputs. Set it to true if inputs "
            "repeat by nature, as categories and symbols do, so that every sample counts; or to "
            "false if the repeats are copies, so that no input is both trained on and scored"
        )


def without_copies(source: Source, rows: Rows, config: DataConfig) -> Rows:
    """Leave out the test and validation rows whose inputs also occur in another set.

    Named data sets keep their official splits. Held-out classes keep one of each set of copies,
    because an episode could otherwise draw a sample as both support and query.
    """
    if config.allow_copies or config.name is not None or len(rows) == 1:
        return rows
    kept, seen = dict(rows), source.first_copy[rows["train"]]
    for part in ("test", "validation"):
        if part in rows:
            originals = source.first_copy[rows[part]]
            is_new = ~np.isin(originals, seen)
            if config.novel_classes:
                is_new &= originals == rows[part]
            if not is_new.any():
                others = "training" if part == "test" else "training or test"
                raise InputError(
                    f"data: every {part} sample is a copy of a {others} sample; give a {part} "
                    f"set of other samples or, {OR_ALLOW_COPIES}"
                )
            if source.client is not None and not config.novel_classes:
                # Every client needs a score. So a client whose held-out samples are all copies
                # keeps them, and the originals leave the training set.
                owners = source.client[rows[part]]
                is_spared = ~np.isin(owners, owners[is_new])
                is_original = np.isin(source.first_copy[kept["train"]], originals[is_spared])
                kept["train"], is_new = kept["train"][~is_original], is_new | is_spared
            kept[part], seen = rows[part][is_new], np.r_[seen, originals]
    return kept


def split_samples(source: Source, stored: Rows, config: DataConfig, key: Key) -> Rows:
    """Draw the test and validation sets that ``stored`` lacks from its training rows.

    The test set is drawn class by class, and the validation set from all rows at once. Under the
    natural partition, both are drawn client by client. Identical samples stay in one set, and so do
    the samples of one group.
    """
    rows = dict(stored)
    owners = source.client if config.partition == "natural" else None
    # With continuous targets and few groups, there are too few groups to give each decile one for
    # testing, so that draw is not stratified.
    is_stratified = owners is not None or source.values is None or source.group is None
    draws: list[tuple[Part, float | None, float, np.ndarray]] = [
        ("test", config.test_fraction, _TEST_FRACTION, source.y),
        ("validation", config.validation_fraction, 0, np.zeros_like(source.y)),
    ]
    for part, given, default, strata in draws:
        if part in rows and given is not None:
            raise InputError(f"data.{part}_fraction: the data has its own {part} set; remove it")
        if part not in rows and (fraction := given or default):
            train = rows["train"]
            strata, units = (
                (strata if owners is None else owners)[train],
                _split_units(source, config),
            )
            draw = partial(_hold_out, strata, fraction, key.child(part), is_stratified)
            held = draw(units[train])
            names = [] if owners is None else source.client_names
            _check_drawn(held, strata, units[train], names, part, config)
            # Small classes and large groups move the share too, with or without copies.
            excess = abs(held.mean() - fraction) - min(fraction, 1 - fraction) / 2
            loose = train if source.group is None else source.group[train]
            if excess > 0 and excess > abs(draw(loose).mean() - fraction):
                raise InputError(
                    f"data.{part}_fraction: {held.mean():.1%} of the samples would be held out "
                    f"instead of {fraction:.1%}, because identical samples stay on one side of a "
                    f"split; remove the copies or, {OR_ALLOW_COPIES}"
                )
            rows["train"], rows[part] = train[~held], train[held]
    if source.group is not None and rows.keys() == stored.keys():
        raise InputError(
            "data.group_key: the data has its own test set, so no split is drawn; remove the key, "
            "or set data.validation_fraction"
        )
    return rows


def split_classes(source: Source) -> Rows:
    """Split all rows by class: the first 64% of classes train, 20% test and the rest validate."""
    classes = len(source.class_names)
    first_test, first_validation = round(0.64 * classes), round(0.84 * classes)
    if min(first_validation - first_test, classes - first_validation) < 2:
        raise InputError(
            f"data.novel_classes: {classes} classes leave fewer than two for testing or for "
            "validation; use data with more"
        )
    return {
        "train": np.flatnonzero(source.y < first_test),
        "validation": np.flatnonzero(source.y >= first_validation),
        "test": np.flatnonzero((source.y >= first_test) & (source.y < first_validation)),
    }


def _split_units(source: Source, config: DataConfig) -> np.ndarray:
    """Give the rows that must stay on one side of a split the same number.

    The training rows come first in a source, and only they have groups.
    """
    if source.group is None:
        return np.arange(len(source.y)) if config.allow_copies else source.first_copy
    if config.allow_copies:
        return source.group
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Two groups that share a sample stay together.
    group, count = source.group, len(source.group_names)
    shared = group, group[source.first_copy[: len(group)]]
    links = coo_array((np.ones(len(group)), shared), shape=(count, count))
    return connected_components(links.tocsr(), directed=False)[1][group]


def _hold_out(
    strata: np.ndarray, fraction: float, key: Key, is_stratified: bool, units: np.ndarray
) -> np.ndarray:
    """Draw a mask that holds out about ``fraction`` of the rows, in whole ``units``.

    A unit is a set of rows that must stay together. Every stratum keeps at least one unit for
    training. If ``is_stratified``, each stratum gives its own share, and at least one unit where it
    can. Units that span several strata give their share together.
    """
    _, first, units = np.unique(units, return_index=True, return_inverse=True)
    order = np.argsort(key.numpy().random(len(strata))[first], kind="stable")
    # From here on, units are numbered in the order in which they were drawn.
    first, units = first[order], np.argsort(order)[units]
    mixed = strata.max() + 1
    pools = strata[first] if is_stratified else np.full(len(first), mixed)
    pools[units[strata != pools[units]]] = mixed
    last = np.full(mixed, -1)
    np.maximum.at(last, strata, units)
    is_free = ~np.isin(np.arange(len(first)), last)
    held = _hold_out_units(pools, np.bincount(units), is_free, fraction)

    needs = strata if is_stratified else np.zeros_like(strata)
    offered = np.flatnonzero(is_free[units] & ~np.isin(needs, needs[held[units]]))
    offered = offered[np.argsort(units[offered], kind="stable")]
    held[units[offered[np.unique(needs[offered], return_index=True)[1]]]] = True
    return held[units]


def _hold_out_units(
    pools: np.ndarray, sizes: np.ndarray, is_free: np.ndarray, fraction: float
) -> np.ndarray:
    """Take each free unit in turn if that brings its pool nearer to ``fraction`` of its rows."""
    room = np.rint(fraction * np.bincount(pools, sizes))
    held, left = np.zeros_like(is_free), np.flatnonzero(is_free)
    left = left[np.argsort(pools[left], kind="stable")]
    while len(left := left[~held[left] & (sizes[left] < 2 * room[pools[left]])]):
        size, pool = sizes[left], pools[left]
        before = np.cumsum(size) - size
        before -= before[np.searchsorted(pool, pool)]
        fits = before + size / 2 < room[pool]
        held[left[fits]] = True
        room -= np.bincount(pool, size * fits, len(room))
    return held


def _check_drawn(
    held: np.ndarray,
    strata: np.ndarray,
    units: np.ndarray,
    clients: list[str],
    part: Part,
    config: DataConfig,
) -> None:
    """Refuse a split in which copies or groups left the held-out set empty.

    If ``clients`` are named, each of them must have a held-out sample.
    """
    is_tied = np.bincount(units)[units] > 1
    lacking = is_tied & ~(np.isin(strata, strata[held]) if clients else held.any())
    if not lacking.any():
        return
    whose = f" of client {clients[strata[lacking.argmax()]]!r}" if clients else ""
    problem = f"no {part} sample{whose} can be held out"
    if config.group_key is None:
        raise InputError(
            f"data: {problem}, because identical samples stay on one side of a split; give more "
            f"distinct samples or, {OR_ALLOW_COPIES}"
        )
    remedy = "test on whole clients with data.new_clients" if clients else "give more groups"
    if not config.allow_copies:
        remedy += f". Groups that share an identical sample count as one; {OR_ALLOW_COPIES}"
    raise InputError(
        f"data.group_key: {problem}, because each {'client' if clients else 'class'} keeps a "
        f"whole group for training; name smaller groups, or {remedy}"
    )
