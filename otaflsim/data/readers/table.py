"""Reads a table that has one sample in each row."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from otaflsim.core.errors import InputError
from otaflsim.core.sheets import Sheet, number, strings, texts
from otaflsim.core.spelling import plain
from otaflsim.data.config import DataConfig
from otaflsim.data.layout import channels_first
from otaflsim.data.limits import check_size
from otaflsim.data.readers.columns import find_columns
from otaflsim.data.readers.counters import refuse_counters
from otaflsim.data.source import Parts, Stored

# The last two forms are the error values of spreadsheets, such as #NUM! and Err:502.
_MISSING = re.compile(r"|\?|#?n/a|na|nan|null|#getting_data|#[a-z/0_]+[!?]|err:\d+")
_TOTALS = {"total", "totals", "grandtotal", "sum", "mean", "average"}


def read_table(path: Path, config: DataConfig, *, classes: bool = True) -> Parts:
    """Read a table whose target columns are named in its header or given by number.

    With ``classes=False`` the targets are numbers [m, columns].
    """
    sheet, inputs, targets, client, group = find_columns(path, config, classes)
    names, x, kept = sheet.header, [], []
    client = client if config.partition == "natural" else None
    others = sorted({at for at in (*targets, client, group) if at is not None})
    unused = set(range(len(names))) - {*inputs, *others}
    remedy = 'set data.decimal to "." or ","'
    for block in sheet.blocks(sorted({*inputs, *targets}), remedy, config.decimal, unused):
        x.append(_numbers(block[inputs], names, "list the input columns in data.x_key"))
        check_size((sum(map(len, x)), len(inputs)))
        kept.append(block[others].copy())
    if not x:
        raise InputError("has no rows under its header; give it samples")
    _refuse_total(sheet, block.iloc[-1], unused)
    table, cells = np.concatenate(x), pd.concat(kept)
    if classes:
        y = _labels(_words(cells[targets[0]], names))
    else:
        y = _numbers(cells[targets], names, 'for class labels use objective = "classification"')
    if config.x_key is None and not config.allow_sorted_inputs:
        refuse_counters(table, [names[at] for at in inputs], y if classes else None)
    # Without a header, the columns are named by their numbers.
    is_numbered = names == [str(column) for column in range(len(names))]
    counts = Counter(names)
    is_named = not is_numbered and all(names[at] and counts[names[at]] == 1 for at in inputs)
    named = tuple(names[at] for at in inputs) if is_named else ()
    owners, groups = (
        None if at is None else _words(cells[at], names).to_numpy(str) for at in (client, group)
    )
    return {"train": Stored(channels_first(table, config), y, owners, named, groups)}


def _numbers(cells: pd.DataFrame, names: list[str], otherwise: str) -> np.ndarray:
    with suppress(TypeError, ValueError):
        if "_" not in "".join(strings(cells)):  # Python would read 2024_05 as a number
            return np.asarray_chkfinite(cells.to_numpy(float))
    words = cells.apply(texts).to_numpy()
    values = np.array([list(map(number, row)) for row in words], float)
    for row, column in np.argwhere(~np.isfinite(values)):
        text, remedy = words[row, column].strip(), f"correct it, or {otherwise}"
        if _MISSING.fullmatch(text.lower()):
            remedy = "fill in the missing value, or remove its row"
        elif "," in text and number(text.replace(",", "").replace(".", "")) is not None:
            remedy = 'remove thousands separators or, for a decimal mark, set data.decimal = ","'
        raise InputError(
            f"{cells.index[row]}: {text[:40]!r} in column {names[cells.columns[column]]!r} is no "
            f"number; {remedy}"
        )
    return values


def _words(column: pd.Series, names: list[str]) -> pd.Series:
    words = texts(column).str.strip()
    for place, word in words[words.str.lower().str.fullmatch(_MISSING)].items():
        raise InputError(
            f"{place}: {word!r} in column {names[column.name]!r} is a missing value; fill it in "
            "or, if it is a name, spell it otherwise"
        )
    return words


def _labels(labels: pd.Series) -> np.ndarray:
    if labels.str.isdecimal().all():
        return labels.to_numpy(str)  # as text, so that bit strings keep their leading zeros
    values = np.array(list(map(number, labels)), float)
    words = labels[~np.isfinite(values)]
    if len(words) == 1 and len(labels) > 2:
        raise InputError(
            f"{words.index[0]}: the label {words.iloc[0]!r} stands alone, as that of a header or a "
            "total would; remove its row, or set data.y_key to the header's name for the labels"
        )
    return labels.to_numpy(str) if len(words) else values


def _refuse_total(sheet: Sheet, last: pd.Series, unused: set[int]) -> None:
    """Refuse a last row with a word such as Total that no other row has in that column."""
    for at, word in last.items():
        if isinstance(word, str) and plain(word) in _TOTALS:
            columns = (texts(block[at]).str.strip() for block in sheet.blocks([], "", ".", unused))
            if sum(column.eq(word.strip()).sum() for column in columns) == 1:
                raise InputError(f"{last.name}: {word!r} stands alone, and is no sample; remove it")
