"""Delimited text with a sample on each line."""

from collections import Counter
from pathlib import Path

import numpy as np

from otaflsim.core.errors import InputError
from otaflsim.core.spelling import plain
from otaflsim.data.config import DataConfig
from otaflsim.data.layout import channels_first
from otaflsim.data.limits import check_size
from otaflsim.data.readers.columns import find_columns
from otaflsim.data.readers.counters import refuse_counters
from otaflsim.data.source import Parts, Stored

_MISSING = {"", "?", "na", "n/a", "nan", "null", "#n/a", "#div/0!", "#name?", "#ref!", "#value!"}
_TOTALS = {"total", "totals", "grandtotal", "sum", "mean", "average"}
_FOR_CLASSES = 'for class labels use objective = "classification"'
# The marks trade places, so that a point, which may group thousands, does not parse.
_OTHER_MARK = str.maketrans(",.", ".,")


def read_table(path: Path, config: DataConfig, *, classes: bool = True) -> Parts:
    """A table under a header that names its targets, or with those columns given by number.

    Without ``classes``, the targets are numbers [m, columns].
    """
    sheet, inputs, targets, client, group = find_columns(path, config, classes)
    names = sheet.header
    decimal = config.decimal or sheet.decimal_mark(
        inputs + targets, 'set data.decimal to "." or ","'
    )
    x: list[np.ndarray] = []
    y: list[np.ndarray | str] = []
    clients, groups, totals = [], [], []
    for line, cells in sheet.rows():
        try:
            check_size((len(x) + 1, len(inputs)))
            x.append(
                _numbers(cells, inputs, names, decimal, "list the input columns in data.x_key")
            )
            if classes:
                y.append(_word(cells, targets[0], names))
            else:
                y.append(_numbers(cells, targets, names, decimal, _FOR_CLASSES))
                totals.append(plain(cells[0]) in _TOTALS)
            if client is not None and config.partition == "natural":
                clients.append(_word(cells, client, names))
            if group is not None:
                groups.append(_word(cells, group, names))
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    if not x:
        raise InputError("has no rows under its header; give it samples")
    if sum(totals) == 1 and totals[-1]:
        raise InputError(f"line {line}: {cells[0]!r} is no sample; remove that line")
    table, owners = np.stack(x), np.array(clients) if clients else None
    columns = tuple(names[column] for column in inputs)
    stored = _labels(list(map(str, y)), decimal) if classes else np.array(y)
    if config.x_key is None and not config.allow_sorted_inputs:
        refuse_counters(table, columns, stored if classes else None)
    # Without a header, the columns are named by their numbers.
    is_numbered = names == [str(column) for column in range(len(names))]
    counts = Counter(names)
    is_named = not is_numbered and all(name and counts[name] == 1 for name in columns)
    named = columns if is_named else ()
    grouped = np.array(groups) if groups else None
    return {"train": Stored(channels_first(table, config), stored, owners, named, grouped)}


def _numbers(
    cells: list[str], columns: list[int], names: list[str], decimal: str, otherwise: str
) -> np.ndarray:
    if (values := _parse([cells[column] for column in columns], decimal)) is not None:
        return values
    column = next(column for column in columns if _parse([cells[column]], decimal) is None)
    text, other = cells[column], decimal.translate(_OTHER_MARK)
    remedy = f"mend it, or {otherwise}"
    if text.strip().lower() in _MISSING:
        remedy = "fill in the missing value, or remove its line"
    elif _parse([text], other) is not None:
        remedy = f'remove thousands separators or, for a decimal mark, set data.decimal = "{other}"'
    elif _parse([text.replace(other, "")], decimal) is not None:
        remedy = "remove thousands separators"
    elif not text.isascii() and any(map(str.isdigit, text)):
        # A typeset minus or a no-break space looks right on the screen.
        remedy = f"it reads {text[:40]!a}, so retype it in ASCII, or {otherwise}"
    raise InputError(f"{text[:40]!r} in column {names[column]!r} is no number; {remedy}")


def _parse(texts: list[str], decimal: str) -> np.ndarray | None:
    """``texts`` as finite numbers; None if any is not."""
    try:
        return np.asarray_chkfinite(
            texts if decimal == "." else [text.translate(_OTHER_MARK) for text in texts], float
        )
    except ValueError:
        return None


def _word(cells: list[str], column: int, names: list[str]) -> str:
    word = cells[column].strip()
    if word.lower() in _MISSING:
        raise InputError(
            f"{word!r} in column {names[column]!r} is a missing value; fill it in or, if it is a "
            "name, spell it otherwise"
        )
    return word


def _labels(labels: list[str], decimal: str) -> np.ndarray:
    if all(map(str.isdecimal, labels)):
        return np.array(labels)  # as text, so that bit strings keep their leading zeros
    words = [label for label in labels if "_" in label or _parse([label], decimal) is None]
    lone_word = len(words) == 1 and len(labels) > 2
    if lone_word or (plain(labels[-1]) in _TOTALS and labels.count(labels[-1]) == 1):
        raise InputError(
            f"the label {words[-1]!r} stands alone, as that of a header or a total would; remove "
            "its line, or set data.y_key to the header's name for the label column"
        )
    return np.array(labels) if words else np.asarray(_parse(labels, decimal))
